// Package upgrade has each released binary start pods, and today's take them over.
//
// Run it with `make test-upgrade`. Without root it tries only the process provider.
package upgrade

import (
	"context"
	"errors"
	"fmt"
	"os"
	"testing"

	"github.com/vkubelet/vkubelet/e2e/harness"
	"github.com/vkubelet/vkubelet/e2e/machine"
	"github.com/vkubelet/vkubelet/e2e/registry"
	"github.com/vkubelet/vkubelet/e2e/tools"
)

// setup is filled in once, by TestMain.
var setup struct {
	// binaries has each release's path, by commit.
	binaries map[string]string
	// busybox is an image's name, and empty unless the run has a machine of its own.
	busybox string
}

func TestMain(m *testing.M) {
	var err error
	if setup.binaries, err = tools.InstallReleases(context.Background(), "../tools", os.Stderr); errors.Is(err, tools.ErrNoHistory) {
		os.Exit(tools.SkipTests("the upgrade tests", err))
	} else if err != nil {
		os.Exit(fail(err))
	}
	if err := machine.Install("../tools"); err != nil {
		os.Exit(fail(err))
	}
	if why := tools.CheckContainerTests(); why != nil {
		if code := tools.Skip(why); code != 0 {
			os.Exit(code)
		}
		os.Exit(harness.Main(m, harness.Options{Module: ".."}))
	}
	os.Exit(machine.Run(func(r *registry.Registry) int {
		if setup.busybox, err = r.PushBusybox(registry.Config{}); err != nil {
			return fail(err)
		}
		return harness.Main(m, harness.Options{Module: "..", IP: machine.IP})
	}))
}

func ownMachine() bool { return setup.busybox != "" }

func fail(err error) int {
	fmt.Fprintln(os.Stderr, "upgrade:", err)
	return 1
}
