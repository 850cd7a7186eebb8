package main

import (
	"context"
	"fmt"
	"slices"
	"time"
)

// mockLife keeps what follows a start out of the time of the deletion.
const mockLife = 50 * time.Millisecond

func (b *bench) mockSuite(ctx context.Context) (table, error) {
	t := newTable("`mock` provider", b.entrants(vkubelet, kwok, upstream))
	err := b.inArena(ctx, "", func(ctx context.Context, a *arena) error {
		if err := a.takeTurns(ctx, b.entrants(vkubelet, kwok), t.Samples); err != nil {
			return err
		}
		if !slices.Contains(t.Columns, upstream) {
			return nil
		}
		return a.measureUpstream(ctx, t.Samples[upstream])
	})
	pods := fmt.Sprint(b.burst, " pods")
	t.compare(oneReady, "one pod, create to Ready", "ms", kwok, nil)
	t.compare(oneGone, "one pod, delete to gone", "ms", kwok, times(2))
	t.compare(allReady, pods+" at once, all Ready", "s", kwok, times(1.25))
	t.compare(allGone, pods+" at once, all gone", "s", kwok, nil)
	t.compare(memory, "memory (PSS), "+pods, "MiB", upstream, times(1))
	return t, err
}

func (a *arena) startMock(ctx context.Context, name string, nodes int) (*contender, error) {
	if name == kwok {
		return a.startKwok(ctx, nodes)
	}
	return a.startMockNodes(ctx, nodes)
}

// takeTurns interleaves the contenders, so that the machine's noise falls on all alike.
func (a *arena) takeTurns(ctx context.Context, names []string, into map[string]samples) error {
	var running []*contender
	for _, name := range names {
		c, err := a.startMock(ctx, name, 1)
		if err != nil {
			return err
		}
		defer c.stop()
		if err := a.oneByOne(ctx, c, 1, mockLife, samples{}); err != nil {
			return err
		}
		running = append(running, c)
	}
	for round := range a.rounds {
		for _, c := range running {
			say("mock: measuring %s, round %d of %d", c.name, round+1, a.rounds)
			pods, err := a.mockRound(ctx, c, a.serial, into[c.name])
			if err != nil {
				return err
			}
			deleted, err := a.deletePods(ctx, pods)
			if err != nil {
				return err
			}
			into[c.name].add(allGone, deleted.Seconds())
		}
		slices.Reverse(running)
	}
	return nil
}

// measureUpstream takes one sample of each, since a deletion waits out the whole grace period.
func (a *arena) measureUpstream(ctx context.Context, into samples) error {
	say("mock: measuring %s", upstream)
	c, err := a.startUpstream(ctx)
	if err != nil {
		return err
	}
	defer c.stop()
	_, err = a.mockRound(ctx, c, 1, into)
	return err
}

// mockRound returns the pods that it leaves running.
func (a *arena) mockRound(ctx context.Context, c *contender, singles int, into samples) ([]string, error) {
	if err := a.oneByOne(ctx, c, singles, mockLife, into); err != nil {
		return nil, err
	}
	pods, started, err := a.startPods(ctx, c, a.burst)
	if err != nil {
		return nil, err
	}
	loaded, err := c.usageAfter(ctx, time.Second/2)
	into.add(allReady, started.Seconds())
	into.add(memory, loaded.mebibytes)
	return pods, err
}
