//go:build linux

package image

import (
	"context"
	"errors"
	"fmt"
	"math"
	"os"
	"sync"
	"time"

	"golang.org/x/sys/unix"
	"k8s.io/apimachinery/pkg/api/resource"
	"k8s.io/apimachinery/pkg/util/sets"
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

var errNoSpace = errors.New("no space left for the image on the node's disk")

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

// entryCost is what a file or folder counts beside its content, so that empty ones are not free.
const entryCost = 4 << 10

var errTooLarge = errors.New("the most that VKUBELET_IMAGE_MAX_SIZE allows")

func tooLarge(how string, limit int64) error {
	return fmt.Errorf("the image is larger than %s %s, %w", resource.NewQuantity(limit, resource.BinarySI), how, errTooLarge)
}

// checkPulledSize goes by the manifest, which no blob may outgrow.
func checkPulledSize(blobs []blob, limit int64) error {
	left := limit
	for _, b := range blobs {
		if b.Size > left {
			return tooLarge("to download", limit)
		}
		left -= max(b.Size, 0)
	}
	return nil
}

// sizeBudget counts what an image unpacks to. Its layers share it.
type sizeBudget struct {
	limit int64

	mu    sync.Mutex
	spent int64
}

func (a *sizeBudget) spend(bytes int64) error {
	a.mu.Lock()
	defer a.mu.Unlock()
	if bytes > a.limit-a.spent {
		return tooLarge("unpacked", a.limit)
	}
	a.spent += bytes
	return nil
}

// Write spends the length of p.
func (a *sizeBudget) Write(p []byte) (int, error) {
	if err := a.spend(int64(len(p))); err != nil {
		return 0, err
	}
	return len(p), nil
}
