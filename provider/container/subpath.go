//go:build linux

package container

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

// snapshot copies a subPath of a volume that the agent updates. An update deletes the
// files that it replaces, and no runtime can mount a deleted file. A missing subPath
// is an empty folder.
func snapshot(ctx context.Context, dir, inside, target string) (source string, isFile bool, err error) {
	if err := os.MkdirAll(filepath.Dir(target), 0o700); err != nil {
		return "", false, err
	}
	// A subPath may lead through the volume's link to its current version.
	inside = filepath.Clean(inside)
	if first, rest, _ := strings.Cut(inside, "/"); first == volume.DataLink {
		inside = filepath.Join(".", rest)
	}
	err = volume.WithVersion(ctx, dir, func(version string) error {
		if err := os.RemoveAll(target); err != nil {
			return err
		}
		top, err := os.Stat(dir)
		if err != nil {
			return err
		}
		isFile, err = copyOut(ctx, filepath.Join(dir, version), inside, target, top.Mode())
		return err
	})
	return target, isFile, err
}

// pin binds what a path inside root names now to a place in the bundle, making a
// folder of it if it is missing. Links that lead out of root resolve as if it were "/", and
// a pod that swaps one in later is too late, so nothing outside root is ever mounted.
func (b *builder) pin(ctx context.Context, root, inside, name string, attach func(source, target string) error) (source string, isFile bool, err error) {
	// Pins go all at once with this mount. Unmounting one by itself could take along
	// a mount that the host has since made on the same folder.
	pins := filepath.Join(b.box.bundle(b.ID), "pins")
	if err := ensureTmpfs(pins, unix.MS_NOSUID|unix.MS_NODEV, "mode=700"); err != nil {
		return "", false, err
	}
	var info fs.FileInfo
	if err := b.mountCalls.run(ctx, filepath.Join(root, inside), volumeTimeout, func(ctx context.Context, _ func()) error {
		// Through a descriptor, a call that wakes late cannot reach the next try's pins.
		dir, err := os.Open(pins)
		if err != nil {
			return err
		}
		defer dir.Close()
		handle, err := openOrMake(ctx, root, followLinks(root, filepath.Clean(inside)))
		if err != nil {
			return err
		}
		defer handle.Close()
		info, err = handle.Stat()
		if err := errors.Join(err, ctx.Err()); err != nil {
			return err
		}
		target := filepath.Join(descriptorPath(dir.Fd()), name)
		if info.IsDir() {
			err = os.Mkdir(target, 0o700)
		} else {
			err = makeFile(int(dir.Fd()), name)
		}
		if err != nil {
			return err
		}
		return attach(descriptorPath(handle.Fd()), target)
	}); err != nil {
		return "", false, err
	}
	return filepath.Join(pins, name), !info.IsDir(), nil
}

// followLinks resolves a path as far as it exists, if its links stay inside root as
// the host reads them. The kubelet takes an absolute link so.
func followLinks(root, inside string) string {
	resolved, err := filepath.EvalSymlinks(filepath.Join(root, inside))
	switch dir := filepath.Dir(inside); {
	case err == nil && volume.Within(resolved, root):
		return filepath.Join(".", strings.TrimPrefix(resolved, root))
	case errors.Is(err, fs.ErrNotExist) && dir != inside:
		return filepath.Join(followLinks(root, dir), filepath.Base(inside))
	default:
		return inside
	}
}

func bindTree(source, target string) error {
	return unix.Mount(source, target, "", unix.MS_BIND|unix.MS_REC, "")
}

// bindTreeReadOnly makes every mount of the tree read-only, and lets no later one in.
// The runtime's "rro" option will not do: old runtimes ignore it, and some builds of
// crun list it among their features and then fail on it.
func bindTreeReadOnly(source, target string) error {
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
	if err := os.Chmod(descriptorPath(dir.Fd()), info.Mode()); err != nil {
		return nil, errors.Join(err, dir.Close())
	}
	return dir, nil
}
