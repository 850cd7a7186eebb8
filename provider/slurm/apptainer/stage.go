//go:build linux

package apptainer

import (
	"encoding/json"
	"errors"
	"fmt"
	"io"
	"io/fs"
	"os"
	"path/filepath"
	"strconv"
	"syscall"

	"github.com/moby/sys/mountinfo"
	"golang.org/x/sys/unix"

	"github.com/vkubelet/vkubelet/provider/slurm/sandbox"
	"github.com/vkubelet/vkubelet/provider/supervisor/proc"
)

// Apptainer splits its options' paths at commas and colons, so it gets these names, which are
// in its working directory.
const (
	mountsName  = "mounts"
	overlayName = "overlay"
)

// stagedMounts is where the container first has its mounts. That also hides any scripts of the
// image's, which Apptainer would run from there with every capability.
const stagedMounts = "/.singularity.d/env"

// staging is the input of the stage step.
type staging struct {
	// Dir is an empty folder, over which each run mounts its own.
	Dir         string
	WritableDir string
	Mounts      []sandbox.Mount
	// Args and Env are Apptainer's.
	Args, Env []string
}

// stage returns only if Apptainer did not run. A mount that it makes read-only stays so in
// Apptainer's user namespace, whatever the capabilities there.
func stage(input io.Reader) error {
	var s staging
	if err := json.NewDecoder(input).Decode(&s); err != nil {
		return fmt.Errorf("read what to stage: %w", err)
	}
	if err := errors.Join(
		mountAt("proc", "/proc", "proc", unix.MS_NOSUID|unix.MS_NODEV|unix.MS_NOEXEC),
		mountAt("tmpfs", s.Dir, "tmpfs", unix.MS_NOSUID|unix.MS_NODEV),
		protectSysfs(),
	); err != nil {
		return err
	}
	if err := errors.Join(os.Chdir(s.Dir), os.Mkdir(mountsName, 0o700), os.Symlink(s.WritableDir, overlayName)); err != nil {
		return err
	}
	for i, m := range s.Mounts {
		if err := bind(m.Source, filepath.Join(mountsName, strconv.Itoa(i)), m.ReadOnly); err != nil {
			return fmt.Errorf("prepare the mount at %q: %w", m.Target, err)
		}
	}
	// The setting was the first thread's, and exec may be called on another.
	if err := proc.SetParentDeathSignal(syscall.SIGKILL); err != nil {
		return err
	}
	for fd := greetingFD; fd < stdinFD+3; fd++ {
		if _, err := unix.FcntlInt(uintptr(fd), unix.F_SETFD, 0); err != nil {
			return os.NewSyscallError("fcntl", err)
		}
	}
	// Apptainer leaves this mount namespace, which would then end and detach its mounts. An
	// Apptainer that was moved, as conda's is, would no longer find its files by its own path.
	if _, err := unix.Open("/proc/self/ns/mnt", unix.O_RDONLY, 0); err != nil {
		return os.NewSyscallError("open the mount namespace", err)
	}
	return fmt.Errorf("run %s: %w", s.Args[0], syscall.Exec(s.Args[0], s.Args, s.Env))
}

// protectSysfs makes /sys read-only. The user may own cgroups there, with other jobs and logins in them.
func protectSysfs() error {
	mounts, err := mountinfo.GetMounts(mountinfo.PrefixFilter("/sys"))
	for _, m := range mounts {
		// What is out of reach here is so in the container too.
		if failed := remountReadOnly(m.Mountpoint); !errors.Is(failed, fs.ErrPermission) && !errors.Is(failed, fs.ErrNotExist) {
			err = errors.Join(err, failed)
		}
	}
	return err
}
