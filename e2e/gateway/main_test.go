// Package gateway drives the gateway and nodes behind NAT, on the networks of package gatewaysite.
// The API server verifies kubelets' certificates, and has its default order of addresses.
//
// Run it with `make test-gateway`; `make test` runs the tests that -short leaves.
// Tests that disturb the gateway are not parallel.
package gateway

import (
	"context"
	"errors"
	"flag"
	"fmt"
	"os"
	"os/exec"
	"testing"

	"github.com/vkubelet/vkubelet/e2e/gatewaysite"
	"github.com/vkubelet/vkubelet/e2e/harness"
	"github.com/vkubelet/vkubelet/e2e/machine"
	"github.com/vkubelet/vkubelet/e2e/metricsserver"
	"github.com/vkubelet/vkubelet/e2e/registry"
	"github.com/vkubelet/vkubelet/e2e/tools"
)

// These are set up once, by TestMain.
var (
	site    = &gatewaysite.Site{Module: "..", Strict: true}
	traefik string
	// metricsServer is empty unless it is asked for.
	metricsServer string
)

func TestMain(m *testing.M) {
	flag.BoolVar(&site.Stock, "stock", false, "run the gateway on a kubelet with containerd")
	withMetricsServer := flag.Bool("metrics-server", false, "run a real metrics-server, whose first build takes minutes")
	harness.ParseFlags()
	err := site.Install(context.Background())
	if errors.Is(err, exec.ErrNotFound) {
		os.Exit(tools.SkipTests("the gateway's tests", err))
	}
	if err != nil {
		os.Exit(fail(err))
	}
	if why := gatewaysite.Check(); why != nil {
		os.Exit(tools.Skip(why))
	}
	if !testing.Short() {
		if traefik, err = tools.InstallTraefik(context.Background(), os.Stderr); err != nil {
			os.Exit(fail(err))
		}
	}
	if *withMetricsServer {
		if metricsServer, err = tools.InstallMetricsServer(context.Background(), "../tools", os.Stderr); err != nil {
			os.Exit(fail(err))
		}
	}
	os.Exit(machine.Run(func(images *registry.Registry) int {
		// The machine's temporary folder ends with it.
		if site.APIServerFlags, err = metricsserver.APIServerFlags(os.TempDir()); err != nil {
			return fail(err)
		}
		return site.Main(m, images)
	}))
}

func fail(err error) int {
	fmt.Fprintln(os.Stderr, "e2e:", err)
	return 1
}

// long leaves a test out of `make test`.
func long(t *testing.T) {
	t.Helper()
	if testing.Short() {
		t.Skip("make test-gateway runs it")
	}
}
