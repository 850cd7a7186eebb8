//go:build linux

package mount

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

	"github.com/vkubelet/vkubelet/provider/supervisor/volume"
)

// CopySubPath copies a subPath of a volume that the agent updates. An update deletes the
// files that it replaces, and no runtime can mount a deleted file. A missing subPath
// is an empty folder.
func CopySubPath(ctx context.Context, dir, inside, target string) (source string, isFile bool, err error) {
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
		isFile, err = CopyOut(ctx, filepath.Join(dir, version), inside, target, top.Mode(), copyOwnerModeAndTimes)
		return err
	})
	return target, isFile, err
}

func copyOwnerModeAndTimes(source, target string) error {
	var stat unix.Stat_t
	if err := unix.Lstat(source, &stat); err != nil {
		return err
	}
	if err := unix.Lchown(target, int(stat.Uid), int(stat.Gid)); err != nil || stat.Mode&unix.S_IFMT == unix.S_IFLNK {
		return err
	}
	return errors.Join(unix.Chmod(target, stat.Mode&^unix.S_IFMT), unix.UtimesNano(target, []unix.Timespec{stat.Atim, stat.Mtim}))
}

// CopyOut copies the file or the folder at a path inside root, which no container may
// be able to change. For a missing one it makes an empty folder with the mode.
func CopyOut(ctx context.Context, root, inside, target string, mode fs.FileMode, copyAttributes func(source, target string) error) (isFile bool, err error) {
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
	return !info.IsDir(), treeCopy{copyAttributes, map[inode]string{}}.entry(ctx, source, target)
}

// treeCopy is one copy in progress. go-archive's would drop most extended attributes.
type treeCopy struct {
	copyAttributes func(source, target string) error
	// firstCopies has each hard-linked file's.
	firstCopies map[inode]string
}

type inode struct{ device, number uint64 }

// entry keeps links, and follows none.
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
		if first, copied := t.firstCopies[id]; copied {
			return os.Link(first, target)
		}
		t.firstCopies[id] = target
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
	if err := t.copyAttributes(source, target); err != nil {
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
