// Package container drives the built binary as a container node, with a real control
// plane, registry, OCI runtime and CNI plugins, in namespaces that end with the tests.
//
// Run it with `make test-container`. Tests that look at the whole machine, or that use
// the generated bridge, are not parallel; only TestPods has the bridge afterwards.
package container

import (
	"context"
	"fmt"
	"os"
	"testing"

	oci "github.com/google/go-containerregistry/pkg/v1"

	"github.com/vkubelet/vkubelet/e2e/harness"
	"github.com/vkubelet/vkubelet/e2e/machine"
	"github.com/vkubelet/vkubelet/e2e/registry"
	"github.com/vkubelet/vkubelet/e2e/tools"
)

// images is set up once, by TestMain.
var images struct {
	*registry.Registry
	base    oci.Layer
	busybox string
}

func TestMain(m *testing.M) {
	if err := machine.Install("../tools"); err != nil {
		os.Exit(fail(err))
	}
	if why := tools.CheckContainerTests(); why != nil {
		os.Exit(tools.Skip(why))
	}
	// Nothing can be fetched from inside the machine.
	if harness.ParseFlags(); !testing.Short() {
		if _, err := tools.InstallDevicePlugin(context.Background(), "../tools", os.Stderr); err != nil {
			os.Exit(fail(err))
		}
	}
	os.Exit(machine.Run(func(r *registry.Registry) int {
		if err := pushBusybox(r); err != nil {
			return fail(err)
		}
		return harness.Main(m, harness.Options{Module: "..", IP: machine.IP})
	}))
}

func pushBusybox(r *registry.Registry) (err error) {
	images.Registry = r
	if images.base, err = registry.Busybox(); err != nil {
		return err
	}
	image, err := registry.Image(registry.Config{}, images.base)
	if err != nil {
		return err
	}
	images.busybox, err = r.Push("busybox:1", image)
	return err
}

func fail(err error) int {
	fmt.Fprintln(os.Stderr, "e2e:", err)
	return 1
}
