//go:build linux

package image

import (
	"context"
	"errors"
	"fmt"
	"maps"
	"os"
	"path/filepath"
	"slices"
	"strings"
	"time"
)

// A run's folder holds these.
const (
	pinLink   = "image" // a symlink whose text is the image's ID
	upperDir  = "upper"
	workDir   = "work"
	rootfsDir = "rootfs"
)

// mountTimeout leaves time to delete all that a container has written.
const mountTimeout = 2 * time.Minute

// runMount is the root file system of one run of a container.
type runMount struct {
	busy  chan struct{} // full while its folder changes; taken before the store's mu
	image *storedImage  // nil if a crash came before the pin, or in an orphan
	gone  bool
	// An orphan is mounted from an image whose metadata is damaged. Its layers are unknown, so it holds them all.
	orphan bool
	held   []string
}

func newRunMount(img *storedImage) *runMount {
	return &runMount{busy: make(chan struct{}, 1), image: img}
}

// change runs work on a run's folder, one at a time, and stops waiting after mountTimeout.
// The work then goes on and keeps the run busy, so retries add no blocked threads.
func (s *Store) change(r *runMount, work func() error) error {
	deadline := time.NewTimer(s.mountTimeout)
	defer deadline.Stop()
	done := make(chan error, 1)
	for acquire := r.busy; ; acquire = nil {
		select {
		case acquire <- struct{}{}:
			go func() {
				defer func() { <-r.busy }()
				done <- work()
			}()
		case err := <-done:
			return err
		case <-deadline.C:
			return fmt.Errorf("%s has not answered for %s: its file system is hung or busy", s.path(runsDir), s.mountTimeout)
		}
	}
}

// Mount gets the image as the policy says, and mounts a fresh writable overlay
// of it, in place of any earlier one with this id. The image stays until Unmount.
func (s *Store) Mount(ctx context.Context, id string, request Request) (*Rootfs, error) {
	if id != filepath.Base(id) || strings.HasPrefix(id, ".") || id == "/" {
		return nil, fmt.Errorf("%q cannot name a container's root file system", id)
	}
	img, imageID, err := s.ensure(ctx, request)
	if err != nil {
		return nil, err
	}
	r := newRunMount(img)
	if err := s.change(r, func() error { return s.add(ctx, id, r) }); err != nil {
		return nil, fmt.Errorf("mounting image %q: %w", request.Name, err)
	}
	return &Rootfs{Path: s.path(runsDir, id, rootfsDir), ImageID: imageID, Config: img.Config}, nil
}

// add is called through change. After a failure, the run's image is no longer pinned.
func (s *Store) add(ctx context.Context, id string, r *runMount) error {
	for !s.claim(id, r) {
		if err := s.Unmount(id); err != nil {
			s.unpin(r.image)
			return err
		}
	}
	err := ctx.Err()
	if err == nil {
		err = s.mountImage(id, r.image)
	}
	if err != nil {
		return errors.Join(err, s.remove(id, r))
	}
	s.touch(r.image)
	return nil
}

// IsOrphan reports whether a run is mounted from an image whose metadata was damaged.
func (s *Store) IsOrphan(id string) bool {
	s.mu.Lock()
	defer s.mu.Unlock()
	return s.runs[id] != nil && s.runs[id].orphan
}

// WritableDir returns the folder that holds what a run has written.
func (s *Store) WritableDir(id string) string { return s.path(runsDir, id, upperDir) }

// Unmount removes a run's root file system, if it has one.
func (s *Store) Unmount(id string) error {
	s.mu.Lock()
	r := s.runs[id]
	s.mu.Unlock()
	if r == nil {
		return nil
	}
	return s.change(r, func() error { return s.remove(id, r) })
}

// UnmountAll unmounts the runs whose ids have the prefix.
func (s *Store) UnmountAll(idPrefix string) (err error) {
	s.mu.Lock()
	ids := slices.Collect(maps.Keys(s.runs))
	s.mu.Unlock()
	for _, id := range ids {
		if strings.HasPrefix(id, idPrefix) {
			err = errors.Join(err, s.Unmount(id))
		}
	}
	return err
}

func (s *Store) claim(id string, r *runMount) bool {
	s.mu.Lock()
	defer s.mu.Unlock()
	if s.runs[id] != nil {
		return false
	}
	s.runs[id] = r
	return true
}

// remove is called through change.
func (s *Store) remove(id string, r *runMount) error {
	if r.gone {
		return nil
	}
	if err := removeOverlay(s.path(runsDir, id)); err != nil {
		return err
	}
	r.gone = true
	if r.image != nil {
		s.unpin(r.image)
	}
	s.mu.Lock()
	defer s.mu.Unlock()
	if r.orphan {
		s.hold(r.held, -1)
		s.orphans--
	}
	delete(s.runs, id)
	return nil
}

func (s *Store) unpin(img *storedImage) {
	s.touch(img)
	s.mu.Lock()
	defer s.mu.Unlock()
	img.pins--
}

// touch notes a pinned image's use, in its folder's time too so that it outlasts the agent.
func (s *Store) touch(img *storedImage) {
	now := time.Now()
	if err := os.Chtimes(s.path(imagesDir, img.id), now, now); err != nil {
		s.log.Warn("cannot note an image's use", "error", err)
	}
	s.mu.Lock()
	defer s.mu.Unlock()
	img.used = now
}

func (s *Store) mountImage(id string, img *storedImage) error {
	volatile, err := s.useVolatile()
	if err != nil {
		return err
	}
	dir := s.path(runsDir, id)
	if err := os.Mkdir(dir, 0o700); err != nil {
		return err
	}
	if err := os.Symlink(img.id, filepath.Join(dir, pinLink)); err != nil {
		return err
	}
	lowers := []string{s.path(imagesDir, img.id, treeDir)}
	for _, tree := range s.trees(img) {
		lowers = append(lowers, tree.path)
	}
	return mountOverlay(dir, lowers, volatile)
}
