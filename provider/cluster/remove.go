package cluster

import (
	"context"
	"fmt"

	"k8s.io/apimachinery/pkg/types"
)

// Remove implements provider.Provider. It waits for the remote cluster, as List must not have the pod afterwards.
func (c *cluster) Remove(ctx context.Context, uid types.UID) error {
	c.mu.Lock()
	r, s := c.pods[uid], c.session
	var err error
	switch {
	case r == nil:
	case s != nil:
		r.leaving, r.gone = true, true
	case r.neverPlaced():
		delete(c.pods, uid) // anything that it left is found when the remote cluster is back
	default:
		err = c.unreachable()
	}
	c.mu.Unlock()
	if r == nil || s == nil {
		return err
	}

	ctx, cancel := s.bind(ctx, removeTimeout)
	defer cancel()
	done, err := r.takeTurn(ctx)
	if err != nil {
		return fmt.Errorf("wait for the pod's last request to the remote cluster: %w", err)
	}
	defer done()
	if err := c.erase(ctx, s, r); err != nil {
		return fmt.Errorf("clean up in the remote cluster: %w", err)
	}
	c.mu.Lock()
	defer c.mu.Unlock()
	if r.remote != nil {
		c.deleted.Set(r.remote.UID, nil, tombstoneLife)
		delete(c.byRemote, r.remote.UID)
	}
	delete(c.pods, uid)
	return nil
}

func (c *cluster) erase(ctx context.Context, s *session, r *record) error {
	c.mu.Lock()
	namespace, name := r.place(c.owner)
	uses := r.uses.UnsortedList()
	c.mu.Unlock()
	if name != "" {
		remote, err := c.getPod(ctx, namespace, name)
		if err == nil && remote != nil {
			if err = c.deletePod(ctx, remote, nil); err == nil {
				c.deleted.Set(remote.UID, nil, tombstoneLife)
			}
		}
		if err != nil {
			return c.regrant(ctx, s, namespace, err)
		}
	}
	for _, key := range uses {
		if err := c.release(ctx, s, key); err != nil {
			return c.regrant(ctx, s, key.namespace, err)
		}
	}
	return nil
}
