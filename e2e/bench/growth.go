package main

import (
	"context"
	"fmt"
	"time"
)

// flatness is how much more a pod may cost among ten times as many.
const flatness = 1.25

// growth is a contender's pods, the time that they took to start, and its usage then.
type growth struct {
	pods  []string
	took  time.Duration
	usage usage
}

func (a *arena) grow(ctx context.Context, c *contender, g *growth, size int) error {
	pods, took, err := a.startPods(ctx, c, size-len(g.pods))
	if err != nil {
		return err
	}
	g.pods, g.took = append(g.pods, pods...), g.took+took
	g.usage, err = c.usageAfter(ctx, settling)
	return err
}

// record adds what each pod has cost, over the usage without them.
func (g growth) record(empty usage, into samples) {
	count := len(g.pods)
	into.add(podTime.at(count), milliseconds(g.took)/float64(count))
	into.add(podMemory.at(count), (g.usage.mebibytes-empty.mebibytes)*1024/float64(count))
}

func (m measure) at(pods int) measure { return measure(fmt.Sprint(m, "_at_", pods)) }

// compareGrowth sets vkubelet's cost for a pod against its own at a tenth of the size.
func (t *table) compareGrowth(size int) {
	for _, cost := range []struct {
		measure    measure
		name, unit string
	}{{podTime, "time", "ms"}, {podMemory, "added memory", "KiB"}} {
		small := t.row(cost.measure.at(size/10), fmt.Sprintf("%s a pod, at %d pods", cost.name, size/10), cost.unit)
		large := t.row(cost.measure.at(size), fmt.Sprintf("%s a pod, at %d pods", cost.name, size), cost.unit)
		large.judge(fmt.Sprint("that at ", size/10), small.Values[vkubelet], times(flatness))
		t.add(small)
		t.add(large)
	}
}
