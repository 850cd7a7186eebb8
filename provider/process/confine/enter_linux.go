package confine

import (
	"cmp"
	"errors"
	"fmt"
	"io/fs"
	"os"
	"path/filepath"
	"strconv"
	"strings"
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

// descriptorPath names the file that a descriptor has open, wherever that is by now.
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

// staging is a directory that every host has. A tmpfs covers it for a moment, in the
// caller's own mount namespace.
const staging = "/dev"

func mountStaging() error {
	return os.NewSyscallError("mount a tmpfs", unix.Mount("tmpfs", staging, "tmpfs", unix.MS_NOSUID|unix.MS_NODEV, "mode=755"))
}

// Overlay gives a file other content, in the caller's own mount namespace.
func Overlay(path string, content []byte) error {
	if err := mountStaging(); err != nil {
		return err
	}
	file := filepath.Join(staging, "file")
	err := errors.Join(os.WriteFile(file, content, 0o644), os.Chmod(file, 0o644))
	if err == nil {
		err = os.NewSyscallError("mount over "+path, unix.Mount(file, path, "", unix.MS_BIND, ""))
	}
	return errors.Join(err, unix.Unmount(staging, unix.MNT_DETACH))
}

// enterView gives the process a root that holds the grants and nothing else. The
// descriptors that it opens are closed by the exec that follows.
func enterView(grants []grant) error {
	if err := errors.Join(isolateTerminals(), copySSHSettings()); err != nil {
		return err
	}
	// The staging tmpfs hides what is under it, so every source is opened first.
	trees := make([]int, len(grants))
	links := make([]string, len(grants))
	for i, g := range grants {
		var err error
		trees[i] = -1
		switch {
		case g.kind == fs.ModeSymlink:
			links[i], _ = os.Readlink(g.path)
		case g.access != hidden:
			trees[i], err = g.cloneTree()
		case g.path != "/":
			trees[i], err = emptyTree()
		}
		if err != nil {
			return err
		}
	}
	if err := mountStaging(); err != nil {
		return err
	}
	root, err := os.OpenRoot(staging)
	if err != nil {
		return err
	}
	defer root.Close()
	for i, g := range grants {
		if err := g.place(root, trees[i], links[i]); err != nil {
			return fmt.Errorf("show %s to the container: %w", g.path, err)
		}
	}
	// The empty directories have been filled by now.
	seal := &unix.MountAttr{Attr_set: unix.MOUNT_ATTR_RDONLY}
	err = unix.MountSetattr(unix.AT_FDCWD, staging, 0, seal)
	for i, g := range grants {
		if err == nil && g.access == hidden && trees[i] >= 0 {
			err = unix.MountSetattr(trees[i], "", unix.AT_EMPTY_PATH, seal)
		}
	}
	if err != nil {
		return os.NewSyscallError("mount_setattr", err)
	}
	if err := unix.Chdir(staging); err != nil {
		return os.NewSyscallError("chdir", err)
	}
	// This stacks the old root on top of the new one, and the unmount then detaches it.
	if err := unix.PivotRoot(".", "."); err != nil {
		return os.NewSyscallError("pivot_root", err)
	}
	return os.NewSyscallError("unmount the host's root", unix.Unmount(".", unix.MNT_DETACH))
}

// cloneTree returns a detached copy of the grant's mounts, or -1 if it has gone.
func (g grant) cloneTree() (int, error) {
	fd, err := g.open()
	if fd < 0 {
		return -1, err
	}
	defer unix.Close(fd)
	const whole = unix.AT_EMPTY_PATH | unix.AT_RECURSIVE
	tree, err := unix.OpenTree(fd, "", whole|unix.OPEN_TREE_CLONE|unix.OPEN_TREE_CLOEXEC)
	if err != nil {
		return -1, fmt.Errorf("copy the mounts of %s: %w", g.path, err)
	}
	// What the host mounts later would not be read-only, so it is kept out.
	attr := unix.MountAttr{Propagation: unix.MS_PRIVATE}
	if g.access != writable {
		attr.Attr_set = unix.MOUNT_ATTR_RDONLY
	}
	return tree, os.NewSyscallError("mount_setattr, of Linux 5.12", unix.MountSetattr(tree, "", whole, &attr))
}

// emptyTree returns a new, detached tmpfs.
func emptyTree() (int, error) {
	fd, err := unix.Fsopen("tmpfs", unix.FSOPEN_CLOEXEC)
	if err != nil {
		return -1, os.NewSyscallError("fsopen", err)
	}
	defer unix.Close(fd)
	if err := errors.Join(unix.FsconfigSetString(fd, "mode", "755"), unix.FsconfigCreate(fd)); err != nil {
		return -1, os.NewSyscallError("fsconfig", err)
	}
	tree, err := unix.Fsmount(fd, unix.FSMOUNT_CLOEXEC, 0)
	return tree, os.NewSyscallError("fsmount", err)
}

// place works through root, since a mount point may lie in a directory that the pod writes to.
func (g grant) place(root *os.Root, tree int, link string) error {
	name := filepath.Join(".", g.path)
	if tree < 0 && link == "" {
		return nil
	}
	if _, err := root.Lstat(name); errors.Is(err, fs.ErrNotExist) {
		if err := g.makeEntry(root, name, link); err != nil && !errors.Is(err, fs.ErrExist) {
			return err
		}
	}
	if tree < 0 {
		return nil
	}
	point, err := root.OpenFile(name, unix.O_PATH, 0)
	if err != nil {
		return err
	}
	defer point.Close()
	return unix.MoveMount(tree, "", int(point.Fd()), "", unix.MOVE_MOUNT_F_EMPTY_PATH|unix.MOVE_MOUNT_T_EMPTY_PATH)
}

func (g grant) makeEntry(root *os.Root, name, link string) error {
	if err := root.MkdirAll(filepath.Dir(name), 0o755); err != nil {
		return err
	}
	switch {
	case link != "":
		return root.Symlink(link, name)
	case g.kind.IsDir():
		return root.Mkdir(name, 0o755)
	}
	return root.WriteFile(name, nil, 0o644)
}

// isolateTerminals hides the user's terminals. The process's own becomes /dev/console, so that it keeps a name.
func isolateTerminals() error {
	if own, _ := os.Readlink(descriptorPath(0)); strings.HasPrefix(own, "/dev/pts/") {
		_ = unix.Mount(own, "/dev/console", "", unix.MS_BIND, "")
	}
	err := unix.Mount("devpts", "/dev/pts", "devpts", unix.MS_NOSUID|unix.MS_NOEXEC, "newinstance,ptmxmode=666,mode=620")
	if errors.Is(err, fs.ErrNotExist) {
		return nil
	}
	return os.NewSyscallError("mount /dev/pts", err)
}

// copySSHSettings makes the user the owner of the files that ssh includes. In a user
// namespace root's files seem to be nobody's, and ssh refuses to start with such a file.
func copySSHSettings() error {
	included, _ := filepath.Glob("/etc/ssh/ssh_config.d/*.conf")
	// Red Hat's included file includes this one.
	for _, path := range append(included, "/etc/crypto-policies/back-ends/openssh.config") {
		if content, err := os.ReadFile(path); err == nil {
			if err := Overlay(path, content); err != nil {
				return err
			}
		}
	}
	return nil
}
