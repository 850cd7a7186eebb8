//go:build linux

package image

import (
	"crypto/rand"
	"errors"
	"fmt"
	"io/fs"
	"os"
	"path/filepath"
	"strconv"
	"strings"

	"golang.org/x/sys/unix"
)

// probePrefix starts the names of the probes' folders, and of no run's.
const probePrefix = ".probe"

// errDiskFull says that the probe could learn nothing.
var errDiskFull = errors.New("no space left on the state directory's disk")

// probeUnlessFull leaves the probe to the first mount if the disk is full: the agent
// must start then, as it is what evicts pods and removes images.
func (s *Store) probeUnlessFull() error {
	if _, err := s.useVolatile(); !errors.Is(err, errDiskFull) {
		return err
	}
	return nil
}

// useVolatile learns by trying whether overlays work here, and volatile ones (Linux 5.10).
func (s *Store) useVolatile() (bool, error) {
	if known := s.volatile.Load(); known != nil {
		return *known, nil
	}
	var err error
	for _, volatile := range []bool{true, false} {
		if err = s.tryOverlay(volatile); err == nil {
			s.volatile.Store(&volatile)
			return volatile, nil
		}
		if errors.Is(err, unix.ENOSPC) || errors.Is(err, unix.EDQUOT) || isNearlyFull(s.dir) {
			return false, fmt.Errorf("%w: %w", errDiskFull, err)
		}
	}
	switch {
	case errors.Is(err, unix.ENODEV):
		return false, fmt.Errorf("the kernel has no overlayfs; run `modprobe overlay`: %w", err)
	case errors.Is(err, fs.ErrPermission):
		return false, fmt.Errorf("mounting an overlay needs root with CAP_SYS_ADMIN: %w", err)
	default:
		return false, fmt.Errorf("the file system of %s cannot hold an overlay's writable layer (overlayfs and NFS cannot); set VKUBELET_STATE_DIR to a folder on a local one such as ext4, XFS or btrfs: %w", s.dir, err)
	}
}

func (s *Store) tryOverlay(volatile bool) error {
	dir := s.path(runsDir, probePrefix+rand.Text())
	lower := filepath.Join(dir, treeDir)
	err := os.MkdirAll(lower, 0o700)
	if err == nil {
		err = mountOverlay(dir, []string{lower}, volatile)
	}
	if err == nil {
		err = os.Mkdir(filepath.Join(dir, rootfsDir, "writable"), 0o700)
	}
	return errors.Join(err, removeOverlay(dir))
}

// isNearlyFull explains a failure that the kernel gives no reason for.
func isNearlyFull(dir string) bool {
	const enough = 32 // blocks and inodes, for the probe's folders
	var disk unix.Statfs_t
	return unix.Statfs(dir, &disk) == nil && (disk.Blocks > 0 && disk.Bfree < enough || disk.Files > 0 && disk.Ffree < enough)
}

// mountOverlay mounts lowers, topmost first, at dir's rootfs. A volatile
// overlay never syncs the disk, which suits one that no reboot reuses.
func mountOverlay(dir string, lowers []string, volatile bool) error {
	upper, work, rootfs := filepath.Join(dir, upperDir), filepath.Join(dir, workDir), filepath.Join(dir, rootfsDir)
	for _, folder := range []string{upper, work, rootfs} {
		if err := os.Mkdir(folder, 0o700); err != nil {
			return err
		}
	}
	// The container's root folder takes the upper one's mode.
	if err := os.Chmod(upper, 0o755); err != nil {
		return err
	}
	// The options must fit in a page, and descriptors are short and need no escaping.
	var names []string
	for _, folder := range append([]string{upper, work}, lowers...) {
		fd, err := unix.Open(folder, unix.O_PATH|unix.O_DIRECTORY|unix.O_CLOEXEC, 0)
		if err != nil {
			return &fs.PathError{Op: "open", Path: folder, Err: err}
		}
		defer unix.Close(fd)
		names = append(names, "/proc/self/fd/"+strconv.Itoa(fd))
	}
	options := fmt.Sprintf("index=off,upperdir=%s,workdir=%s,lowerdir=%s", names[0], names[1], strings.Join(names[2:], ":"))
	if volatile {
		options += ",volatile"
	}
	if err := unix.Mount("overlay", rootfs, "overlay", 0, options); err != nil {
		return os.NewSyscallError("mount overlay", err)
	}
	// A kernel that cannot use the work folder, as on a full disk, mounts read-only.
	var mounted unix.Statfs_t
	if err := unix.Statfs(rootfs, &mounted); err != nil || mounted.Flags&unix.ST_RDONLY == 0 {
		return os.NewSyscallError("statfs", err)
	}
	return errors.New("the overlay could only be mounted read-only")
}

func removeOverlay(dir string) error {
	rootfs := filepath.Join(dir, rootfsDir)
	for {
		switch err := unix.Unmount(rootfs, unix.MNT_DETACH|unix.UMOUNT_NOFOLLOW); {
		case err == nil: // another mount may lie under it
		case errors.Is(err, unix.EINVAL), errors.Is(err, unix.ENOENT), errors.Is(err, unix.ENOTDIR):
			return os.RemoveAll(dir)
		case errors.Is(err, unix.EPERM) && unix.Rmdir(rootfs) == nil: // so nothing was mounted
		default:
			return &fs.PathError{Op: "unmount", Path: rootfs, Err: err}
		}
	}
}

func isOverlay(path string) bool {
	var mounted unix.Statfs_t
	return unix.Statfs(path, &mounted) == nil && mounted.Type == unix.OVERLAYFS_SUPER_MAGIC
}
