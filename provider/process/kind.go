package process

import (
	"github.com/vkubelet/vkubelet/provider"
	"github.com/vkubelet/vkubelet/provider/process/launch"
	"github.com/vkubelet/vkubelet/provider/supervisor/keeper/daemon"
)

// Kind declares the process provider.
func Kind() provider.Kind {
	return provider.Kind{
		Name:         "process",
		Summary:      "runs each container's command as a process on this host; needs no root on Linux",
		Capabilities: provider.Capabilities{HostLocal: true, HostFiles: true, NoQueue: true, LoadBalancers: true},
		Settings:     func() provider.Settings { return &Settings{Path: defaultPath()} },
		Commands: []provider.Command{
			daemon.Command(),
			{Name: launch.Command, Run: func(args []string, _ func() (string, error)) int { return launch.Main(args) }},
		},
	}
}
