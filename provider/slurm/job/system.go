//go:build linux

package job

import (
	"os"
	"syscall"

	"golang.org/x/sys/unix"
)

// namespaces make a child the root of new ones, and have it killed with its parent's thread.
// The host's later mounts still show in them, as an automounter needs.
func namespaces(hostNetwork bool) *syscall.SysProcAttr {
	attr := &syscall.SysProcAttr{
		Cloneflags:  unix.CLONE_NEWUSER | unix.CLONE_NEWNS | unix.CLONE_NEWPID | unix.CLONE_NEWUTS | unix.CLONE_NEWIPC,
		UidMappings: []syscall.SysProcIDMap{{HostID: os.Getuid(), Size: 1}},
		GidMappings: []syscall.SysProcIDMap{{HostID: os.Getgid(), Size: 1}},
		Pdeathsig:   syscall.SIGKILL,
	}
	if !hostNetwork {
		attr.Cloneflags |= unix.CLONE_NEWNET
	}
	return attr
}

// mountPrivate gives the pod process the /proc of its PID namespace, and a tmpfs that no process outside it sees.
func mountPrivate(memoryDir string) error {
	if err := unix.Mount("tmpfs", memoryDir, "tmpfs", unix.MS_NOSUID|unix.MS_NODEV, "mode=0700"); err != nil {
		return &os.PathError{Op: "mount", Path: memoryDir, Err: err}
	}
	if err := unix.Mount("proc", "/proc", "proc", unix.MS_NOSUID|unix.MS_NODEV|unix.MS_NOEXEC, ""); err != nil {
		return &os.PathError{Op: "mount", Path: "/proc", Err: err}
	}
	return nil
}

// moveWorkingDirTo mounts the working directory at a new folder, and leaves it for the root.
func moveWorkingDirTo(path string) error {
	if err := os.Mkdir(path, 0o700); err != nil {
		return err
	}
	if err := unix.Mount(".", path, "", unix.MS_BIND|unix.MS_REC, ""); err != nil {
		return &os.PathError{Op: "mount", Path: path, Err: err}
	}
	return os.Chdir("/")
}

func socketPair() (near, far *os.File, err error) {
	fds, err := unix.Socketpair(unix.AF_UNIX, unix.SOCK_SEQPACKET|unix.SOCK_CLOEXEC, 0)
	if err != nil {
		return nil, nil, os.NewSyscallError("socketpair", err)
	}
	return os.NewFile(uintptr(fds[0]), "channel"), os.NewFile(uintptr(fds[1]), "channel"), nil
}
