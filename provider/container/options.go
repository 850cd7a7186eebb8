// Package container runs pods as OCI containers on this Linux host, through crun
// or runc, with no other daemon.
package container

import (
	v1 "k8s.io/api/core/v1"

	"github.com/vkubelet/vkubelet/provider/container/dns"
	"github.com/vkubelet/vkubelet/provider/container/evict"
	"github.com/vkubelet/vkubelet/provider/container/image"
	"github.com/vkubelet/vkubelet/provider/container/network"
	"github.com/vkubelet/vkubelet/provider/supervisor"
)

// PauseCommand is the hidden command for which main calls Pause.
const PauseCommand = "pause"

// Options are the operator's settings.
type Options struct {
	// Runtime is the name or path of the OCI runtime; empty picks one that works.
	Runtime string
	// LogDir holds a folder for each pod. Links to the logs go in "containers" beside it.
	LogDir string
	// SeccompDir holds the profiles of type Localhost.
	SeccompDir string
	// UnsafeSysctls may be set by pods besides the safe ones. A final * matches any ending.
	UnsafeSysctls []string
	// Reserved is the CPU and memory that pods cannot have.
	Reserved v1.ResourceList
	// PodPIDs is the most processes and threads in a pod; zero means no limit.
	PodPIDs int64

	Images     image.Options
	Network    network.Options
	DNS        dns.Options
	Eviction   evict.Thresholds
	Supervisor supervisor.Options
}
