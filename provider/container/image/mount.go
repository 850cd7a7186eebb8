//go:build linux

package image

import (
	"context"
	"crypto/rand"
	"errors"
	"fmt"
	"io/fs"
	"maps"
	"os"
	"path/filepath"
	"slices"
	"strconv"
	"strings"
	"time"

	"golang.org/x/sys/unix"

	"github.com/vkubelet/vkubelet/provider/supervisor/registry"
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
func (s *Store) Mount(ctx context.Context, id string, request registry.Request) (*Rootfs, error) {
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
	return mountOverlay(dir, s.lowers(img), volatile)
}

// lowers are the folders of an image's layers, topmost first.
func (s *Store) lowers(img *storedImage) []string {
	lowers := []string{s.path(imagesDir, img.id, treeDir)}
	for _, tree := range s.trees(img) {
		lowers = append(lowers, tree.path)
	}
	return lowers
}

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
		if err := os.MkdirAll(folder, 0o700); err != nil {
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
	if err := errors.Join(unmountAll(filepath.Join(dir, rootfsDir)), unmountAll(filepath.Join(dir, mappedDir))); err != nil {
		return err
	}
	return os.RemoveAll(dir)
}

func unmountAll(path string) error {
	for {
		switch err := unix.Unmount(path, unix.MNT_DETACH|unix.UMOUNT_NOFOLLOW); {
		case err == nil: // another mount may lie under it
		case errors.Is(err, unix.EINVAL), errors.Is(err, unix.ENOENT), errors.Is(err, unix.ENOTDIR):
			return nil
		case errors.Is(err, unix.EPERM) && unix.Rmdir(path) == nil: // so nothing was mounted
		default:
			return &fs.PathError{Op: "unmount", Path: path, Err: err}
		}
	}
}

func isOverlay(path string) bool {
	var mounted unix.Statfs_t
	return unix.Statfs(path, &mounted) == nil && mounted.Type == unix.OVERLAYFS_SUPER_MAGIC
}
