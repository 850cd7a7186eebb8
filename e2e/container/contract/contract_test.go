// Package contract holds the container provider to the providers' contract, with a
// real runtime and registry and no control plane.
package contract

import (
	"context"
	"fmt"
	"os"
	"path/filepath"
	"testing"
	"time"

	"github.com/vkubelet/vkubelet/e2e/expect"
	"github.com/vkubelet/vkubelet/e2e/machine"
	"github.com/vkubelet/vkubelet/e2e/registry"
	"github.com/vkubelet/vkubelet/e2e/tools"
	"github.com/vkubelet/vkubelet/provider"
	"github.com/vkubelet/vkubelet/provider/container"
	"github.com/vkubelet/vkubelet/provider/container/network"
	"github.com/vkubelet/vkubelet/provider/providertest"
	"github.com/vkubelet/vkubelet/provider/setting"
	"github.com/vkubelet/vkubelet/provider/supervisor"
	"github.com/vkubelet/vkubelet/provider/supervisor/dns"
	"github.com/vkubelet/vkubelet/provider/supervisor/keeper/daemon"
)

// images is set up once, by TestMain.
var images *registry.Registry

func TestMain(m *testing.M) {
	if len(os.Args) > 1 && os.Args[1] == "keeper" {
		os.Exit(daemon.Main(os.Args[2:], nil))
	}
	if err := tools.UseRuntimes(context.Background(), os.Stderr); err != nil {
		fmt.Fprintln(os.Stderr, "e2e:", err)
		os.Exit(1)
	}
	if why := tools.CheckContainerTests(); why != nil {
		os.Exit(tools.Skip(why))
	}
	os.Exit(machine.Run(func(r *registry.Registry) int {
		images = r
		return m.Run()
	}))
}

func TestContract(t *testing.T) {
	busybox, err := images.PushBusybox(registry.Config{})
	expect.NoError(t, err)

	// Each rule has a state directory of its own, and the generated bridge serves only one.
	confDir := t.TempDir()
	expect.NoError(t, os.WriteFile(filepath.Join(confDir, "10-test.conflist"), fmt.Appendf(nil, `{"cniVersion": "1.0.0", "name": "test",
		"plugins": [{"type": "bridge", "isGateway": true, "ipam": {"type": "host-local", "subnet": %q, "dataDir": %q}}]}`,
		providertest.DefaultPodCIDR, t.TempDir()), 0o644))

	for _, runtime := range []string{"crun", "runc"} {
		t.Run(runtime, func(t *testing.T) {
			open := (&container.Settings{
				Runtime: runtime, LogDir: "/var/log/pods",
				Network:    network.Options{ConfDir: setting.Path(confDir), BinDirs: []string{os.Getenv("CNI_PATH")}},
				DNS:        dns.Options{ClusterDomain: "cluster.local"},
				Supervisor: supervisor.Options{LogMaxSize: 1 << 20, LogMaxFiles: 2, MaxBackOff: time.Minute},
			}).Open
			providertest.Run(t, withLastingState(open), providertest.Options{Image: busybox, Runs: true, Durable: true})
		})
	}
}

// withLastingState moves the state directory beside the one that each rule removes,
// since the provider keeps a tmpfs mounted in it. It ends with the namespaces.
func withLastingState(open provider.Open) provider.Open {
	return func(ctx context.Context, host provider.Host) (provider.Provider, error) {
		host.StateDir = filepath.Clean(host.StateDir) + "-state"
		if err := os.MkdirAll(host.StateDir, 0o711); err != nil {
			return nil, err
		}
		return open(ctx, host)
	}
}
