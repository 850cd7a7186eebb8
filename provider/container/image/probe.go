//go:build linux

package image

import (
	"crypto/rand"
	"errors"
	"fmt"
	"io/fs"
	"os"
	"path/filepath"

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
