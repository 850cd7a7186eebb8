package storage

import "golang.org/x/sys/unix"

// lookUp leaves mountRoot unset: macOS has no bind mounts, so the device tells.
func lookUp(parent int, name string) (entry, error) {
	var stat unix.Stat_t
	err := unix.Fstatat(parent, name, &stat, unix.AT_SYMLINK_NOFOLLOW)
	return entry{
		id:         fileID{uint64(stat.Dev), stat.Ino},
		blocks:     stat.Blocks,
		isDir:      stat.Mode&unix.S_IFMT == unix.S_IFDIR,
		hardLinked: stat.Nlink > 1,
	}, err
}
