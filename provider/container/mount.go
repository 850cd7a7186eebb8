//go:build linux

package container

import (
	"errors"
	"fmt"
	"io"
	"io/fs"
	"os"
	"path/filepath"
	"strings"

	"github.com/moby/sys/mountinfo"
	"golang.org/x/sys/unix"
)

// ensureTmpfs mounts a tmpfs unless dir is one. It stays out of swap where the kernel
// can do that, as it may hold Secrets.
func ensureTmpfs(dir string, flags uintptr, options string) error {
	if err := os.MkdirAll(dir, 0o700); err != nil || isTmpfsRoot(dir) {
		return err
	}
	if hasNoSwap() {
		options = strings.TrimPrefix(options+",noswap", ",")
	}
	if err := unix.Mount("tmpfs", dir, "tmpfs", flags, options); err != nil {
		return fmt.Errorf("mounting a tmpfs at %s: %w", dir, err)
	}
	return nil
}

// isTmpfsRoot does without the mount table, which grows with every container.
func isTmpfsRoot(dir string) bool {
	var own, parent unix.Stat_t
	var system unix.Statfs_t
	return unix.Stat(dir, &own) == nil && unix.Stat(filepath.Dir(dir), &parent) == nil && own.Dev != parent.Dev &&
		unix.Statfs(dir, &system) == nil && system.Type == unix.TMPFS_MAGIC
}

// hasNoSwap asks without mounting, as each refused mount is a line in the kernel's log.
func hasNoSwap() bool {
	fd, err := unix.Fsopen("tmpfs", unix.FSOPEN_CLOEXEC)
	if err != nil {
		return false
	}
	defer unix.Close(fd)
	return unix.FsconfigSetFlag(fd, "noswap") == nil
}

// removeMounted deletes folders, and unmounts whatever is mounted in them. It never
// reaches through a mount into the host's files.
func removeMounted(dirs ...string) error {
	for _, dir := range dirs {
		parent, err := os.Open(filepath.Dir(dir))
		if errors.Is(err, fs.ErrNotExist) {
			continue
		} else if err != nil {
			return err
		}
		if err := errors.Join(under(parent.Name(), removeEntry(parent, filepath.Base(dir))), parent.Close()); err != nil {
			return err
		}
	}
	return nil
}

// Mounts can be stacked, and a container with shared propagation can add more.
const mostStackedMounts = 32

// removeEntry enters only a folder that the kernel has called not empty, as it calls
// a mount point busy instead. The mount table would take longer to read with every pod.
// An error's path starts at name: whole paths would fill memory in a very deep tree.
func removeEntry(parent *os.File, name string) error {
	fd := int(parent.Fd())
	var err error
	for range mostStackedMounts {
		if err = unix.Unlinkat(fd, name, 0); errors.Is(err, unix.EISDIR) {
			err = unix.Unlinkat(fd, name, unix.AT_REMOVEDIR)
		}
		switch {
		case err == nil, errors.Is(err, unix.ENOENT):
			return nil
		case errors.Is(err, unix.EBUSY):
			if err := unmount(descriptorPath(parent.Fd()) + "/" + name); err != nil {
				return &fs.PathError{Op: "unmount", Path: name, Err: err}
			}
		case errors.Is(err, unix.ENOTEMPTY), errors.Is(err, unix.EEXIST):
			if err := emptyFolder(fd, name); err != nil {
				return err
			}
		case !errors.Is(err, unix.EINTR):
			return &fs.PathError{Op: "remove", Path: name, Err: err}
		}
	}
	return &fs.PathError{Op: "remove", Path: name, Err: err}
}

func emptyFolder(parent int, name string) error {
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
				return under(name, err)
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

// under puts a folder in front of an error's path.
func under(folder string, err error) error {
	if failure, ok := errors.AsType[*fs.PathError](err); ok {
		failure.Path = folder + "/" + failure.Path
	}
	return err
}

// unmount first cuts propagation, or the host would lose the mounts that a bind
// of one of its folders shares with it.
func unmount(path string) error {
	fd, err := unix.Open(path, unix.O_PATH|unix.O_NOFOLLOW|unix.O_CLOEXEC, 0)
	if err != nil {
		return err
	}
	err = unix.Mount("", descriptorPath(uintptr(fd)), "", unix.MS_REC|unix.MS_SLAVE, "")
	if err := errors.Join(err, unix.Close(fd)); err != nil {
		return err
	}
	return unix.Unmount(path, unix.MNT_DETACH|unix.UMOUNT_NOFOLLOW)
}

// descriptorPath names exactly the file that is open, whatever has happened to its path since.
func descriptorPath(fd uintptr) string { return fmt.Sprintf("/proc/self/fd/%d", fd) }

// mountTable holds the topmost mount at each mount point.
type mountTable map[string]*mountinfo.Info

// readMountTable touches none of the file systems that it lists.
func readMountTable() (mountTable, error) {
	mounts, err := mountinfo.GetMounts(nil)
	table := make(mountTable, len(mounts))
	for _, mount := range mounts {
		table[mount.Mountpoint] = mount
	}
	return table, err
}

// holder is the mount that a path lies on. It follows no link.
func (t mountTable) holder(path string) *mountinfo.Info {
	for path = filepath.Join("/", path); t[path] == nil; path = filepath.Dir(path) {
		if path == "/" {
			return &mountinfo.Info{Mountpoint: path}
		}
	}
	return t[path]
}

// checkShared makes sure that mounts can propagate through the host's path as asked.
func (t mountTable) checkShared(path string, slaveWillDo bool) error {
	holder := t.holder(path)
	if strings.Contains(holder.Optional, "shared:") || slaveWillDo && strings.Contains(holder.Optional, "master:") {
		return nil
	}
	return fmt.Errorf("mountPropagation needs %s on a shared mount: run `mount --make-rshared %s` on the host", path, holder.Mountpoint)
}
