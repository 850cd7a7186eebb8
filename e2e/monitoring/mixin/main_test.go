// Package mixin has a real Prometheus scrape a container node and a stock kubelet, as kube-prometheus-stack
// does, while both run the same pods. Queries of the kinds in kubernetes-mixin must then agree.
//
// Run it with `make test-monitoring`. It needs root, and runs in namespaces that end with the tests.
package mixin

import (
	"context"
	"fmt"
	"os"
	"testing"

	"github.com/vkubelet/vkubelet/e2e/harness"
	"github.com/vkubelet/vkubelet/e2e/machine"
	"github.com/vkubelet/vkubelet/e2e/registry"
	"github.com/vkubelet/vkubelet/e2e/tools"
)

// suite is set up once, by TestMain.
var suite struct {
	stock      tools.StockNode
	monitoring tools.Monitoring
	busybox    string
}

func TestMain(m *testing.M) {
	err := machine.Install("../../tools")
	if err != nil {
		os.Exit(fail(err))
	}
	if why := tools.CheckContainers("crun", "busybox"); why != nil {
		os.Exit(tools.Skip(why))
	}
	if suite.stock, err = tools.InstallStockNode(context.Background(), os.Stderr); err != nil {
		os.Exit(fail(err))
	}
	if suite.monitoring, err = tools.InstallPrometheus(context.Background(), os.Stderr); err != nil {
		os.Exit(fail(err))
	}
	os.Exit(machine.Run(func(images *registry.Registry) int {
		if suite.busybox, err = images.PushBusybox(registry.Config{Env: []string{"PATH=/bin"}, Cmd: []string{"sleep", "1000000"}}); err != nil {
			return fail(err)
		}
		return harness.Main(m, harness.Options{Module: "../..", IP: machine.IP})
	}))
}

func fail(err error) int {
	fmt.Fprintln(os.Stderr, "e2e:", err)
	return 1
}
