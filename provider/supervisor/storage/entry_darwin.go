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
		mode:       uint32(stat.Mode),
		owner:      stat.Uid,
	}, err
}

// unlock makes a folder of this user's listable, as a pod that has the same user could hide
// its files from the walk. restore puts the mode back, unless the pod has set another since.
func unlock(parent int, name string) (restore func()) {
	before, err := lookUp(parent, name)
	changed := err == nil && unix.Fchmodat(parent, name, before.mode|listable, unix.AT_SYMLINK_NOFOLLOW) == nil
	return func() {
		if after, _ := lookUp(parent, name); changed && after.id == before.id && after.mode == before.mode|listable {
			_ = unix.Fchmodat(parent, name, before.mode, unix.AT_SYMLINK_NOFOLLOW)
		}
	}
}
