package storage

import "golang.org/x/sys/unix"

// statAt leaves mountRoot unset: macOS has no bind mounts, so a change of device shows every mount.
func statAt(parent int, name string) (fileStat, error) {
	var stat unix.Stat_t
	err := unix.Fstatat(parent, name, &stat, unix.AT_SYMLINK_NOFOLLOW)
	return fileStat{
		id:         fileID{uint64(stat.Dev), stat.Ino},
		blocks:     stat.Blocks,
		isDir:      stat.Mode&unix.S_IFMT == unix.S_IFDIR,
		hardLinked: stat.Nlink > 1,
		mode:       uint32(stat.Mode),
		owner:      stat.Uid,
	}, err
}

// makeListable makes a directory of this user's listable, as a pod that has the same user could hide
// its files from the walk. restore puts the mode back, unless the pod has set another since.
func makeListable(parent int, name string) (restore func()) {
	before, err := statAt(parent, name)
	changed := err == nil && unix.Fchmodat(parent, name, before.mode|listable, unix.AT_SYMLINK_NOFOLLOW) == nil
	return func() {
		if after, _ := statAt(parent, name); changed && after.id == before.id && after.mode == before.mode|listable {
			_ = unix.Fchmodat(parent, name, before.mode, unix.AT_SYMLINK_NOFOLLOW)
		}
	}
}
