//go:build linux

package image

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"maps"
	"math"
	"os"
	"slices"
	"time"

	"golang.org/x/sys/unix"
	"k8s.io/apimachinery/pkg/api/resource"
	"k8s.io/apimachinery/pkg/util/sets"

	"github.com/vkubelet/vkubelet/provider/supervisor/registry"
)

const (
	// A pull leaves a margin above the eviction threshold: a tenth of it, but at most these.
	marginBytes, marginInodes = 64 << 20, 1000
	// A critical pod's pull leaves only these free.
	criticalReserveBytes, criticalReserveInodes = 1 << 20, 64
	// maxRememberedSizes bounds how many sizes of layers and images are remembered.
	maxRememberedSizes = 1024
	// deletionPoll is how often a pull that is short of space checks whether a deletion has ended.
	deletionPoll = 20 * time.Millisecond
)

var errNoSpace = fmt.Errorf("%w on the node's disk", registry.ErrNoSpace)

// markNoSpace wraps errNoSpace around the error of a full disk.
func markNoSpace(err error) error {
	if errors.Is(err, unix.ENOSPC) || errors.Is(err, unix.EDQUOT) {
		return fmt.Errorf("%w: %w", errNoSpace, err)
	}
	return err
}

func (r Space) plus(other Space) Space { return Space{r.Bytes + other.Bytes, r.Inodes + other.Inodes} }

func (r Space) atLeast(other Space) Space {
	return Space{max(r.Bytes, other.Bytes), max(r.Inodes, other.Inodes)}
}

// Pulling returns about what the pulls in flight have taken. A pull that does not fit gives it back.
func (s *Store) Pulling() (taken Space) {
	s.mu.Lock()
	defer s.mu.Unlock()
	for in := range s.installing {
		taken = taken.plus(in.taken)
	}
	return taken
}

// spareSpace returns what a pull may take of the disk now.
func (s *Store) spareSpace(critical bool) (Space, error) {
	var disk unix.Statfs_t
	if err := unix.Statfs(s.dir, &disk); err != nil {
		return Space{}, os.NewSyscallError("statfs", err)
	}
	// Some file systems claim vast sizes, and some state none.
	const huge = math.MaxInt64 / 4
	space := func(blocks, files uint64) Space {
		return Space{int64(min(blocks*uint64(disk.Frsize), huge)), int64(min(files, huge))}
	}
	var keep Space
	if s.threshold != nil {
		keep = s.threshold(space(disk.Blocks, disk.Files))
	}
	if critical {
		keep = Space{min(keep.Bytes, criticalReserveBytes), min(keep.Inodes, criticalReserveInodes)}
	} else {
		keep = keep.plus(Space{min(keep.Bytes/10, marginBytes), min(keep.Inodes/10, marginInodes)})
	}
	free := space(disk.Bavail, disk.Ffree)
	if disk.Blocks == 0 {
		free.Bytes = huge
	}
	if disk.Files == 0 {
		free.Inodes = huge
	}
	return Space{free.Bytes - keep.Bytes, free.Inodes - keep.Inodes}, nil
}

// makeSpace returns once a pull may write this much. It removes unused images
// for that, and then has the largest of the pulls in flight give up.
func (s *Store) makeSpace(ctx context.Context, in *installation, need Space) error {
	for ctx.Err() == nil {
		deleting := s.deletions.Load() > 0
		spare, err := s.spareSpace(in.critical)
		if err != nil || need.Bytes <= spare.Bytes && need.Inodes <= spare.Inodes {
			return err
		}
		if deleting {
			time.Sleep(deletionPoll)
			continue
		}
		// The image that the pull is to replace may go.
		needed := s.neededNames().Delete(in.name)
		// Other images are not removed for one that would not fit even then.
		cannotFit := need.Bytes-s.reclaimableBytes(in, needed) > spare.Bytes
		if !cannotFit {
			if _, removed, err := s.collectNext(needed); err != nil {
				return err
			} else if removed {
				s.catalogChanged()
				continue
			}
		}
		if s.deletions.Load() > 0 {
			continue
		}
		ofInodes := need.Bytes <= spare.Bytes
		largest := s.largestPull(in, ofInodes)
		if cannotFit || largest == in {
			return s.noSpace(in, ofInodes)
		}
		largest.cancel(s.noSpace(largest, ofInodes))
		select {
		case <-largest.done:
		case <-ctx.Done():
		}
	}
	return ctx.Err()
}

// reclaimableBytes is the most that unused images and other pulls could give to this one.
func (s *Store) reclaimableBytes(own *installation, needed sets.Set[string]) (bytes int64) {
	s.mu.Lock()
	defer s.mu.Unlock()
	unusedHolds := map[string]int{}
	for _, img := range s.unusedImages(needed) {
		for _, id := range img.Layers {
			unusedHolds[id]++
		}
	}
	for id, l := range s.layers {
		if s.holds[id] == unusedHolds[id] {
			bytes += l.Bytes
		}
	}
	for in := range s.installing {
		if in != own {
			bytes += in.taken.Bytes
		}
	}
	return bytes
}

