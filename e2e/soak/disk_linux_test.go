package soak

import (
	"fmt"

	"golang.org/x/sys/unix"
)

const roomyDisk = "size=256m,nr_inodes=100000"

func mountDisk(dir string) error   { return unix.Mount("soak", dir, "tmpfs", 0, roomyDisk+",mode=700") }
func unmountDisk(dir string) error { return unix.Unmount(dir, unix.MNT_DETACH) }
func restoreDisk(dir string) error { return unix.Mount("", dir, "", unix.MS_REMOUNT, roomyDisk) }

// shrinkDisk fills the disk by making it as small as what it holds. It fails if that grows meanwhile.
func shrinkDisk(dir string, inodes bool, spare uint64) error {
	var disk unix.Statfs_t
	if err := unix.Statfs(dir, &disk); err != nil {
		return err
	}
	limit := fmt.Sprint("nr_blocks=", disk.Blocks-disk.Bfree+spare)
	if inodes {
		limit = fmt.Sprint("nr_inodes=", disk.Files-disk.Ffree+spare)
	}
	return unix.Mount("", dir, "", unix.MS_REMOUNT, limit)
}
