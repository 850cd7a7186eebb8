package container

import (
	"context"
	"os"
	"path/filepath"
	"strconv"
	"testing"

	"golang.org/x/sys/unix"

	"github.com/vkubelet/vkubelet/e2e/expect"
	"github.com/vkubelet/vkubelet/e2e/harness"
)

func TestAgentStartsOnADiskWithNoRoomForItsLocalSocket(t *testing.T) {
	t.Parallel()
	n := harness.NewNode(t, "VKUBELET_PROVIDER=mock")
	expect.NoError(t, os.MkdirAll(n.StateDir(), 0o700))
	expect.NoError(t, unix.Mount("tmpfs", n.StateDir(), "tmpfs", 0, "nr_inodes=64,mode=0700"))
	defer func() { expect.NoError(t, unix.Unmount(n.StateDir(), unix.MNT_DETACH)) }()
	n.Start()
	n.Stop()
	filler := filepath.Join(n.StateDir(), "filler")
	expect.NoError(t, os.Mkdir(filler, 0o700))
	files := 0
	for os.WriteFile(filepath.Join(filler, strconv.Itoa(files)), nil, 0o600) == nil {
		files++
	}

	n.Start()
	n.AwaitLog("cannot create the local commands' socket")
	expect.NoError(t, os.RemoveAll(filler))
	expect.Eventually(t, "the list of pods", func(context.Context) error { return n.Subcommand("pods").Run() })
	n.Stop()
}
