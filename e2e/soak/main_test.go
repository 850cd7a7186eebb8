// Package soak churns Jobs, Deployments and static pods on real nodes while it breaks things
// around them, and then holds what the API server was told against what the workloads recorded.
//
// With no flags it makes a short run on both providers. `make soak` makes a long one.
package soak

import (
	"flag"
	"fmt"
	"os"
	"slices"
	"testing"

	"github.com/vkubelet/vkubelet/e2e/harness"
	"github.com/vkubelet/vkubelet/e2e/machine"
	"github.com/vkubelet/vkubelet/e2e/registry"
	"github.com/vkubelet/vkubelet/e2e/tools"
)

const (
	processProvider   = "process"
	containerProvider = "container"
)

// setup is filled in once, by TestMain.
var setup struct {
	seed     uint64
	faults   int
	provider string
	// registry is nil unless the run has a machine of its own.
	registry *registry.Registry
}

func TestMain(m *testing.M) {
	flag.Uint64Var(&setup.seed, "seed", 0, "fixes the workloads and the schedule of faults; 0 picks one")
	flag.IntVar(&setup.faults, "faults", fewestFaults, "how many faults to cause")
	flag.StringVar(&setup.provider, "provider", "", "process or container; empty means all that can run here")
	if err := machine.Install("../tools"); err != nil {
		os.Exit(fail(err))
	}
	if why := tools.CheckContainerTests(); why != nil {
		if code := tools.Skip(why); code != 0 {
			os.Exit(code)
		}
		fmt.Fprintln(os.Stderr, "The soak runs only the process provider, fills no disk, cuts no power, and looks for no mounts, cgroups or addresses.")
		os.Exit(harness.Main(m, harness.Options{Module: ".."}))
	}
	os.Exit(machine.Run(func(r *registry.Registry) int {
		setup.registry = r
		if err := mountBootID(); err != nil {
			return fail(err)
		}
		return harness.Main(m, harness.Options{Module: "..", IP: machine.IP})
	}))
}

func providers(t *testing.T) []string {
	t.Helper()
	possible := []string{processProvider}
	if ownMachine() {
		possible = append(possible, containerProvider)
	}
	if setup.provider == "" {
		return possible
	}
	if !slices.Contains(possible, setup.provider) {
		t.Fatalf("the provider is %q, and only %q can be soaked here", setup.provider, possible)
	}
	return []string{setup.provider}
}

func ownMachine() bool { return setup.registry != nil }

func fail(err error) int {
	fmt.Fprintln(os.Stderr, "soak:", err)
	return 1
}
