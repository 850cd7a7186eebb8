package storage

import (
	"strconv"

	"golang.org/x/sys/unix"
)

// statAt neither triggers an automount nor waits for a file server.
func statAt(parent int, name string) (fileStat, error) {
	var stat unix.Statx_t
	err := unix.Statx(parent, name, unix.AT_SYMLINK_NOFOLLOW|unix.AT_NO_AUTOMOUNT|unix.AT_STATX_DONT_SYNC, unix.STATX_BASIC_STATS, &stat)
	return fileStat{
		id:         fileID{unix.Mkdev(stat.Dev_major, stat.Dev_minor), stat.Ino},
		blocks:     int64(stat.Blocks),
		isDir:      stat.Mode&unix.S_IFMT == unix.S_IFDIR,
		hardLinked: stat.Nlink > 1,
		mountRoot:  stat.Attributes&unix.STATX_ATTR_MOUNT_ROOT != 0,
		mode:       uint32(stat.Mode),
		owner:      stat.Uid,
	}, err
}

// makeListable makes a directory of this user's listable, as a pod that has the same user could hide
// its files from the walk. restore puts the mode back, unless the pod has set another since.
func makeListable(parent int, name string) (restore func()) {
	fd, err := unix.Openat(parent, name, unix.O_PATH|unix.O_DIRECTORY|unix.O_NOFOLLOW|unix.O_CLOEXEC, 0)
	if err != nil {
		return func() {}
	}
	// fchmod does not accept an O_PATH descriptor.
	path := "/proc/self/fd/" + strconv.Itoa(fd)
	var before, after unix.Stat_t
	changed := unix.Fstat(fd, &before) == nil && unix.Chmod(path, before.Mode|listable) == nil
	return func() {
		if changed && unix.Fstat(fd, &after) == nil && after.Mode == before.Mode|listable {
			_ = unix.Chmod(path, before.Mode)
		}
		_ = unix.Close(fd)
	}
}
