package container

import (
	"fmt"
	"os"
	"testing"

	"golang.org/x/sys/unix"
	v1 "k8s.io/api/core/v1"

	"github.com/vkubelet/vkubelet/e2e/expect"
	"github.com/vkubelet/vkubelet/e2e/harness"
)

func TestHungVolumeHoldsUpOnlyItsPod(t *testing.T) {
	t.Parallel()
	device, err := os.OpenFile("/dev/fuse", os.O_RDWR, 0)
	if err != nil {
		t.Skip(err)
	}
	defer device.Close()
	n, dir := newNode(t), t.TempDir()
	// Nothing ever reads the device, so each call on the folder blocks.
	expect.NoError(t, unix.Mount("hung", dir, "fuse", 0, fmt.Sprintf("fd=%d,rootmode=40000,user_id=0,group_id=0", device.Fd())))
	defer func() { expect.NoError(t, unix.Unmount(dir, unix.MNT_DETACH)) }()
	n.Start()
	create := func() *v1.Pod {
		pod := n.pod("true")
		harness.Mount(pod, "hung", hostPath(dir))
		return n.Create(pod)
	}
	deleted, waiting := create(), create()
	n.prints(n.pod("echo unharmed"), "unharmed")
	for _, pod := range []*v1.Pod{deleted, waiting} {
		expect.Contains(t, "event", n.AwaitEvent(pod, "FailedMount").Message, "its file system is hung")
	}
	n.remove(deleted)
	n.Stop()
}
