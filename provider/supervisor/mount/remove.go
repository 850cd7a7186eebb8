//go:build linux

package mount

import (
	"errors"
	"fmt"
	"io"
	"io/fs"
	"os"
	"path/filepath"

	"golang.org/x/sys/unix"
)

// Remove deletes folders, and unmounts whatever is mounted in them. It never
// reaches through a mount into the host's files.
func Remove(dirs ...string) error {
	for _, dir := range dirs {
		parent, err := os.Open(filepath.Dir(dir))
		if errors.Is(err, fs.ErrNotExist) {
			continue
		} else if err != nil {
			return err
		}
		if err := errors.Join(prefixErrorPath(parent.Name(), removeEntry(parent, filepath.Base(dir))), parent.Close()); err != nil {
			return err
		}
	}
	return nil
}

// Mounts can be stacked, and a container with shared propagation can add more.
const maxStackedMounts = 32

// removeEntry descends into a folder only after ENOTEMPTY. A mount point gives EBUSY instead,
// so it is never entered, and the mount table, which grows with every pod, need not be read.
// An error's path is relative to parent, as full paths would fill memory in a very deep tree.
func removeEntry(parent *os.File, name string) error {
	fd := int(parent.Fd())
	var err error
	for range maxStackedMounts {
		if err = unix.Unlinkat(fd, name, 0); errors.Is(err, unix.EISDIR) {
			err = unix.Unlinkat(fd, name, unix.AT_REMOVEDIR)
		}
		switch {
		case err == nil, errors.Is(err, unix.ENOENT):
			return nil
		case errors.Is(err, unix.EBUSY):
			if err := unmount(DescriptorPath(parent.Fd()) + "/" + name); err != nil {
				return &fs.PathError{Op: "unmount", Path: name, Err: err}
			}
		case errors.Is(err, unix.ENOTEMPTY), errors.Is(err, unix.EEXIST):
			if err := EmptyFolder(fd, name); err != nil {
				return err
			}
		case !errors.Is(err, unix.EINTR):
			return &fs.PathError{Op: "remove", Path: name, Err: err}
		}
	}
	return &fs.PathError{Op: "remove", Path: name, Err: err}
}

// EmptyFolder is Remove for all that is in a folder.
func EmptyFolder(parent int, name string) error {
	fd, err := unix.Openat(parent, name, unix.O_RDONLY|unix.O_DIRECTORY|unix.O_NOFOLLOW|unix.O_CLOEXEC, 0)
	if err != nil {
		return &fs.PathError{Op: "open", Path: name, Err: err}
	}
	dir := os.NewFile(uintptr(fd), name)
	defer dir.Close()
	// In batches, as a pod may have left millions of files. Deleting can make a
	// listing skip entries, so each batch is read from the start.
	const batch = 1024
	for {
		names, err := dir.Readdirnames(batch)
		if err != nil && !errors.Is(err, io.EOF) {
			return err
		}
		for _, entry := range names {
			if err := removeEntry(dir, entry); err != nil {
				return prefixErrorPath(name, err)
			}
		}
		if len(names) < batch {
			return nil
		}
		if _, err := dir.Seek(0, io.SeekStart); err != nil {
			return err
		}
	}
}

// prefixErrorPath puts a folder in front of an error's path.
func prefixErrorPath(folder string, err error) error {
	if failure, ok := errors.AsType[*fs.PathError](err); ok {
		failure.Path = folder + "/" + failure.Path
	}
	return err
}

// unmount first makes the mount a slave. Otherwise unmounting a bind of a host's
// folder would propagate, and remove the host's own mounts below that folder.
func unmount(path string) error {
	fd, err := unix.Open(path, unix.O_PATH|unix.O_NOFOLLOW|unix.O_CLOEXEC, 0)
	if err != nil {
		return err
	}
	err = unix.Mount("", DescriptorPath(uintptr(fd)), "", unix.MS_REC|unix.MS_SLAVE, "")
	if err := errors.Join(err, unix.Close(fd)); err != nil {
		return err
	}
	return unix.Unmount(path, unix.MNT_DETACH|unix.UMOUNT_NOFOLLOW)
}

// DescriptorPath names exactly the file that is open, whatever has happened to its path since.
func DescriptorPath(fd uintptr) string { return fmt.Sprintf("/proc/self/fd/%d", fd) }
