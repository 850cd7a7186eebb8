// Bench measures vkubelet beside the kubelet, kwok, the upstream virtual-kubelet, kubectl
// port-forward and a bare sbatch, in namespaces of its own. `make bench` builds and runs it.
// A missed goal is reported, and is no failure.
package main

import (
	"context"
	"fmt"
	"os"
	"os/signal"
	"path/filepath"
	"syscall"

	"github.com/vkubelet/vkubelet/e2e/machine"
	"github.com/vkubelet/vkubelet/e2e/registry"
)

func main() {
	o, err := parseOptions()
	if err != nil {
		os.Exit(exitCode(err))
	}
	if o.serve != "" {
		os.Exit(exitCode(serveTraffic(o.serve)))
	}
	if o.chart != "" {
		os.Exit(exitCode(writeChart(o.chart, o.resultFile("container"))))
	}
	installed, err := install(context.Background(), o)
	if err != nil {
		os.Exit(exitCode(err))
	}
	os.Exit(machine.Run(func(images *registry.Registry) int {
		ctx, stop := signal.NotifyContext(context.Background(), os.Interrupt, syscall.SIGTERM)
		defer stop()
		b := &bench{options: o, programs: installed, images: images}
		return exitCode(b.run(ctx))
	}))
}

func exitCode(err error) int {
	if err == nil {
		return 0
	}
	fmt.Fprintln(os.Stderr, "bench:", err)
	return 1
}

// say reports progress, apart from the results on standard output.
func say(format string, args ...any) { fmt.Fprintf(os.Stderr, format+"\n", args...) }

// bench is what all suites share.
type bench struct {
	options
	programs programs
	images   *registry.Registry
	image    string
}

type suite func(*bench, context.Context) (table, error)

func suites() map[string]suite {
	return map[string]suite{
		"container": (*bench).containerSuite, "mock": (*bench).mockSuite,
		"scale": (*bench).scaleSuite, "flat": (*bench).flatSuite, "gateway": (*bench).gatewaySuite, "slurm": (*bench).slurmSuite,
	}
}

func (b *bench) run(ctx context.Context) (err error) {
	if err := os.MkdirAll(b.out, 0o755); err != nil {
		return err
	}
	if err := b.programs.makePrivate(filepath.Join(os.TempDir(), "bin")); err != nil {
		return err
	}
	b.image = "busybox"
	if b.needsContainers() || b.needsSlurm() {
		// This serves as containerd's pause image too.
		if b.image, err = b.images.PushBusybox(registry.Config{Env: []string{"PATH=/bin"}, Cmd: []string{"sleep", "1000000"}}); err != nil {
			return err
		}
	}
	for _, name := range b.suites {
		if lack := b.programs.lacks[name]; lack != nil {
			say("%s: SKIPPED: %v", name, lack)
			continue
		}
		setting, err := describeSetting(ctx)
		if err != nil {
			return err
		}
		results, err := suites()[name](b, ctx)
		if err != nil {
			return fmt.Errorf("%s: %w\nThe logs are in %s", name, err, b.out)
		}
		results.Setting = setting
		fmt.Printf("\n%s\n", results.markdown())
		if err := results.save(b.resultFile(name)); err != nil {
			return err
		}
	}
	return nil
}
