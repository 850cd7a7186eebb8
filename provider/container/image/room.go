//go:build linux

package image

import (
	"context"
	"errors"
	"fmt"
	"math"
	"os"
	"time"

	"golang.org/x/sys/unix"
	"k8s.io/apimachinery/pkg/api/resource"
	"k8s.io/apimachinery/pkg/util/sets"
)

const (
	// A pull stops short of the eviction threshold by a tenth of it, or by these if they are less.
	marginBytes, marginInodes = 64 << 20, 1000
	// A critical pod's pull leaves only these free.
	lastBytes, lastInodes = 1 << 20, 64
	// maxMisfits bounds how many sizes of layers and images are remembered.
	maxMisfits = 1024
	// deletionPoll is how often a pull that is short of room looks whether a deletion has ended.
	deletionPoll = 20 * time.Millisecond
)

var errNoRoom = errors.New("no space left for the image on the node's disk")

func (r Room) plus(other Room) Room { return Room{r.Bytes + other.Bytes, r.Inodes + other.Inodes} }

func (r Room) atLeast(other Room) Room {
	return Room{max(r.Bytes, other.Bytes), max(r.Inodes, other.Inodes)}
}

// Pulling returns about what the pulls in flight have taken. A pull that does not fit gives it back.
func (s *Store) Pulling() (taken Room) {
	s.mu.Lock()
	defer s.mu.Unlock()
	for in := range s.installing {
		taken = taken.plus(in.taken)
	}
	return taken
}

// spareRoom returns what a pull may take of the disk now.
func (s *Store) spareRoom(critical bool) (Room, error) {
	var disk unix.Statfs_t
	if err := unix.Statfs(s.dir, &disk); err != nil {
		return Room{}, os.NewSyscallError("statfs", err)
	}
	// Some file systems claim vast sizes, and some state none.
	const vast = math.MaxInt64 / 4
	room := func(blocks, files uint64) Room {
		return Room{int64(min(blocks*uint64(disk.Frsize), vast)), int64(min(files, vast))}
	}
	var keep Room
	if s.threshold != nil {
		keep = s.threshold(room(disk.Blocks, disk.Files))
	}
	if critical {
		keep = Room{min(keep.Bytes, lastBytes), min(keep.Inodes, lastInodes)}
	} else {
		keep = keep.plus(Room{min(keep.Bytes/10, marginBytes), min(keep.Inodes/10, marginInodes)})
	}
	free := room(disk.Bavail, disk.Ffree)
	if disk.Blocks == 0 {
		free.Bytes = vast
	}
	if disk.Files == 0 {
		free.Inodes = vast
	}
	return Room{free.Bytes - keep.Bytes, free.Inodes - keep.Inodes}, nil
}

// makeRoom returns once a pull may write this much. It removes unused images
// for that, and then has the largest of the pulls in flight give up.
func (s *Store) makeRoom(ctx context.Context, in *installation, need Room) error {
	for ctx.Err() == nil {
		deleting := s.deletions.Load() > 0
		spare, err := s.spareRoom(in.critical)
		if err != nil || need.Bytes <= spare.Bytes && need.Inodes <= spare.Inodes {
			return err
		}
		if deleting {
			time.Sleep(deletionPoll)
			continue
		}
		// The image that the pull is to replace may go.
		needed := s.neededNames().Delete(in.name)
		// An image that cannot fit either way must cost the node none of its others.
		hopeless := need.Bytes-s.reclaimableBytes(in, needed) > spare.Bytes
		if !hopeless {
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
		if hopeless || largest == in {
			return s.noRoom(in, ofInodes)
		}
		largest.cancel(s.noRoom(largest, ofInodes))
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
		if in.taken != (Room{}) && size(in) > size(largest) && (own.critical || !in.critical) {
			largest = in
		}
	}
	return largest
}

// noRoom returns the error with which a pull is to give up.
func (s *Store) noRoom(in *installation, ofInodes bool) error {
	s.mu.Lock()
	size := in.size()
	in.givingUp = true
	s.mu.Unlock()
	amount := resource.NewQuantity((size.Bytes>>10+1)<<10, resource.BinarySI).String()
	if ofInodes {
		amount = fmt.Sprint(size.Inodes, " inodes")
	}
	if in.critical {
		return fmt.Errorf("%w: it needs about %s or more", errNoRoom, amount)
	}
	return fmt.Errorf("%w: it needs about %s or more, and what VKUBELET_EVICTION_DISK sets must stay free", errNoRoom, amount)
}
