//go:build linux

package network

import (
	"bytes"
	"context"
	"errors"
	"io/fs"
	"net/netip"
	"os"
	"path/filepath"
	"slices"
	"strings"
	"time"

	"github.com/gofrs/flock"
)

// poolLockTimeout bounds the wait for host-local's lock, which a stopped plugin may hold.
const poolLockTimeout = 5 * time.Second

// freeOwnerlessAddresses removes the reservations that no DEL would. host-local leaves an empty
// one when it is killed, or the power fails, between reserving an address and naming its owner.
// A failure costs only those addresses, so it holds up no pod.
func (b *bridge) freeOwnerlessAddresses(ctx context.Context) {
	pool := filepath.Join(b.dataDir, bridgeNetwork)
	ctx, cancel := context.WithTimeout(ctx, poolLockTimeout)
	defer cancel()
	lock := flock.New(filepath.Join(pool, "lock"))
	defer lock.Close()
	_, err := lock.TryLockContext(ctx, 10*time.Millisecond)
	if errors.Is(err, fs.ErrNotExist) {
		return
	}
	var entries []fs.DirEntry
	if err == nil {
		entries, err = os.ReadDir(pool)
	}
	for _, entry := range entries {
		path := filepath.Join(pool, entry.Name())
		if _, notAddress := netip.ParseAddr(entry.Name()); notAddress == nil && !b.inUse(path) {
			err = errors.Join(err, os.RemoveAll(path))
		}
	}
	if err != nil {
		b.host.Log.Warn("cannot free the addresses that no pod has", "error", err)
	}
}

// inUse reports whether a reservation names a recorded pod or, being damaged, is of an address that a pod was given.
func (b *bridge) inUse(reservation string) bool {
	content, _ := os.ReadFile(reservation)
	owner, _, _ := strings.Cut(string(content), "\n")
	if _, err := os.Stat(filepath.Join(recordsIn(b.host.StateDir), strings.TrimSpace(owner)+recordSuffix)); err == nil {
		return true
	}
	results := filepath.Join(b.host.StateDir, "results")
	entries, _ := os.ReadDir(results)
	return slices.ContainsFunc(entries, func(entry fs.DirEntry) bool {
		result, _ := os.ReadFile(filepath.Join(results, entry.Name()))
		return bytes.Contains(result, []byte(`"`+filepath.Base(reservation)+"/"))
	})
}
