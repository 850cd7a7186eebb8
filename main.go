// Vkubelet joins a Kubernetes cluster as a Node, and runs the pods that are
// scheduled to it on a provider.
package main

import (
	"github.com/vkubelet/vkubelet/agent/cli"
	"github.com/vkubelet/vkubelet/provider"
	"github.com/vkubelet/vkubelet/provider/cluster"
	"github.com/vkubelet/vkubelet/provider/container"
	"github.com/vkubelet/vkubelet/provider/mock"
	"github.com/vkubelet/vkubelet/provider/plugin"
	"github.com/vkubelet/vkubelet/provider/process"
	"github.com/vkubelet/vkubelet/provider/slurm"
)

// version is set by the linker: -X main.version=v1.2.3.
var version string

func program() cli.Program {
	return cli.Program{
		Name:    "vkubelet",
		Version: version,
		Kinds: []provider.Kind{
			container.Kind(),
			process.Kind(),
			cluster.Kind(),
			slurm.Kind(),
			plugin.Kind(),
			mock.Kind(),
		},
	}
}

func main() { program().Main() }
