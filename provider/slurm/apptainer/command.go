package apptainer

import "github.com/vkubelet/vkubelet/provider"

const commandName = "slurm-launch"

// LaunchCommand is the hidden command that runs the steps of a container's start, and of an exec's.
func LaunchCommand() provider.Command {
	return provider.Command{Name: commandName, Run: func(args []string, _ func() (string, error)) int { return launch(args) }}
}
