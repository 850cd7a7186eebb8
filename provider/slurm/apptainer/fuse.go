//go:build linux

package apptainer

import (
	"bytes"
	"errors"
	"fmt"
	"os"
	"slices"
	"syscall"
	"time"
	"unsafe"

	"golang.org/x/sys/unix"

	"github.com/vkubelet/vkubelet/provider"
	"github.com/vkubelet/vkubelet/provider/supervisor"
	"github.com/vkubelet/vkubelet/provider/supervisor/proc"
)

// helperPeriod is how often a run's FUSE helpers are looked for. Apptainer does not notice their end.
const helperPeriod = time.Second

// findHelpers returns the processes that serve a container's root file system through FUSE. They are
// its siblings, however many of a site's wrapper scripts stand above Apptainer. What such a script left
// in the background is a sibling too, so the name decides, as in squashfuse_ll and fuse-overlayfs.
func findHelpers(container proc.Info) ([]proc.Identity, error) {
	all, err := proc.List()
	var helpers []proc.Identity
	for _, p := range all {
		if p.Parent != container.Parent || p.Zombie {
			continue
		}
		// One that has ended meanwhile has no name.
		if name, _ := os.ReadFile(fmt.Sprintf("/proc/%d/comm", p.PID)); bytes.Contains(name, []byte("fuse")) {
			helpers = append(helpers, p.Identity)
		}
	}
	return helpers, err
}

// killWithoutHelpers kills the run once it has lost a helper. It would otherwise go on as Running, with no files.
func (r *run) killWithoutHelpers(c supervisor.Container, record func(provider.Event)) {
	ended := func(helper proc.Identity) bool { return !helper.Running() }
	for r.outlives(helperPeriod) {
		// In this order, the helpers' usual end, after the container's, is not taken for a loss.
		if slices.ContainsFunc(r.helpers, ended) && r.main.Running() {
			record(provider.Event{
				Pod: c.Pod, Container: c.Spec.Name, Warning: true, Reason: "RootFileSystemLost",
				Message: "Killing the container, as a FUSE process that served its root file system has ended",
			})
			// This is not marked as a kill of ours, so that the run shows as OOMKilled if the helper was.
			r.apptainer.kill()
			return
		}
	}
}

// shieldHelpers blocks SIGTERM in the helpers, which would unmount the root file system when Slurm sends that
// signal to every process of the job. Apptainer resets the signals of what it starts, so no mask can be handed down to them.
func shieldHelpers(helpers []proc.Identity) (err error) {
	for _, helper := range helpers {
		proc.OnOwnThread(func() { err = errors.Join(err, blockTermination(helper.PID)) })
	}
	return err
}

// blockTermination changes the mask of a process's first thread. libfuse's others block SIGTERM already.
func blockTermination(pid int) error {
	if err := unix.PtraceSeize(pid); err != nil {
		return os.NewSyscallError("ptrace", err)
	}
	defer func() { _ = unix.PtraceDetach(pid) }()
	if err := unix.PtraceInterrupt(pid); err != nil {
		return os.NewSyscallError("ptrace", err)
	}
	if _, _, err := proc.Wait(pid, unix.WALL); err != nil {
		return err
	}
	mask := uint64(1) << (syscall.SIGTERM - 1)
	_, _, errno := unix.Syscall6(unix.SYS_PTRACE, unix.PTRACE_SETSIGMASK, uintptr(pid), unsafe.Sizeof(mask), uintptr(unsafe.Pointer(&mask)), 0, 0)
	if errno != 0 {
		return os.NewSyscallError("ptrace", errno)
	}
	return nil
}
