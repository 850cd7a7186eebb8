// Package container runs pods as OCI containers on this Linux host, through crun
// or runc, with no other daemon.
package container

import (
	"context"
	"os/signal"
	"syscall"

	"github.com/vkubelet/vkubelet/provider"
	"github.com/vkubelet/vkubelet/provider/supervisor/keeper/daemon"
)

// pauseCommand is the hidden command that calls runPause.
const pauseCommand = "pause"

// Kind declares the container provider.
func Kind() provider.Kind {
	return provider.Kind{
		Name:    "container",
		Summary: "runs OCI images on this Linux host, through crun or runc; needs root",
		Capabilities: provider.Capabilities{
			HostLocal: true, NoQueue: true, DaemonSetPods: true, VolumeClaims: true, Images: true, Routes: true, LoadBalancers: true,
			RuntimeClasses: true,
		},
		Settings: func() provider.Settings { return new(Settings) },
		Commands: []provider.Command{daemon.Command(), {Name: pauseCommand, Run: runPause}},
	}
}

// runPause is PID 1 of a pod's shared PID namespace. It returns on SIGTERM or SIGINT.
func runPause([]string, func() (string, error)) int {
	// The kernel then reaps the orphans that this process inherits.
	signal.Ignore(syscall.SIGCHLD)
	ctx, stop := signal.NotifyContext(context.Background(), syscall.SIGTERM, syscall.SIGINT)
	defer stop()
	<-ctx.Done()
	return 0
}
