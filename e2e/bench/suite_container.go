package main

import (
	"context"
	"errors"
	"fmt"
	"os/exec"
	"strings"
	"time"

	"github.com/vkubelet/vkubelet/e2e/machine"
)

const (
	// containerLife lets a pod's shell set its trap before it is told to stop.
	containerLife = 200 * time.Millisecond
	// settling lets the work that follows a start come to an end.
	settling = 5 * time.Second
)

func (b *bench) containerSuite(ctx context.Context) (table, error) {
	t := newTable("`container` provider", b.entrants(vkubelet, kubelet))
	err := b.inArena(ctx, machine.IP, func(ctx context.Context, a *arena) error {
		for _, name := range t.Columns {
			say("container: measuring %s", name)
			start := a.startKubelet
			if name == vkubelet {
				start = func(ctx context.Context) (*contender, error) { return a.startContainerNode(ctx, vkubelet) }
			}
			c, err := start(ctx)
			if err != nil {
				return err
			}
			if err := a.measureContainers(ctx, c, t.Samples[name]); err != nil {
				return err
			}
			c.stop()
		}
		return nil
	})
	if err != nil {
		return t, err
	}
	pods := fmt.Sprint(b.burst, " pods")
	t.compare(oneReady, "one pod, create to Ready", "ms", kubelet, fraction(6))
	t.compare(oneGone, "one pod, delete to gone", "ms", kubelet, fraction(10))
	t.compare(allReady, pods+" at once, all Ready", "s", kubelet, fraction(2.5))
	t.compare(allGone, pods+" at once, all gone", "s", kubelet, nil)
	t.compare(memory, "memory (PSS), "+pods, "MiB", kubelet, fraction(6))
	t.compare(idleCPU, "idle CPU, "+pods, "millicores", kubelet, fraction(30))
	t.compare(scrapeCPU, "CPU for a scrape of the three metrics paths, "+pods, "ms", kubelet, times(1))
	t.compare(oneWrites, "status writes in a pod's life, alone", "", kubelet, atMost(3))
	t.compare(allWrites, "status writes in a pod's life, among "+pods, "", kubelet, atMost(3))
	return t, t.noteVersions(b.programs.vkubelet, b.programs.stock.Kubelet, b.programs.stock.Containerd, "crun")
}

func (a *arena) measureContainers(ctx context.Context, c *contender, into samples) error {
	// The first pod pulls the image.
	if err := a.oneByOne(ctx, c, 1, containerLife, samples{}); err != nil {
		return err
	}
	single, err := a.writesDuring(ctx, func() error { return a.oneByOne(ctx, c, a.serial, containerLife, into) })
	if err != nil {
		return err
	}
	many, err := a.writesDuring(ctx, func() error { return a.burstAndIdle(ctx, c, into) })
	into.add(oneWrites, single/float64(a.serial))
	into.add(allWrites, many/float64(a.burst))
	return err
}

func (a *arena) writesDuring(ctx context.Context, work func() error) (float64, error) {
	before, err := a.statusWrites(ctx)
	if err != nil {
		return 0, err
	}
	if err := work(); err != nil {
		return 0, err
	}
	after, err := a.statusWrites(ctx)
	if err == nil && after == before {
		err = errors.New("the API server's metrics show no status writes")
	}
	return after - before, err
}

func (a *arena) burstAndIdle(ctx context.Context, c *contender, into samples) error {
	names, started, err := a.startPods(ctx, c, a.burst)
	if err != nil {
		return err
	}
	settled, err := c.usageAfter(ctx, settling)
	if err != nil {
		return err
	}
	idled, err := c.usageAfter(ctx, a.idle)
	if err != nil {
		return err
	}
	if err := a.measureScrapes(ctx, c, names, idled.millicoresSince(settled), into); err != nil {
		return err
	}
	deleted, err := a.deletePods(ctx, names)
	into.add(allReady, started.Seconds())
	into.add(memory, idled.mebibytes)
	into.add(idleCPU, idled.millicoresSince(settled))
	into.add(allGone, deleted.Seconds())
	return err
}

// noteVersions says what was run. It skips the empty paths of absent contenders.
func (t *table) noteVersions(programs ...string) error {
	var versions []string
	for _, program := range programs {
		if program == "" {
			continue
		}
		text, err := exec.Command(program, "--version").Output()
		if err != nil {
			return fmt.Errorf("%s --version: %w", program, err)
		}
		line, _, _ := strings.Cut(string(text), "\n")
		versions = append(versions, line)
	}
	t.Notes = append(t.Notes, "Versions: "+strings.Join(versions, "; ")+".")
	return nil
}
