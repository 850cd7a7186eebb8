// Package container runs pods as OCI containers on this Linux host, through crun
// or runc, with no other daemon.
package container

import (
	"github.com/vkubelet/vkubelet/provider"
	"github.com/vkubelet/vkubelet/provider/supervisor/keeper/daemon"
)

// pauseCommand is the hidden command that runs Pause.
const pauseCommand = "pause"

// Kind declares the container provider.
func Kind() provider.Kind {
	return provider.Kind{
		Name:    "container",
		Summary: "runs OCI images on this Linux host, through crun or runc; needs root",
		Capabilities: provider.Capabilities{
			HostLocal: true, NoQueue: true, DaemonSetPods: true, VolumeClaims: true, Routes: true, LoadBalancers: true,
		},
		Settings: func() provider.Settings { return new(Settings) },
		Commands: []provider.Command{
			daemon.Command(),
			{Name: pauseCommand, Run: func([]string, func() (string, error)) int { Pause(); return 0 }},
		},
	}
}