// largestPull prefers one that is giving up anyway. Only a critical pod's pull can displace another such.
func (s *Store) largestPull(own *installation, byInodes bool) *installation {
	s.mu.Lock()
	defer s.mu.Unlock()
	size := func(in *installation) int64 {
		if byInodes {
			return in.size().Inodes
		}
		return in.size().Bytes
	}
	largest := own
	for in := range s.installing {
		if in.givingUp && in != own {
			return in
		}
		if in.taken != (Space{}) && size(in) > size(largest) && (own.critical || !in.critical) {
			largest = in
		}
	}
	return largest
}

// noSpace returns the error with which a pull is to give up.
func (s *Store) noSpace(in *installation, ofInodes bool) error {
	s.mu.Lock()
	size := in.size()
	in.givingUp = true
	s.mu.Unlock()
	amount := resource.NewQuantity((size.Bytes>>10+1)<<10, resource.BinarySI).String()
	if ofInodes {
		amount = fmt.Sprint(size.Inodes, " inodes")
	}
	if in.critical {
		return fmt.Errorf("%w: it needs about %s or more", errNoSpace, amount)
	}
	return fmt.Errorf("%w: it needs about %s or more, and what VKUBELET_EVICTION_DISK sets must stay free", errNoSpace, amount)
}

// Collect removes unused images, least recently used first, until it has freed
// that many bytes or none is left.
func (s *Store) Collect(ctx context.Context, bytes int64) (freed int64, err error) {
	changed, needed := false, s.neededNames()
	for freed < bytes && err == nil && ctx.Err() == nil {
		var size int64
		var removed bool
		if size, removed, err = s.collectNext(needed); !removed {
			break
		}
		freed += size
		changed = true
	}
	if changed {
		s.catalogChanged()
	}
	return freed, cmp.Or(err, ctx.Err())
}

// neededNames spells the names of the pods' images as the catalog does.
func (s *Store) neededNames() sets.Set[string] {
	names := sets.New[string]()
	if s.needed == nil {
		return names
	}
	for _, text := range s.needed() {
		if name, err := registry.ParseName(text); err == nil {
			names.Insert(name.String())
		}
	}
	return names
}

// unusedImages lists those that are neither pinned, needed nor imported. The caller holds mu.
func (s *Store) unusedImages(needed sets.Set[string]) []*storedImage {
	unused := maps.Clone(s.images)
	for name := range needed {
		delete(unused, s.catalog.Names[name].Image)
	}
	return slices.DeleteFunc(slices.Collect(maps.Values(unused)), func(img *storedImage) bool { return img.pins > 0 || s.catalog.Imported[img.id] })
}

func (s *Store) collectNext(needed sets.Set[string]) (freed int64, removed bool, err error) {
	return s.removeDiscarded(func() ([]string, int64, error) { return s.discardNext(needed) })
}

// removeDiscarded calls discard with mu held, and deletes its trash with no lock held.
func (s *Store) removeDiscarded(discard func() (trash []string, size int64, err error)) (freed int64, removed bool, err error) {
	s.mu.Lock()
	trash, freed, err := discard()
	if len(trash) > 0 {
		s.deletions.Add(1)
		defer s.deletions.Add(-1)
	}
	s.mu.Unlock()
	for _, dir := range trash {
		err = errors.Join(err, os.RemoveAll(dir))
	}
	return freed, len(trash) > 0, err
}

// discardNext discards what damage or failed pulls left, or else one image. The caller holds mu.
func (s *Store) discardNext(needed sets.Set[string]) (trash []string, size int64, err error) {
	if s.orphans == 0 && len(s.damaged) > 0 {
		trash, s.damaged = s.damaged, nil
		return trash, 0, nil
	}
	if trash, size, err = s.discardLooseLayers(); len(trash) > 0 || err != nil {
		return trash, size, err
	}
	unused := s.unusedImages(needed)
	if len(unused) == 0 {
		return nil, 0, nil
	}
	oldest := slices.MinFunc(unused, func(a, b *storedImage) int { return a.used.Compare(b.used) })
	return s.discardImage(oldest)
}

// discardImage discards an image that is not pinned, and the layers that only it needs. The caller holds mu.
func (s *Store) discardImage(img *storedImage) (trash []string, size int64, err error) {
	dir, err := s.discard(s.path(imagesDir, img.id))
	if err != nil {
		return nil, 0, err
	}
	delete(s.images, img.id)
	s.catalog.keepOnly(s.images)
	s.hold(img.Layers, -1)
	trash, size, err = s.discardLooseLayers()
	s.log.Info("removing an unused image", "id", idPrefix+img.id, "bytes", size)
	return append(trash, dir), size, err
}

// discardLooseLayers discards the layers that no image or pull needs. The caller holds mu.
func (s *Store) discardLooseLayers() (trash []string, size int64, err error) {
	for id, l := range s.layers {
		if s.holds[id] > 0 {
			continue
		}
		dir, err := s.discard(s.path(layersDir, id))
		if err != nil {
			return trash, size, err
		}
		delete(s.layers, id)
		delete(s.catalog.Layers, id)
		trash = append(trash, dir)
		size += l.Bytes
	}
	return trash, size, nil
}
