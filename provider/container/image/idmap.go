//go:build linux

package image

import (
	"errors"
	"fmt"
	"os"
	"path/filepath"
	"strings"

	"github.com/vkubelet/vkubelet/provider/container/userns"
)

// mappedDir, in a run's folder, shows the store with a pod's IDs while the overlay is being mounted.
const mappedDir = "mapped"

// MapIDs mounts a run's root file system anew, at the same path, for a pod with a user
// namespace. Its layers stay shared with all other pods. What the run has written is lost.
func (s *Store) MapIDs(id string, users userns.Mapping) error {
	s.mu.Lock()
	r := s.runs[id]
	s.mu.Unlock()
	if r == nil || r.image == nil {
		return fmt.Errorf("%s has no root file system", id)
	}
	err := s.change(r, func() error { return s.remountMapped(s.path(runsDir, id), r.image, users) })
	if errors.Is(err, userns.ErrNotMappable) {
		return fmt.Errorf("hostUsers is false, but the images are in %s, and %w; set VKUBELET_STATE_DIR to a folder on one such as ext4, XFS or btrfs", s.dir, err)
	}
	return err
}

func (s *Store) remountMapped(dir string, img *storedImage, users userns.Mapping) error {
	volatile, err := s.useVolatile()
	if err != nil {
		return err
	}
	if err := unmountAll(filepath.Join(dir, rootfsDir)); err != nil {
		return err
	}
	// The mount point stays. It is busy if a volume above the state directory has been mounted with a copy of the overlay.
	for _, name := range []string{upperDir, workDir} {
		if err := os.RemoveAll(filepath.Join(dir, name)); err != nil {
			return err
		}
	}
	mapped := filepath.Join(dir, mappedDir)
	if err := os.Mkdir(mapped, 0o700); err != nil {
		return err
	}
	// Read-only, so that not even an older agent's clean-up after a crash can delete images through it.
	if err := users.BindReadOnly(s.dir, mapped); err != nil {
		return err
	}
	lowers := s.lowers(img)
	for i, lower := range lowers {
		lowers[i] = filepath.Join(mapped, strings.TrimPrefix(lower, filepath.Clean(s.dir)))
	}
	// The overlay keeps mounts of its own for its layers.
	if err := errors.Join(mountOverlay(dir, lowers, volatile), unmountAll(mapped)); err != nil {
		return err
	}
	// The writable layer is not mapped: overlayfs writes there as the host's root, who has no ID in the pod.
	return os.Chown(filepath.Join(dir, rootfsDir), users.IDs.Root(), users.IDs.Root())
}
