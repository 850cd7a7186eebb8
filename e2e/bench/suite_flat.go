package main

import (
	"context"
	"fmt"
	"time"

	"github.com/vkubelet/vkubelet/e2e/machine"
)

func (b *bench) flatSuite(ctx context.Context) (table, error) {
	t := newTable("`container` provider, for each pod", b.entrants(vkubelet))
	if len(t.Columns) == 0 {
		return t, nil
	}
	err := b.inArena(ctx, machine.IP, func(ctx context.Context, a *arena) error {
		for _, size := range []int{b.containers / 10, b.containers} {
			say("flat: measuring %d pods", size)
			if err := a.measureSize(ctx, size, t.Samples[vkubelet]); err != nil {
				return err
			}
		}
		return nil
	})
	t.compareGrowth(b.containers)
	return t, err
}

// measureSize uses a fresh agent, whose heap no earlier burst has grown.
func (a *arena) measureSize(ctx context.Context, size int, into samples) error {
	c, err := a.startContainerNode(ctx, fmt.Sprint("flat-", size))
	if err != nil {
		return err
	}
	defer c.stop()
	// One pod stays throughout: it pulls the image, and the keeper runs from then on.
	first, _, err := a.startPods(ctx, c, 1)
	if err != nil {
		return err
	}
	empty, err := c.usageAfter(ctx, time.Second)
	if err != nil {
		return err
	}
	var grown growth
	if err := a.grow(ctx, c, &grown, size); err != nil {
		return err
	}
	grown.record(empty, into)
	_, err = a.deletePods(ctx, append(first, grown.pods...))
	return err
}
