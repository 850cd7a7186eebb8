package userns

import (
	"context"
	"errors"
	"fmt"
	"math/rand/v2"
	"os"
	"path/filepath"
	"strconv"
	"sync"

	"k8s.io/apimachinery/pkg/types"
	"k8s.io/apimachinery/pkg/util/sets"

	"github.com/vkubelet/vkubelet/provider/records"
)

// recordName is a link in a pod's folder, whose text is the pod's Range. A link is
// made whole or not at all, and needs no block of a full disk.
const recordName = "userns"

// Allocator assigns ranges. It keeps nothing in memory: a range is free again when its pod's folder is gone.
type Allocator struct {
	// Dir has a folder for each pod, named by its UID.
	Dir  string
	Pool Pool
	// InUse returns the range of the pod's user namespace, or zero if it has none. It outranks the record.
	InUse func(types.UID) (Range, error)

	mu sync.Mutex
}

// Assign returns the pod's range, which is on record by then. The pod's folder must exist.
func (a *Allocator) Assign(ctx context.Context, uid types.UID) (Range, error) {
	pool, err := a.Pool.Resolve(ctx)
	if err != nil {
		return 0, err
	}
	ids, err := a.choose(uid, pool)
	if err != nil {
		return 0, err
	}
	return ids, errors.Join(records.SyncFolder(filepath.Join(a.Dir, string(uid))), records.SyncFolder(a.Dir))
}

func (a *Allocator) choose(uid types.UID, pool Pool) (Range, error) {
	a.mu.Lock()
	defer a.mu.Unlock()
	if ids, err := a.InUse(uid); err != nil {
		return 0, err
	} else if ids != 0 {
		return ids, a.record(uid, ids)
	}
	taken, err := a.takenByOthers(uid)
	if err != nil {
		return 0, err
	}
	// No file that outlasts a run has an owner from the range. So a pod that does not run can
	// take another, and does if the pool has moved.
	if ids := a.recorded(uid); pool.has(ids) && !taken.Has(ids) {
		return ids, nil
	}
	// As under the kubelet, the choice is random, so that a range is seldom used again soon.
	start := rand.Uint32N(pool.ranges)
	for i := range pool.ranges {
		if ids := pool.at((start + i) % pool.ranges); pool.has(ids) && !taken.Has(ids) {
			return ids, a.record(uid, ids)
		}
	}
	return 0, fmt.Errorf("could not find an empty slot to allocate a user namespace: other pods or users have all of the IDs %s; see VKUBELET_USER_NAMESPACE_ID_RANGE", pool)
}

func (a *Allocator) takenByOthers(uid types.UID) (sets.Set[Range], error) {
	entries, err := os.ReadDir(a.Dir)
	if err != nil {
		return nil, err
	}
	taken := sets.New[Range]()
	for _, entry := range entries {
		other := types.UID(entry.Name())
		if other == uid {
			continue
		}
		inUse, err := a.InUse(other)
		if err != nil {
			return nil, fmt.Errorf("reading the IDs of pod %s: %w", other, err)
		}
		taken.Insert(inUse, a.recorded(other))
	}
	return taken, nil
}

// recorded is zero for a record that is missing or damaged.
func (a *Allocator) recorded(uid types.UID) Range {
	text, _ := os.Readlink(filepath.Join(a.Dir, string(uid), recordName))
	if first, err := strconv.ParseUint(text, 10, 32); err == nil && Range(first).valid() {
		return Range(first)
	}
	return 0
}

func (a *Allocator) record(uid types.UID, ids Range) error {
	if a.recorded(uid) == ids {
		return nil
	}
	path := filepath.Join(a.Dir, string(uid), recordName)
	if err := os.RemoveAll(path); err != nil {
		return err
	}
	return os.Symlink(strconv.FormatUint(uint64(ids), 10), path)
}
