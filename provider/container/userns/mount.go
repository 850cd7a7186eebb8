//go:build linux

package userns

import (
	"cmp"
	"errors"
	"fmt"
	"os"

	"golang.org/x/sys/unix"
)

// Mapping is a pod's user namespace.
type Mapping struct {
	IDs Range
	// Path is where the namespace can be opened.
	Path string
}

// ErrNotMappable says that a file system has no ID-mapped mounts.
var ErrNotMappable = errors.New("its file system does not support ID-mapped mounts")

// BindOptions are those of one ID-mapped mount.
type BindOptions struct {
	// ReadOnly does not apply to the mounts below the source.
	ReadOnly bool
	// Follow lets in the mounts that the host makes later.
	Follow bool
}

// Bind mounts source at target, so that the pod sees the owners that the files have on the
// host. As under containerd, the mounts below source come along unmapped.
func (m Mapping) Bind(source, target string, options BindOptions) error {
	return m.bind(source, target, unix.AT_RECURSIVE, options)
}

// BindReadOnly is Bind for source's own mount alone.
func (m Mapping) BindReadOnly(source, target string) error {
	return m.bind(source, target, 0, BindOptions{ReadOnly: true})
}

func (m Mapping) bind(source, target string, recursive uint, options BindOptions) error {
	tree, err := unix.OpenTree(unix.AT_FDCWD, source, unix.OPEN_TREE_CLONE|unix.OPEN_TREE_CLOEXEC|recursive)
	if err != nil {
		return os.NewSyscallError("open_tree", err)
	}
	defer unix.Close(tree)
	if err := mapIDs(tree, m.Path); err != nil {
		return err
	}
	top, all := unix.MountAttr{}, unix.MountAttr{Propagation: unix.MS_PRIVATE}
	if options.ReadOnly {
		top.Attr_set = unix.MOUNT_ATTR_RDONLY
	}
	if options.Follow {
		all.Propagation = unix.MS_SLAVE
	}
	if err := cmp.Or(unix.MountSetattr(tree, "", unix.AT_EMPTY_PATH, &top), unix.MountSetattr(tree, "", unix.AT_EMPTY_PATH|recursive, &all)); err != nil {
		return os.NewSyscallError("mount_setattr", err)
	}
	return os.NewSyscallError("move_mount", unix.MoveMount(tree, "", unix.AT_FDCWD, target, unix.MOVE_MOUNT_F_EMPTY_PATH))
}

// mapIDs takes a mount that is not attached yet.
func mapIDs(mount int, namespacePath string) error {
	namespace, err := os.Open(namespacePath)
	if err != nil {
		return err
	}
	defer namespace.Close()
	switch err := unix.MountSetattr(mount, "", unix.AT_EMPTY_PATH, &unix.MountAttr{Attr_set: unix.MOUNT_ATTR_IDMAP, Userns_fd: uint64(namespace.Fd())}); {
	case errors.Is(err, unix.EINVAL):
		return ErrNotMappable
	case errors.Is(err, unix.EPERM):
		return fmt.Errorf("its mount is ID-mapped already, or belongs to another user namespace: %w", err)
	default:
		return os.NewSyscallError("mount_setattr", err)
	}
}

// CheckKernel tries an ID-mapped tmpfs, which is the last thing that a pod needs to have come
// into Linux. Distributions add it to older versions. Nothing gets mounted.
func CheckKernel(namespacePath string) error {
	if err := mapTmpfs(namespacePath); err != nil {
		return fmt.Errorf("this node's kernel cannot make an ID-mapped mount of a tmpfs, which needs Linux 6.3: %w", err)
	}
	return nil
}

func mapTmpfs(namespacePath string) error {
	system, err := unix.Fsopen("tmpfs", unix.FSOPEN_CLOEXEC)
	if err != nil {
		return os.NewSyscallError("fsopen", err)
	}
	defer unix.Close(system)
	if err := unix.FsconfigCreate(system); err != nil {
		return os.NewSyscallError("fsconfig", err)
	}
	mount, err := unix.Fsmount(system, unix.FSMOUNT_CLOEXEC, 0)
	if err != nil {
		return os.NewSyscallError("fsmount", err)
	}
	defer unix.Close(mount)
	return mapIDs(mount, namespacePath)
}
