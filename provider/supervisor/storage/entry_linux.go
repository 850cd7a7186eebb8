package storage

import "golang.org/x/sys/unix"

// lookUp triggers no mount, and asks no file server.
func lookUp(parent int, name string) (entry, error) {
	var stat unix.Statx_t
	err := unix.Statx(parent, name, unix.AT_SYMLINK_NOFOLLOW|unix.AT_NO_AUTOMOUNT|unix.AT_STATX_DONT_SYNC, unix.STATX_BASIC_STATS, &stat)
	return entry{
		id:         fileID{unix.Mkdev(stat.Dev_major, stat.Dev_minor), stat.Ino},
		blocks:     int64(stat.Blocks),
		isDir:      stat.Mode&unix.S_IFMT == unix.S_IFDIR,
		hardLinked: stat.Nlink > 1,
		mountRoot:  stat.Attributes&unix.STATX_ATTR_MOUNT_ROOT != 0,
	}, err
}
