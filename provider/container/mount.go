//go:build linux

package container

import (
	"errors"
	"fmt"
	"os"
	"slices"
	"strings"

	"github.com/moby/sys/mountinfo"
	"golang.org/x/sys/unix"
)

func ensureTmpfs(dir string, flags uintptr, options string) error {
	if err := os.MkdirAll(dir, 0o700); err != nil {
		return err
	}
	if mounted, err := mountinfo.Mounted(dir); err != nil || mounted {
		return err
	}
	if err := unix.Mount("tmpfs", dir, "tmpfs", flags, options); err != nil {
		return fmt.Errorf("mounting a tmpfs at %s: %w", dir, err)
	}
	return nil
}

// removeMounted deletes folders once nothing is mounted in them, so that it never
// reaches through a mount into the host's files.
func removeMounted(dirs ...string) error {
	dirs = slices.DeleteFunc(slices.Clone(dirs), func(dir string) bool { return !exists(dir) })
	within := func(info *mountinfo.Info) (skip, stop bool) {
		return !slices.ContainsFunc(dirs, func(dir string) bool { return isWithin(info.Mountpoint, dir) }), false
	}
	// Mounts can be stacked, and a container with shared propagation can add more.
	for round := 0; len(dirs) > 0; round++ {
		mounts, err := mountinfo.GetMounts(within)
		if err != nil {
			return err
		}
		if len(mounts) == 0 {
			break
		}
		var errs []error
		for _, mount := range mounts {
			errs = append(errs, unmount(mount.Mountpoint))
		}
		if round == mostStackedMounts {
			return fmt.Errorf("%s is still mounted: %w", mounts[0].Mountpoint, errors.Join(errs...))
		}
	}
	var errs []error
	for _, dir := range dirs {
		errs = append(errs, os.RemoveAll(dir))
	}
	return errors.Join(errs...)
}

const mostStackedMounts = 32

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

func isWithin(path, dir string) bool {
	return path == dir || strings.HasPrefix(path, strings.TrimSuffix(dir, "/")+"/")
}

// checkShared makes sure that mounts can propagate through the host's path as asked.
func checkShared(path string, slaveWillDo bool) error {
	mounts, err := mountinfo.GetMounts(func(info *mountinfo.Info) (skip, stop bool) { return !isWithin(path, info.Mountpoint), false })
	if err != nil {
		return err
	}
	holder := &mountinfo.Info{}
	for _, mount := range mounts {
		if len(mount.Mountpoint) >= len(holder.Mountpoint) {
			holder = mount
		}
	}
	if strings.Contains(holder.Optional, "shared:") || slaveWillDo && strings.Contains(holder.Optional, "master:") {
		return nil
	}
	return fmt.Errorf("mountPropagation needs %s on a shared mount: run `mount --make-rshared %s` on the host", path, holder.Mountpoint)
}
