package confine

import (
	"os"
	"path/filepath"
	"unsafe"

	"golang.org/x/sys/unix"
)

// Landlock does not guard a file's mode, owner or times, so the broker does.

// noArg stands for an argument that a call lacks.
const noArg = -1

// fileArgs says in which arguments a call names its file.
type fileArgs struct {
	// descriptor is the file's own if there is no path, and otherwise the directory's.
	descriptor, path, flags int
	noFollow                bool
}

func byDescriptor() fileArgs      { return fileArgs{descriptor: 0, path: noArg, flags: noArg} }
func byPath() fileArgs            { return fileArgs{descriptor: noArg, path: 0, flags: noArg} }
func byLink() fileArgs            { return fileArgs{descriptor: noArg, path: 0, flags: noArg, noFollow: true} }
func byPathAt(flags int) fileArgs { return fileArgs{descriptor: 0, path: 1, flags: flags} }

func attributeHandlers() map[int]callHandler {
	all := ownAttributeHandlers()
	all[unix.SYS_FCHMOD] = chmod(byDescriptor(), 1)
	all[unix.SYS_FCHMODAT] = chmod(byPathAt(noArg), 2)
	all[unix.SYS_FCHOWNAT] = chown(byPathAt(4), 2)
	all[unix.SYS_UTIMENSAT] = setTimes(int(unsafe.Sizeof(unix.Timespec{})))
	return all
}

func chmod(t fileArgs, mode int) callHandler {
	return t.change(func(c *seccompCall, file int) error { return unix.Chmod(descriptorPath(file), uint32(c.args[mode])) })
}

// chown serves a call whose argument number user is the UID, followed by the GID.
func chown(t fileArgs, user int) callHandler {
	return t.change(func(c *seccompCall, file int) error {
		return unix.Fchownat(file, "", c.intArg(user), c.intArg(user+1), unix.AT_EMPTY_PATH)
	})
}

// setTimes serves utimensat, whose two times have this size each.
func setTimes(size int) callHandler {
	apply := func(c *seccompCall, file int) error {
		var times *byte
		if c.args[2] != 0 {
			data, err := c.readExactly(c.args[2], 2*size)
			if err != nil {
				return err
			}
			times = &data[0]
		}
		path, here := append([]byte(descriptorPath(file)), 0), unix.AT_FDCWD
		if _, _, errno := unix.Syscall6(uintptr(c.number), uintptr(here), uintptr(unsafe.Pointer(&path[0])), uintptr(unsafe.Pointer(times)), 0, 0, 0); errno != 0 {
			return errno
		}
		return nil
	}
	return func(b *Broker, c *seccompCall) error {
		if c.args[1] == 0 {
			return byDescriptor().change(apply)(b, c)
		}
		return byPathAt(3).change(apply)(b, c)
	}
}

// change applies a change to the file, if the pod may write there.
func (t fileArgs) change(apply func(c *seccompCall, file int) error) callHandler {
	return func(b *Broker, c *seccompCall) error {
		file, err := t.open(c)
		if err != nil {
			return err
		}
		path, err := os.Readlink(descriptorPath(file))
		if err != nil {
			return err
		}
		var stat unix.Stat_t
		if err := unix.Fstat(file, &stat); err != nil {
			return err
		}
		if nameless := !filepath.IsAbs(path) || stat.Nlink == 0; !nameless && b.rules.access(path) < shared {
			return unix.EPERM
		}
		if err := c.stillWaiting(); err != nil {
			return err
		}
		return apply(c, file)
	}
}

// open can use the broker's root, since under Landlock that is the caller's too.
func (t fileArgs) open(c *seccompCall) (int, error) {
	if t.path == noArg {
		return c.descriptor(c.intArg(t.descriptor))
	}
	path, err := c.readPath(c.args[t.path])
	if err != nil {
		return -1, err
	}
	if name, isOwn := ownProcName(path); isOwn {
		path = c.procPath(name)
	}
	asked, flags := 0, unix.O_PATH|unix.O_CLOEXEC
	if t.flags != noArg {
		asked = c.intArg(t.flags)
	}
	dir := unix.AT_FDCWD
	switch {
	case filepath.IsAbs(path):
	case t.descriptor == noArg || c.intArg(t.descriptor) == unix.AT_FDCWD:
		dir, err = c.closeLater(unix.Open(c.procPath("cwd"), flags, 0))
	default:
		dir, err = c.descriptor(c.intArg(t.descriptor))
	}
	if err != nil || path == "" && asked&unix.AT_EMPTY_PATH != 0 {
		return dir, err
	}
	if t.noFollow || asked&unix.AT_SYMLINK_NOFOLLOW != 0 {
		flags |= unix.O_NOFOLLOW
	}
	return c.closeLater(unix.Openat(dir, path, flags, 0))
}
