//go:build linux

package container

import (
	"context"
	"fmt"
	"sync"
	"time"
)

const (
	// volumeTimeout is short, as giving up costs only an event: the retry waits for the same call.
	volumeTimeout = 10 * time.Second
	// removalTimeout leaves time to delete a large emptyDir.
	removalTimeout = 2 * time.Minute
)

// mountCalls runs the calls that a hung file system, such as NFS or FUSE, can block
// for ever. A path has one call at a time, so retries and other pods add no blocked threads.
type mountCalls struct {
	mu      sync.Mutex
	pending map[string]*mountCall
}

type mountCall struct {
	done chan struct{}
	// mountID is the mount that held the path when the call was first overdue.
	mountID int
}

// mountWork may wake long after its caller has left, so it checks ctx before each change.
// It calls progress to get a whole timeout again.
type mountWork func(ctx context.Context, progress func()) error

// run returns when the work does, when ctx ends, or after a timeout without progress.
// What the work assigns may be read only if run returns nil.
func (m *mountCalls) run(ctx context.Context, path string, timeout time.Duration, work mountWork) error {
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
func (m *mountCalls) claim(path string) (*mountCall, bool) {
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

func (m *mountCalls) forget(path string, call *mountCall) {
	m.mu.Lock()
	defer m.mu.Unlock()
	if m.pending[path] == call {
		delete(m.pending, path)
	}
}

// forgetIfRemounted frees the path once the operator has detached the hung mount,
// which does not wake the calls that wait on it.
func (m *mountCalls) forgetIfRemounted(path string, call *mountCall) {
	table, err := readMountTable()
	if err != nil {
		return
	}
	id := table.holder(path).ID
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
