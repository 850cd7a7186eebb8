package keeper

import (
	"context"
	"errors"
	"fmt"
	"os"
	"path/filepath"
	"runtime"
	"syscall"
	"testing"
	"time"

	"github.com/vkubelet/vkubelet/provider"
	"github.com/vkubelet/vkubelet/provider/providertest/isolate"
	"github.com/vkubelet/vkubelet/provider/supervisor/podexec"
	"github.com/vkubelet/vkubelet/provider/supervisor/proc"
	"github.com/vkubelet/vkubelet/provider/supervisor/procio"
)

// programOnDeadMount names a file of a FUSE server that never answers, until release.
func programOnDeadMount(t *testing.T) (path string, release func()) {
	isolate.Need(t)
	server, err := os.OpenFile("/dev/fuse", os.O_RDWR, 0)
	if err != nil {
		isolate.Skip(t, err.Error())
	}
	dir := t.TempDir()
	check(t, syscall.Mount("dead", dir, "fuse", 0, fmt.Sprintf("fd=%d,rootmode=40000,user_id=0,group_id=0", server.Fd())))
	// This aborts the connection, even if a forked child has the server's descriptor.
	release = func() { _ = syscall.Unmount(dir, syscall.MNT_FORCE|syscall.MNT_DETACH) }
	t.Cleanup(func() {
		release()
		procio.Close(server)
	})
	return filepath.Join(dir, "program"), release
}

func TestExecOnDeadMountHoldsUpNothingElse(t *testing.T) {
	path, release := programOnDeadMount(t)
	executor, spec := new(podexec.Executor), podexec.Spec{Command: proc.Command{Args: []string{path}}}
	const probes = 100
	threads := func() int { return len(must(os.ReadDir("/proc/self/task"))) }
	before := threads()
	for range probes {
		ctx, cancel := context.WithTimeout(t.Context(), 10*time.Millisecond)
		if err := executor.Exec(ctx, spec, provider.Streams{}); !errors.Is(err, provider.ErrExecNotBegun) {
			t.Errorf("got %v", err)
		}
		cancel()
	}
	runtime.GC()
	if added := threads() - before; added > probes/2 {
		t.Errorf("%d probes left %d threads", probes, added)
	}
	check(t, executor.Exec(t.Context(), podexec.Spec{Command: proc.Command{Args: []string{"true"}}}, provider.Streams{}))
	release()
	wantError(t, executor.Exec(t.Context(), spec, provider.Streams{}), "no such file")
}
