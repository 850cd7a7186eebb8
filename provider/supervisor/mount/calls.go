//go:build linux

package mount

import (
	"context"
	"fmt"
	"sync"
	"time"
)

const (
	// VolumeTimeout is short, as a timeout costs only an event: the retry waits for the same call.
	VolumeTimeout = 10 * time.Second
	// RemovalTimeout leaves time to delete a large emptyDir.
	RemovalTimeout = 2 * time.Minute
)

// Calls runs the calls that a hung file system, such as NFS or FUSE, can block
// for ever. A path has one call at a time, so retries and other pods add no blocked threads.
type Calls struct {
	mu      sync.Mutex
	pending map[string]*mountCall
}

type mountCall struct {
	done chan struct{}
	// mountID is the mount that held the path when the call was first overdue.
	mountID int
}

// Work may be unblocked long after Run has returned, so it must check ctx before each change.
// Calling progress restarts the timeout.
type Work func(ctx context.Context, progress func()) error

// Run returns when the work does, when ctx ends, or after a timeout without progress.
// What the work assigns may be read only if Run returns nil.
func (m *Calls) Run(ctx context.Context, path string, timeout time.Duration, work Work) error {
	ctx, cancel := context.WithCancel(ctx)
	defer cancel()
	deadline := time.NewTimer(timeout)
	defer deadline.Stop()
	for ctx.Err() == nil {
		call, own := m.claim(path)
		var err error
		if own {
			go func() {
				defer close(call.done)
				defer m.forget(path, call)
				err = work(ctx, func() { deadline.Reset(timeout) })
			}()
		}
		select {
		case <-call.done:
			if own {
				return err
			}
			deadline.Reset(timeout)
		case <-deadline.C:
			m.forgetIfRemounted(path, call)
			if !own {
				return fmt.Errorf("an earlier call on %s has not returned: its file system is hung or busy", path)
			}
			return fmt.Errorf("%s has not answered for %s: its file system is hung or busy", path, timeout)
		case <-ctx.Done():
		}
	}
	return ctx.Err()
}

// claim returns the path's call, and whether it is a new one for the caller to make.
func (m *Calls) claim(path string) (*mountCall, bool) {
	m.mu.Lock()
	defer m.mu.Unlock()
	if call := m.pending[path]; call != nil {
		return call, false
	}
	if m.pending == nil {
		m.pending = map[string]*mountCall{}
	}
	call := &mountCall{done: make(chan struct{})}
	m.pending[path] = call
	return call, true
}

func (m *Calls) forget(path string, call *mountCall) {
	m.mu.Lock()
	defer m.mu.Unlock()
	if m.pending[path] == call {
		delete(m.pending, path)
	}
}

// forgetIfRemounted frees the path once the operator has detached the hung mount,
// which does not wake the calls that wait on it.
func (m *Calls) forgetIfRemounted(path string, call *mountCall) {
	table, err := ReadTable()
	if err != nil {
		return
	}
	id := table.mountOf(path).ID
	m.mu.Lock()
	if call.mountID == 0 {
		call.mountID = id
	}
	remounted := call.mountID != id
	m.mu.Unlock()
	if remounted {
		m.forget(path, call)
	}
}
