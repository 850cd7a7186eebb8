package confine

import (
	"cmp"
	"errors"
	"fmt"
	"io/fs"
	"os"
	"strconv"
	"syscall"

	"golang.org/x/sys/unix"
)

// Prepare adds what a process needs from its start, if it is to call Enter.
func (p *Policy) Prepare(attr *syscall.SysProcAttr) {
	if p.Method != Namespaces {
		return
	}
	attr.Cloneflags |= unix.CLONE_NEWUSER | unix.CLONE_NEWNS
	attr.UidMappings = []syscall.SysProcIDMap{{ContainerID: os.Geteuid(), HostID: os.Geteuid(), Size: 1}}
	attr.GidMappings = []syscall.SysProcIDMap{{ContainerID: os.Getegid(), HostID: os.Getegid(), Size: 1}}
	attr.AmbientCaps = []uintptr{unix.CAP_SYS_ADMIN}
}

// Enter confines the calling thread, which must be locked and go on to exec. It
// returns the descriptor that a Broker has to serve.
func (p *Policy) Enter() (listener int, err error) {
	if err := unix.Prctl(unix.PR_SET_NO_NEW_PRIVS, 1, 0, 0, 0); err != nil {
		return 0, os.NewSyscallError("set no_new_privs", err)
	}
	guard := restrictWithLandlock
	if p.Method == Namespaces {
		guard = enterView
	}
	mounts, err := readMounts()
	if err != nil {
		return 0, err
	}
	if err := guard(p.rules(mounts).grants()); err != nil {
		return 0, err
	}
	return loadFilter(p.Method)
}

// open follows no link, since a pod may have put one in the path since it was checked.
// It returns -1 for what has gone, or what the user cannot reach anyway.
func (g grant) open() (int, error) {
	path := cmp.Or(g.source, g.path)
	fd, err := unix.Openat2(unix.AT_FDCWD, path, &unix.OpenHow{Flags: unix.O_PATH | unix.O_CLOEXEC, Resolve: unix.RESOLVE_NO_SYMLINKS})
	if errors.Is(err, fs.ErrNotExist) || errors.Is(err, unix.EACCES) {
		return -1, nil
	} else if err != nil {
		return -1, fmt.Errorf("open %s: %w", path, err)
	}
	return fd, nil
}

// descriptorPath names the very file that a descriptor has open, wherever that is by now.
func descriptorPath(fd int) string { return "/proc/self/fd/" + strconv.Itoa(fd) }
