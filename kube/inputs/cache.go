package inputs

import (
	"context"
	"fmt"
	"log/slog"
	"maps"
	"sync"
	"time"

	"golang.org/x/sync/singleflight"

	"github.com/vkubelet/vkubelet/kube"
	"github.com/vkubelet/vkubelet/provider"
)

// staleReadTimeout is how long a reader waits for the API server when older content would do.
const staleReadTimeout = 2 * time.Second

// sourceCache holds the ConfigMaps and Secrets that this node's pods have read,
// and watches those that a pod follows.
type sourceCache struct {
	ctx     context.Context
	client  kube.CoreClient
	log     *slog.Logger
	watches sync.WaitGroup
	// record is called under the lock, so that a source's contents are recorded in order.
	record func(Source, *Content)

	mu      sync.Mutex
	entries map[Source]*cachedSource
}

// cachedSource is guarded by the cache's lock, except for source and flight.
type cachedSource struct {
	source Source
	flight singleflight.Group
	// content is nil until a read succeeds. While a watch runs, only it writes
	// here, so that a slow read cannot undo a newer event.
	content *Content
	// readers are the pods that have read the source. It stays cached for them, in case the API server becomes unreachable.
	readers   map[*podInputs]bool
	followers map[follower]bool
	// recordedFor are the pods for which each change goes to the Recorder.
	recordedFor map[*podInputs]bool
	stopWatch   context.CancelFunc
}

// follower is a part of a pod that must be notified when a source changes: a volume, a
// container that cannot start with the source as it is, or, with neither named, the provider.
type follower struct {
	pod               *podInputs
	volume, container string
}

// readFresh asks the API server, and falls back on the last known content.
func (c *sourceCache) readFresh(ctx context.Context, pod *podInputs, s Source) (*Content, error) {
	e, known, err := c.acquire(pod, s)
	if err != nil {
		return nil, err
	}
	if known != nil {
		var cancel context.CancelFunc
		ctx, cancel = context.WithTimeout(ctx, staleReadTimeout)
		defer cancel()
	}
	select {
	case result := <-e.flight.DoChan("", func() (any, error) { return c.fetch(e) }):
		if result.Err == nil {
			return result.Val.(*Content), nil
		}
		err = result.Err
	case <-ctx.Done():
		err = ctx.Err()
	}
	if known != nil {
		return known, nil
	}
	return nil, fmt.Errorf("%w %s: %w", provider.ErrUnread, s, err)
}

// readAndFollow answers from memory where it can, and notifies f of every later change.
func (c *sourceCache) readAndFollow(ctx context.Context, f follower, s Source) (*Content, error) {
	e, _, err := c.acquire(f.pod, s)
	if err != nil {
		return nil, err
	}
	c.mu.Lock()
	seen := e.content
	// An immutable source has no watch, and may have been replaced since another pod read it.
	current := seen != nil && (e.stopWatch != nil || e.followers[f])
	c.mu.Unlock()
	if !current {
		seen, err = c.readFresh(ctx, f.pod, s)
	}
	c.follow(f, s, seen)
	return seen, err
}

func (c *sourceCache) acquire(pod *podInputs, s Source) (*cachedSource, *Content, error) {
	c.mu.Lock()
	defer c.mu.Unlock()
	if pod.released() {
		return nil, nil, errReleased
	}
	e := c.addReader(pod, s)
	return e, e.content, nil
}

// addReader returns the source's entry. The caller holds the lock.
func (c *sourceCache) addReader(pod *podInputs, s Source) *cachedSource {
	e := c.entries[s]
	if e == nil {
		e = &cachedSource{source: s, readers: map[*podInputs]bool{}, followers: map[follower]bool{}, recordedFor: map[*podInputs]bool{}}
		c.entries[s] = e
	}
	e.readers[pod] = true
	return e
}

// recordFor watches the source until the pod is released, and records what it holds now and after each change.
func (c *sourceCache) recordFor(pod *podInputs, s Source) {
	c.mu.Lock()
	defer c.mu.Unlock()
	if pod.released() {
		return
	}
	e := c.addReader(pod, s)
	if len(e.recordedFor) == 0 && e.content != nil {
		c.record(s, e.content)
	}
	e.recordedFor[pod] = true
	c.adjustWatch(e)
}

// fetch is a get, which unlike a list never waits for the API server's own cache to catch up.
func (c *sourceCache) fetch(e *cachedSource) (*Content, error) {
	fresh, err := kube.Request(c.ctx, func(ctx context.Context) (*Content, error) { return e.source.get(ctx, c.client) })
	if err != nil {
		return nil, err
	}
	c.store(e, fresh, func() bool { return e.stopWatch == nil || e.content == nil })
	return fresh, nil
}

// store keeps fresh if allowed, which runs under the lock, and notifies the followers of a change.
func (c *sourceCache) store(e *cachedSource, fresh *Content, allowed func() bool) {
	pods := map[*podInputs]bool{}
	c.mu.Lock()
	if allowed() {
		if !fresh.sameData(e.content) {
			for f := range e.followers {
				pods[f.pod] = true
			}
			if len(e.recordedFor) > 0 {
				c.record(e.source, fresh)
			}
		}
		e.content = fresh
		c.adjustWatch(e)
	}
	c.mu.Unlock()
	for pod := range pods {
		pod.changed()
	}
}

// follow notifies f when the source differs from seen, which may be at once. The pod must have read it.
func (c *sourceCache) follow(f follower, s Source, seen *Content) {
	missed := false
	c.mu.Lock()
	if e := c.entries[s]; e != nil && !f.pod.released() && !e.followers[f] {
		e.followers[f] = true
		missed = !seen.sameData(e.content)
		c.adjustWatch(e)
	}
	c.mu.Unlock()
	if missed {
		f.pod.changed()
	}
}

func (c *sourceCache) unfollow(f follower, s Source) {
	c.mu.Lock()
	defer c.mu.Unlock()
	if e := c.entries[s]; e != nil {
		delete(e.followers, f)
		c.adjustWatch(e)
	}
}

func (c *sourceCache) release(pod *podInputs) {
	c.mu.Lock()
	defer c.mu.Unlock()
	for s, e := range c.entries {
		if !e.readers[pod] {
			continue
		}
		delete(e.readers, pod)
		delete(e.recordedFor, pod)
		maps.DeleteFunc(e.followers, func(f follower, _ bool) bool { return f.pod == pod })
		c.adjustWatch(e)
		if len(e.readers) == 0 {
			delete(c.entries, s)
		}
	}
}

// adjustWatch starts or stops the source's watch. The caller holds the lock.
func (c *sourceCache) adjustWatch(e *cachedSource) {
	wanted := len(e.followers)+len(e.recordedFor) > 0 && (e.content == nil || !e.content.immutable) && c.ctx.Err() == nil
	switch {
	case wanted && e.stopWatch == nil:
		var ctx context.Context
		ctx, e.stopWatch = context.WithCancel(c.ctx)
		w := &sourceWatch{source: e.source, client: c.client, log: c.log, report: func(fresh *Content) {
			// A pod that is notified of this change must not join a read that began before it.
			e.flight.Forget("")
			c.store(e, fresh, func() bool { return ctx.Err() == nil })
		}}
		c.watches.Go(func() { w.run(ctx) })
	case !wanted && e.stopWatch != nil:
		e.stopWatch()
		e.stopWatch = nil
	}
}
