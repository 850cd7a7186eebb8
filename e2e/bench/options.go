package main

import (
	"errors"
	"flag"
	"fmt"
	"maps"
	"path/filepath"
	"slices"
	"strings"
	"time"
)

// The contenders.
const (
	vkubelet = "vkubelet"
	kubelet  = "kubelet"
	kwok     = "kwok"
	upstream = "upstream"
	sbatch   = "sbatch"
	kubectl  = "kubectl port-forward"
)

type options struct {
	binary, modules, out, chart, serve string
	suites, contenders, env            []string

	serial, burst, rounds      int
	nodes, pods, containers    int
	links, connections, stream int
	idle, hold, stepPatience   time.Duration
}

func parseOptions() (o options, err error) {
	everyone := []string{vkubelet, kubelet, kwok, upstream}
	chosen := flag.String("suite", "container,mock,gateway,slurm", "which of container, mock, scale, flat, gateway and slurm to run")
	contenders := flag.String("contenders", strings.Join(everyone, ","), "who takes part in the suites that they belong to")
	flag.StringVar(&o.binary, "vkubelet", "./vkubelet", "the built binary")
	flag.StringVar(&o.modules, "tools", "e2e/tools", "the folder of the modules that pin the other programs")
	flag.StringVar(&o.out, "out", "bin/bench-results", "the folder for each suite's JSON, and logs")
	flag.StringVar(&o.chart, "chart", "", "measure nothing, but draw the last container results into this SVG file")
	flag.StringVar(&o.serve, "serve", "", "measure nothing, but be a pod of the gateway suite that listens at this address")
	flag.Func("env", "a NAME=value setting for vkubelet; may be repeated", func(setting string) error {
		if !strings.Contains(setting, "=") {
			return errors.New("it must be NAME=value")
		}
		o.env = append(o.env, setting)
		return nil
	})
	flag.IntVar(&o.serial, "serial", 15, "container, mock, slurm: pods started and deleted one at a time, in a round")
	flag.IntVar(&o.burst, "burst", 100, "container, mock: pods started at once")
	flag.IntVar(&o.rounds, "rounds", 9, "mock, gateway: how often the contenders take turns")
	flag.DurationVar(&o.idle, "idle", 20*time.Second, "container: how long idle CPU is measured")
	flag.IntVar(&o.nodes, "nodes", 1000, "scale: nodes")
	flag.IntVar(&o.pods, "pods", 10_000, "scale: pods; a tenth of them come first")
	flag.DurationVar(&o.hold, "hold", 0, "scale: how long vkubelet's nodes and pods must then stay Ready")
	flag.IntVar(&o.containers, "containers", 250, "flat: pods, compared with a tenth as many")
	flag.IntVar(&o.links, "links", 200, "gateway: linked nodes")
	flag.IntVar(&o.connections, "connections", 2000, "gateway: connections that are open at once")
	flag.IntVar(&o.stream, "stream", 128, "gateway: MiB that a stream carries in a round")
	flag.DurationVar(&o.stepPatience, "timeout", 10*time.Minute, "how long one step may take")
	flag.Parse()

	o.suites, o.contenders = strings.Split(*chosen, ","), strings.Split(*contenders, ",")
	if flag.NArg() > 0 {
		return o, fmt.Errorf("unexpected argument %q", flag.Arg(0))
	}
	if err := errors.Join(
		among("suite", o.suites, slices.Sorted(maps.Keys(suites()))), among("contenders", o.contenders, everyone),
		within("serial", o.serial, 1, 1000), within("burst", o.burst, 1, maxPods), within("rounds", o.rounds, 1, 1000),
		within("nodes", o.nodes, 2, 5000), within("pods", o.pods, 10, o.nodes*maxPods), within("containers", o.containers, 10, maxPods),
		within("links", o.links, serverCount+2, 5000), within("connections", o.connections, 1, 3000), within("stream", o.stream, 1, 10_000),
		within("idle", o.idle, time.Second, time.Hour), within("hold", o.hold, 0, 24*time.Hour),
		within("timeout", o.stepPatience, time.Second, 24*time.Hour),
	); err != nil {
		return o, err
	}
	// Its site stays up, and would take from the others.
	if i := slices.Index(o.suites, "slurm"); i >= 0 && i < len(o.suites)-1 {
		return o, errors.New("-suite: slurm must come last")
	}
	o.out, err = filepath.Abs(o.out)
	return o, err
}

func among(name string, given, allowed []string) error {
	for _, value := range given {
		if !slices.Contains(allowed, value) {
			return fmt.Errorf("-%s: %q is not one of %s", name, value, strings.Join(allowed, ", "))
		}
	}
	return nil
}

func within[T int | time.Duration](name string, value, least, most T) error {
	if value < least || value > most {
		return fmt.Errorf("-%s: %v is not from %v to %v", name, value, least, most)
	}
	return nil
}

// entrants returns those of a suite's contenders that take part.
func (o options) entrants(names ...string) []string {
	return slices.DeleteFunc(names, func(name string) bool { return !slices.Contains(o.contenders, name) })
}

// enters reports whether a contender takes part in any of the suites.
func (o options) enters(contender string, suites ...string) bool {
	return slices.Contains(o.contenders, contender) &&
		slices.ContainsFunc(suites, func(name string) bool { return slices.Contains(o.suites, name) })
}

func (o options) needsContainers() bool {
	return o.enters(vkubelet, "container", "flat") || o.enters(kubelet, "container")
}

func (o options) needsSlurm() bool { return slices.Contains(o.suites, "slurm") }

func (o options) needsGateway() bool { return slices.Contains(o.suites, "gateway") }

func (o options) resultFile(suite string) string { return filepath.Join(o.out, suite+".json") }
