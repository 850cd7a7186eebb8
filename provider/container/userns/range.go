// Package userns gives each pod with hostUsers: false a range of the host's user and
// group IDs, and mounts files so that their owners follow that range.
package userns

import (
	"errors"
	"fmt"
	"math"
	"slices"
	"strconv"
	"strings"
)

// Size is the number of IDs that a pod has.
const Size = 1 << 16

// Range is the host's ID of a pod's root. The pod's other users and groups follow it.
type Range uint32

// Root is the host's ID of the pod's root, as chown takes it.
func (r Range) Root() int { return r.Host(0) }

// Host is the host's ID of one of the pod's, as chown takes it.
func (r Range) Host(id uint32) int { return int(uint32(r) + id) }

// valid leaves out the host's own IDs, and the last range, whose last ID the kernel reserves.
func (r Range) valid() bool { return r != 0 && r%Size == 0 && r < math.MaxUint32-Size }

// Pool is the IDs from which pods get their ranges. The zero Pool stands for the host's.
type Pool struct {
	first  Range
	ranges uint32
	// lent are the IDs that belong to the host's users.
	lent []span
}

// span is a run of IDs.
type span struct{ first, count uint64 }

func (s span) overlaps(r Range) bool { return s.first < uint64(r)+Size && uint64(r) < s.first+s.count }

func newPool(first, count uint64) (Pool, error) {
	switch {
	case first < Size:
		return Pool{}, fmt.Errorf("it includes the host's own IDs, which are those below %d", Size)
	case first%Size != 0 || count%Size != 0:
		return Pool{}, fmt.Errorf("its first ID and its length must be multiples of %d", Size)
	case first+count > math.MaxUint32+1:
		return Pool{}, errors.New("it ends after the last ID")
	}
	pool := Pool{first: Range(first), ranges: uint32(count / Size)}
	if pool.ranges > 0 && !pool.at(pool.ranges-1).valid() {
		pool.ranges--
	}
	if pool.ranges == 0 {
		return Pool{}, errors.New("it has room for no pod")
	}
	return pool, nil
}

func (p Pool) at(index uint32) Range { return p.first + Range(index*Size) }

func (p Pool) has(r Range) bool {
	return r >= p.first && uint32(r-p.first)/Size < p.ranges && !slices.ContainsFunc(p.lent, func(s span) bool { return s.overlaps(r) })
}

// UnmarshalText implements encoding.TextUnmarshaler.
func (p *Pool) UnmarshalText(text []byte) (err error) {
	from, to, _ := strings.Cut(string(text), "-")
	first, firstErr := strconv.ParseUint(strings.TrimSpace(from), 10, 32)
	last, lastErr := strconv.ParseUint(strings.TrimSpace(to), 10, 32)
	switch {
	case firstErr != nil || lastErr != nil:
		return errors.New("not a range of IDs")
	case first > last:
		return errors.New("it ends before it starts")
	}
	*p, err = newPool(first, last-first+1)
	return err
}

func (p Pool) String() string {
	if p.ranges == 0 {
		return ""
	}
	return fmt.Sprintf("%d-%d", p.first, p.at(p.ranges)-1)
}
