//go:build linux

package mount

import (
	"context"
	"errors"
	"io/fs"
	"os"
	"path/filepath"
	"strings"

	pathrs "github.com/cyphar/filepath-securejoin/pathrs-lite"
	"golang.org/x/sys/unix"

	"github.com/vkubelet/vkubelet/provider/supervisor/volume"
)

// Pins is a folder of bind mounts for one run of a container. Each is made from an open descriptor,
// so a pod cannot get anything else mounted by swapping in a symlink.
type Pins struct {
	// Dir becomes a tmpfs, with which all pins are removed together. Unmounting one by itself
	// could also remove a mount that the host has since made on the same folder.
	Dir   string
	Calls *Calls
}

// Attach mounts source at target.
type Attach func(source, target string) error

// SubPath pins a path inside root, which it creates as a folder if it is missing. It refuses a symlink that leads out of root.
func (p Pins) SubPath(ctx context.Context, root, inside, name string, attach Attach) (source string, isFile bool, err error) {
	return p.Pin(ctx, filepath.Join(root, inside), name, attach, func(ctx context.Context) (*os.File, error) {
		top, err := filepath.EvalSymlinks(root)
		if err != nil {
			return nil, err
		}
		resolved, err := followLinks(top, filepath.Clean(inside))
		if err != nil {
			return nil, err
		}
		// A link that appears from now on resolves as if root were "/".
		return openOrMake(ctx, top, resolved)
	})
}

// Pin mounts, under the name, what open finds at path.
func (p Pins) Pin(ctx context.Context, path, name string, attach Attach, open func(context.Context) (*os.File, error)) (source string, isFile bool, err error) {
	if err := EnsureTmpfs(p.Dir, unix.MS_NOSUID|unix.MS_NODEV, "mode=700"); err != nil {
		return "", false, err
	}
	var info fs.FileInfo
	if err := p.Calls.Run(ctx, path, VolumeTimeout, func(ctx context.Context, _ func()) error {
		// The descriptor keeps a call that is unblocked late from touching the next attempt's pins.
		dir, err := os.Open(p.Dir)
		if err != nil {
			return err
		}
		defer dir.Close()
		handle, err := open(ctx)
		if err != nil {
			return err
		}
		defer handle.Close()
		info, err = handle.Stat()
		if err := errors.Join(err, ctx.Err()); err != nil {
			return err
		}
		target := filepath.Join(DescriptorPath(dir.Fd()), name)
		if info.IsDir() {
			err = os.Mkdir(target, 0o700)
		} else {
			err = MakeFile(int(dir.Fd()), name)
		}
		if err != nil {
			return err
		}
		return attach(DescriptorPath(handle.Fd()), target)
	}); err != nil {
		return "", false, err
	}
	return filepath.Join(p.Dir, name), !info.IsDir(), nil
}

// errBadLink is the same whether or not the link's target exists, which is none of the pod's business.
var errBadLink = errors.New("it has a symbolic link that does not lead to a file inside the volume")

// followLinks resolves a path as far as it exists. Like the kubelet, it reads links as the host does.
func followLinks(root, inside string) (string, error) {
	path := filepath.Join(root, inside)
	info, err := os.Lstat(path)
	if dir := filepath.Dir(inside); err != nil && dir != inside {
		parent, err := followLinks(root, dir)
		return filepath.Join(parent, filepath.Base(inside)), err
	}
	resolved, err := filepath.EvalSymlinks(path)
	switch {
	case err == nil && volume.Within(resolved, root):
		return filepath.Join(".", strings.TrimPrefix(resolved, root)), nil
	case err == nil, info != nil && info.Mode().Type() == fs.ModeSymlink:
		return "", errBadLink
	default:
		return "", err
	}
}

// BindTree is an Attach that takes the mounts below the source along.
func BindTree(source, target string) error {
	return unix.Mount(source, target, "", unix.MS_BIND|unix.MS_REC, "")
}

// BindTreeReadOnly makes every mount of the tree read-only, and lets no later one in.
// The runtime's "rro" option will not do: old runtimes ignore it, and some builds of
// crun list it among their features and then fail on it.
func BindTreeReadOnly(source, target string) error {
	tree, err := unix.OpenTree(unix.AT_FDCWD, source, unix.OPEN_TREE_CLONE|unix.OPEN_TREE_CLOEXEC|unix.AT_RECURSIVE)
	if err != nil {
		return os.NewSyscallError("open_tree", err)
	}
	defer unix.Close(tree)
	attributes := &unix.MountAttr{Attr_set: unix.MOUNT_ATTR_RDONLY, Propagation: unix.MS_PRIVATE}
	if err := unix.MountSetattr(tree, "", unix.AT_EMPTY_PATH|unix.AT_RECURSIVE, attributes); err != nil {
		return os.NewSyscallError("mount_setattr", err)
	}
	return os.NewSyscallError("move_mount", unix.MoveMount(tree, "", unix.AT_FDCWD, target, unix.MOVE_MOUNT_F_EMPTY_PATH))
}

// openOrMake gives each folder that it makes root's own mode, as the kubelet does for a subPath.
func openOrMake(ctx context.Context, root, inside string) (*os.File, error) {
	if handle, err := pathrs.OpenInRoot(root, inside); !errors.Is(err, fs.ErrNotExist) {
		return handle, err
	}
	top, err := os.OpenFile(root, unix.O_PATH|unix.O_DIRECTORY, 0)
	if err != nil {
		return nil, err
	}
	defer top.Close()
	info, err := top.Stat()
	if err != nil {
		return nil, err
	}
	parent, err := openOrMake(ctx, root, filepath.Dir(filepath.Clean(inside)))
	if err != nil {
		return nil, err
	}
	defer parent.Close()
	if err := ctx.Err(); err != nil {
		return nil, err
	}
	dir, err := pathrs.MkdirAllHandle(top, inside, info.Mode().Perm())
	if err != nil {
		return nil, err
	}
	if err := os.Chmod(DescriptorPath(dir.Fd()), info.Mode()); err != nil {
		return nil, errors.Join(err, dir.Close())
	}
	return dir, nil
}
