package main

import (
	"context"
	"fmt"
	"strings"
	"time"
)

func (b *bench) scaleSuite(ctx context.Context) (table, error) {
	t := newTable(fmt.Sprintf("%d `mock` nodes, %d pods", b.nodes, b.pods), b.entrants(vkubelet, kwok))
	for _, name := range t.Columns {
		if err := b.inArena(ctx, "", func(ctx context.Context, a *arena) error { return a.measureScale(ctx, name, &t) }); err != nil {
			return t, err
		}
	}
	t.compare(nodesReady, "nodes Ready", "s", kwok, nil)
	t.compare(allReady, "nodes and pods Ready", "s", kwok, times(1.25))
	t.compare(memory, "memory (PSS)", "MiB", kwok, times(3))
	t.compare(heldMemory, fmt.Sprint("memory (PSS) after ", b.hold), "MiB", kwok, nil)
	t.compare(idleCPU, fmt.Sprint("CPU during ", b.hold), "millicores", kwok, nil)
	t.compare(lapses, fmt.Sprint("nodes and pods that did not stay Ready for ", b.hold), "", kwok, atMost(0))
	t.compareGrowth(b.pods)
	return t, nil
}

func (a *arena) measureScale(ctx context.Context, name string, t *table) error {
	into := t.Samples[name]
	say("scale: starting %d nodes of %s", a.nodes, name)
	began := time.Now()
	c, err := a.startMock(ctx, name, a.nodes)
	if err != nil {
		return err
	}
	defer c.stop()
	forNodes := time.Since(began)
	into.add(nodesReady, forNodes.Seconds())

	empty, err := c.usageAfter(ctx, settling)
	if err != nil {
		return err
	}
	var grown growth
	for _, size := range []int{a.pods / 10, a.pods} {
		say("scale: growing %s to %d pods", name, size)
		if err := a.grow(ctx, c, &grown, size); err != nil {
			return err
		}
		grown.record(empty, into)
	}
	into.add(allReady, (forNodes + grown.took).Seconds())
	into.add(memory, grown.usage.mebibytes)
	if name != vkubelet || a.hold == 0 {
		return nil
	}

	say("scale: holding for %s", a.hold)
	held, err := c.usageAfter(ctx, a.hold)
	if err != nil {
		return err
	}
	lapsed := append(a.nodeStates.lapses(), a.podStates.lapses()...)
	into.add(heldMemory, held.mebibytes)
	into.add(idleCPU, held.millicoresSince(grown.usage))
	into.add(lapses, float64(len(lapsed)))
	if len(lapsed) > 0 {
		t.Notes = append(t.Notes, "The first that did not stay Ready: "+strings.Join(lapsed[:min(len(lapsed), 20)], ", ")+".")
	}
	return nil
}
