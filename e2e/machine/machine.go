// Package machine runs a program on what looks like a machine of its own, ready to
// be a container node: namespaces that end with it, an address, and a registry.
package machine

import (
	"context"
	"fmt"
	"os"

	"github.com/vkubelet/vkubelet/e2e/registry"
	"github.com/vkubelet/vkubelet/e2e/tools"
	"github.com/vkubelet/vkubelet/provider/providertest/isolate"
)

const (
	// Link is a bridge that leads nowhere until a test gives it ports.
	Link = "eth0"
	// IP is the machine's address on it, in a /24.
	IP = "198.51.100.1"
)

// Install fetches what Run and a control plane need, since there is no way out
// from inside. modules is the folder of package tools.
func Install(modules string) error {
	if err := tools.UseRuntimes(context.Background(), os.Stderr); err != nil || isolate.Possible() != nil {
		return err
	}
	_, err := tools.Install(context.Background(), modules, os.Stderr)
	return err
}

// Run calls body inside, and returns its exit code. As with isolate.Run, whatever
// precedes the call happens several times.
func Run(body func(*registry.Registry) int) int {
	return isolate.Run(func() int {
		if err := addLink(); err != nil {
			fmt.Fprintln(os.Stderr, "making the machine's link:", err)
			return 1
		}
		return body(registry.Start())
	})
}

// AgentEnv makes an agent a container node with a bridge. It evicts nothing, since
// the host's own disk may be nearly full.
func AgentEnv() []string {
	return []string{
		"PATH=" + os.Getenv("PATH"),
		"VKUBELET_PROVIDER=container",
		"VKUBELET_NODE_IP=" + IP,
		"VKUBELET_LISTEN_ADDRESS=0.0.0.0",
		"VKUBELET_POD_NETWORK=bridge",
		"VKUBELET_CNI_BIN_DIR=" + os.Getenv("CNI_PATH"),
		"VKUBELET_EVICTION_DISK=0",
		"VKUBELET_EVICTION_MEMORY=0",
	}
}
