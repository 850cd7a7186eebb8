package slurm

import (
	"github.com/vkubelet/vkubelet/provider"
	"github.com/vkubelet/vkubelet/provider/slurm/job"
)

// Kind declares the slurm provider.
func Kind() provider.Kind {
	return provider.Kind{
		Name:         "slurm",
		Summary:      "runs each pod as a batch job of Slurm, under Apptainer",
		Capabilities: provider.Capabilities{NeedsClusterID: true},
		Settings:     func() provider.Settings { return new(Settings) },
		Commands:     append(job.Commands(), trialCommand()),
	}
}
