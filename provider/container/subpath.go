//go:build linux

package container

import (
	"context"
	"errors"
	"fmt"
	"io"
	"io/fs"
	"os"
	"path/filepath"
	"strings"

	securejoin "github.com/cyphar/filepath-securejoin"
	pathrs "github.com/cyphar/filepath-securejoin/pathrs-lite"
	"golang.org/x/sys/unix"

	"github.com/vkubelet/vkubelet/provider/container/image"
	"github.com/vkubelet/vkubelet/provider/supervisor/volume"
)

// copySubPath copies a subPath of a volume that the agent updates. An update deletes the
// files that it replaces, and no runtime can mount a deleted file. A missing subPath
// is an empty folder.
func copySubPath(ctx context.Context, dir, inside, target string) (source string, isFile bool, err error) {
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

// pin resolves a path inside root, creates it as a folder if it is missing, and bind-mounts it
// in the bundle. Symlinks resolve as if root were "/", and the mount is made from an open
// descriptor, so a pod cannot get anything outside root mounted by swapping in a symlink.
func (b *specBuilder) pin(ctx context.Context, root, inside, name string, attach func(source, target string) error) (source string, isFile bool, err error) {
	// All pins are removed together with this tmpfs. Unmounting one by itself could also remove
	// a mount that the host has since made on the same folder.
	pins := filepath.Join(b.dirs.bundle(b.request.ID), "pins")
	if err := ensureTmpfs(pins, unix.MS_NOSUID|unix.MS_NODEV, "mode=700"); err != nil {
		return "", false, err
	}
	var info fs.FileInfo
	if err := b.runtime.mountCalls.run(ctx, filepath.Join(root, inside), volumeTimeout, func(ctx context.Context, _ func()) error {
		// The descriptor keeps a call that is unblocked late from touching the next attempt's pins.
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
// the host reads them. The kubelet treats an absolute symlink the same way.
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

// copyOut copies the file or the folder at a path inside root, which no container may
// be able to change. For a missing one it makes an empty folder with the mode.
func copyOut(ctx context.Context, root, inside, target string, mode fs.FileMode) (isFile bool, err error) {
	source, err := securejoin.SecureJoin(root, inside)
	if err != nil {
		return false, err
	}
	info, err := os.Lstat(source)
	switch {
	case errors.Is(err, fs.ErrNotExist):
		return false, errors.Join(os.Mkdir(target, 0o700), os.Chmod(target, mode))
	case err != nil:
		return false, err
	}
	return !info.IsDir(), treeCopy{}.entry(ctx, source, target)
}

// treeCopy maps each hard-linked file to its first copy. go-archive's copy would drop most extended attributes.
type treeCopy map[inode]string

type inode struct{ device, number uint64 }

// entry keeps owners, modes, times, links and extended attributes, and follows no link.
func (t treeCopy) entry(ctx context.Context, source, target string) error {
	if err := ctx.Err(); err != nil {
		return err
	}
	var stat unix.Stat_t
	if err := unix.Lstat(source, &stat); err != nil {
		return &fs.PathError{Op: "lstat", Path: source, Err: err}
	}
	kind := stat.Mode & unix.S_IFMT
	if id := (inode{stat.Dev, stat.Ino}); kind != unix.S_IFDIR && stat.Nlink > 1 {
		if first, copied := t[id]; copied {
			return os.Link(first, target)
		}
		t[id] = target
	}
	var err error
	switch kind {
	case unix.S_IFDIR:
		err = t.folder(ctx, source, target)
	case unix.S_IFREG:
		err = copyContent(source, target)
	case unix.S_IFLNK:
		var text string
		if text, err = os.Readlink(source); err == nil {
			err = os.Symlink(text, target)
		}
	default:
		err = os.NewSyscallError("mknod", unix.Mknod(target, kind, int(stat.Rdev)))
	}
	if err != nil {
		return err
	}
	if err := image.CopyAttributes(source, target); err != nil {
		return fmt.Errorf("copying the attributes of %s: %w", source, err)
	}
	return nil
}

func (t treeCopy) folder(ctx context.Context, source, target string) error {
	entries, err := os.ReadDir(source)
	if err != nil {
		return err
	}
	if err := os.Mkdir(target, 0o700); err != nil {
		return err
	}
	for _, entry := range entries {
		if err := t.entry(ctx, filepath.Join(source, entry.Name()), filepath.Join(target, entry.Name())); err != nil {
			return err
		}
	}
	return nil
}

func copyContent(source, target string) error {
	from, err := os.Open(source)
	if err != nil {
		return err
	}
	defer from.Close()
	to, err := os.OpenFile(target, os.O_WRONLY|os.O_CREATE|os.O_EXCL, 0o600)
	if err != nil {
		return err
	}
	_, err = io.Copy(to, from)
	return errors.Join(err, to.Close())
}
