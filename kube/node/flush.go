package node

import (
	"context"

	v1 "k8s.io/api/core/v1"
)

// Flush returns once the agent has written what the provider says after the call. No write of an
// earlier description follows.
func (c *Controller) Flush(ctx context.Context) error {
	flushed := make(chan struct{})
	c.mu.Lock()
	c.flushes.Insert(flushed)
	c.mu.Unlock()
	c.ProviderChanged()
	select {
	case <-flushed:
		return nil
	case <-ctx.Done():
		c.endFlushes([]chan struct{}{flushed})
		return context.Cause(ctx)
	}
}

func (c *Controller) pendingFlushes() []chan struct{} {
	c.mu.Lock()
	defer c.mu.Unlock()
	return c.flushes.UnsortedList()
}

func (c *Controller) endFlushes(flushes []chan struct{}) {
	c.mu.Lock()
	defer c.mu.Unlock()
	for _, flushed := range flushes {
		if c.flushes.Has(flushed) {
			c.flushes.Delete(flushed)
			close(flushed)
		}
	}
}

// Watched returns the watch's copy of the Node, or nil, and a channel that is closed when there is another.
func (c *Controller) Watched() (*v1.Node, <-chan struct{}) {
	c.mu.Lock()
	defer c.mu.Unlock()
	if c.nextObserved == nil {
		c.nextObserved = make(chan struct{})
	}
	return c.watched, c.nextObserved
}
