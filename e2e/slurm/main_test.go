// Package slurm drives the built binary as an ordinary user's slurm node, with a real
// control plane, registry, Slurm and Apptainer, in namespaces that end with the tests.
//
// Run it with `make test-slurm`; `make test` runs the tests that the Makefile names.
// Tests that stop the controller or the compute node, or that fill the node, are not parallel.
package slurm

import (
	"fmt"
	"os"
	"testing"

	"github.com/vkubelet/vkubelet/e2e/harness"
	"github.com/vkubelet/vkubelet/e2e/machine"
	"github.com/vkubelet/vkubelet/e2e/registry"
	"github.com/vkubelet/vkubelet/e2e/slurmsite"
	"github.com/vkubelet/vkubelet/e2e/tools"
)

// site is set up once, by TestMain.
var site struct {
	*slurmsite.Site
	busybox string
}

func TestMain(m *testing.M) {
	if err := slurmsite.Install("../tools"); err != nil {
		os.Exit(fail(err))
	}
	if why := slurmsite.Check(); why != nil {
		os.Exit(tools.SkipTests("the tests on Slurm", why))
	}
	os.Exit(slurmsite.Run(func(s *slurmsite.Site) int {
		busybox, err := s.Registry.PushBusybox(registry.Config{})
		if err != nil {
			return fail(err)
		}
		site.Site = s
		site.busybox = busybox
		return harness.Main(m, harness.Options{Module: "..", IP: machine.IP})
	}))
}

func fail(err error) int {
	fmt.Fprintln(os.Stderr, "e2e:", err)
	return 1
}
