package keeper

import (
	"context"
	"errors"
	"os"
	"sync"
	"time"

	"golang.org/x/sys/unix"
)

// maxReconnectPause spaces the starts of a keeper that keeps failing.
const maxReconnectPause = time.Second

// Run reports changes until ctx ends, and starts a new keeper as soon as one
// dies. It fails only if the running keeper speaks another protocol.
func (c *Client) Run(ctx context.Context) error {
	inputs := heldInputs{store: c.store, files: map[string]*os.File{}}
	defer inputs.close()
	var checks sync.WaitGroup
	defer checks.Wait()
	ctx, cancel := context.WithCancel(ctx)
	defer cancel()
	checks.Go(func() { c.checkHealth(ctx) })
	for pause := time.Duration(0); sleep(ctx, pause); {
		began := time.Now()
		err := c.follow(ctx, inputs)
		if errors.Is(err, errProtocol) {
			return err
		}
		if ctx.Err() == nil && c.health.err() == nil {
			c.log.Warn("Lost the keeper; connecting again", "err", err)
		}
		if pause = min(2*pause+10*time.Millisecond, maxReconnectPause); time.Since(began) > time.Second {
			pause = 0
		}
	}
	return nil
}

// Unreachable says that Run finds the keeper hung, or why it cannot reach one.
// Changed hears an empty id when that begins and ends.
func (c *Client) Unreachable() error {
	if err := c.health.err(); err != nil {
		return err
	}
	if err := c.unreachable.Load(); err != nil {
		return *err
	}
	return nil
}

// follow lasts as long as one subscription.
func (c *Client) follow(ctx context.Context, inputs heldInputs) error {
	ctx, cancel := context.WithCancel(ctx)
	defer cancel()
	keeper, err := c.request(ctx, request{Op: opSubscribe})
	if err != nil {
		if ctx.Err() == nil && c.unreachable.Swap(&err) == nil {
			c.changed("")
		}
		return err
	}
	c.unreachable.Store(nil)
	inputs.updateAll()
	c.changed("")
	for {
		var change changeFrame
		if err := keeper.Decode(&change); err != nil {
			return err
		}
		inputs.update(change.ID)
		c.changed(change.ID)
	}
}

// heldInputs keeps a second writer on each open stdin, so that a task reads no
// EOF when either the keeper or the agent dies.
type heldInputs struct {
	store store
	files map[string]*os.File
}

func (h heldInputs) update(id string) {
	file, err := openFIFO(h.store.task(id).path(stdinFile), unix.O_WRONLY, false)
	closeFiles(h.files[id])
	delete(h.files, id)
	if err == nil {
		h.files[id] = file
	}
}

func (h heldInputs) updateAll() {
	ids, _ := h.store.list()
	for id := range h.files {
		ids = append(ids, id)
	}
	for _, id := range ids {
		h.update(id)
	}
}

func (h heldInputs) close() {
	for _, file := range h.files {
		closeFiles(file)
	}
}
