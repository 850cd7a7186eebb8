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
	"golang.org/x/sys/unix"
)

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

// treeCopy holds the first copy of each file that has several names.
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
	if err := copyAttributes(source, target, &stat); err != nil {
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

// copyAttributes starts with the owner, since changing that drops setuid bits and capabilities.
func copyAttributes(source, target string, stat *unix.Stat_t) error {
	if err := unix.Lchown(target, int(stat.Uid), int(stat.Gid)); err != nil {
		return err
	}
	if stat.Mode&unix.S_IFMT != unix.S_IFLNK {
		if err := unix.Chmod(target, stat.Mode&^unix.S_IFMT); err != nil {
			return err
		}
	}
	if err := copyXattrs(source, target); err != nil && !errors.Is(err, unix.ENOTSUP) {
		return err
	}
	return unix.UtimesNanoAt(unix.AT_FDCWD, target, []unix.Timespec{stat.Atim, stat.Mtim}, unix.AT_SYMLINK_NOFOLLOW)
}

// copyXattrs leaves out SELinux labels, which are the host's to give.
func copyXattrs(source, target string) error {
	names, err := readSized(func(buffer []byte) (int, error) { return unix.Llistxattr(source, buffer) })
	if err != nil {
		return err
	}
	for name := range strings.SplitSeq(string(names), "\x00") {
		if name == "" || name == "security.selinux" {
			continue
		}
		value, err := readSized(func(buffer []byte) (int, error) { return unix.Lgetxattr(source, name, buffer) })
		if err == nil {
			err = unix.Lsetxattr(target, name, value, 0)
		}
		if err != nil && !errors.Is(err, unix.ENOTSUP) {
			return err
		}
	}
	return nil
}

// readSized makes a call that tells the size of its answer when it gets no buffer.
func readSized(read func([]byte) (int, error)) ([]byte, error) {
	size, err := read(nil)
	if err != nil || size == 0 {
		return nil, err
	}
	buffer := make([]byte, size)
	if size, err = read(buffer); err != nil {
		return nil, err
	}
	return buffer[:size], nil
}
