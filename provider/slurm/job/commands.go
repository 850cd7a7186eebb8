//go:build linux

package job

import (
	"github.com/vkubelet/vkubelet/provider"
	"github.com/vkubelet/vkubelet/provider/slurm/apptainer"
)

const podCommand = "slurm-pod"

// A job exits with 0 only if its pod has succeeded.
const (
	exitFailed = 1
	// exitUnreported is that of a pod process which leaves the final Report to the batch step, as a panic does.
	exitUnreported = 2
)

// Commands are the hidden commands of a job's two processes, and of its containers' launcher.
func Commands() []provider.Command {
	return []provider.Command{
		{Name: batchCommand, Run: func(args []string, _ func() (string, error)) int { return runBatchStep(args) }},
		{Name: podCommand, Run: func(args []string, _ func() (string, error)) int { return runPodProcess(args) }},
		apptainer.LaunchCommand(),
	}
}
