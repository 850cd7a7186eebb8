package confine

import (
	"cmp"
	"errors"
	"fmt"
	"io/fs"
	"os"
	"path/filepath"
	"strconv"
	"syscall"

	"github.com/landlock-lsm/go-landlock/landlock"
	ll "github.com/landlock-lsm/go-landlock/landlock/syscall"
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

// restrictWithLandlock asks for ABI 3, the first that guards truncation, and for
// nothing later. So a pod is treated alike on every kernel from 6.2 on.
func restrictWithLandlock(grants []grant) error {
	if abi, err := ll.LandlockGetABIVersion(); err != nil {
		return fmt.Errorf("the kernel offers no Landlock: %w", err)
	} else if abi < 3 {
		return fmt.Errorf("the kernel's Landlock has ABI %d, and ABI 3 of Linux 6.2 is needed", abi)
	}
	allowed := stdioRules()
	for _, g := range grants {
		if g.access == hidden && !g.listable || g.kind == fs.ModeSymlink {
			continue
		}
		fd, err := g.open()
		if err != nil {
			return err
		} else if fd >= 0 {
			defer unix.Close(fd)
			allowed = append(allowed, g.landlockRule(descriptorPath(fd)))
		}
	}
	ruleset, flags, err := landlock.V3.NewRulesetFD(allowed...)
	if err != nil {
		return err
	}
	defer unix.Close(ruleset)
	return os.NewSyscallError("landlock_restrict_self", ll.LandlockRestrictSelf(ruleset, flags))
}

func (g grant) landlockRule(path string) landlock.Rule {
	switch {
	case g.listable:
		return landlock.PathAccess(ll.AccessFSReadDir, path)
	case g.access == readOnly && g.kind.IsDir():
		return landlock.RODirs(path)
	case g.access == readOnly:
		return landlock.ROFiles(path)
	case !g.kind.IsDir():
		return landlock.RWFiles(path)
	case g.access == devices:
		return landlock.CompositeRule(landlock.RODirs(path), landlock.RWFiles(path))
	}
	return landlock.RWDirs(path).WithRefer()
}

// stdioRules keep /dev/stdout and its like working. They lead to FIFOs of the keeper,
// which are in a hidden directory.
func stdioRules() []landlock.Rule {
	var allowed []landlock.Rule
	for fd := range 3 {
		// A pipe has no path, and needs no rule.
		target, _ := os.Readlink(descriptorPath(fd))
		if info, err := os.Stat(descriptorPath(fd)); err == nil && info.Mode().Type() == fs.ModeNamedPipe && filepath.IsAbs(target) {
			allowed = append(allowed, landlock.RWFiles(descriptorPath(fd)))
		}
	}
	return allowed
}
