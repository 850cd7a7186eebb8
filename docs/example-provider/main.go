// Example-provider is a whole virtual kubelet with one provider of its own, which runs each
// container's command on this host. It isolates nothing: pods can do all that its user can.
package main

import (
	"context"
	"errors"
	"slices"

	v1 "k8s.io/api/core/v1"

	"github.com/vkubelet/vkubelet/agent/cli"
	"github.com/vkubelet/vkubelet/provider"
	"github.com/vkubelet/vkubelet/provider/podspec"
	"github.com/vkubelet/vkubelet/provider/supervisor"
	"github.com/vkubelet/vkubelet/provider/supervisor/keeper"
	"github.com/vkubelet/vkubelet/provider/supervisor/keeper/daemon"
	"github.com/vkubelet/vkubelet/provider/supervisor/keeperruntime"
)

func main() { cli.Main(kind()) }

func kind() provider.Kind {
	return provider.Kind{
		Name:         "command",
		Summary:      "runs each container's command on this host",
		Capabilities: provider.Capabilities{HostLocal: true, HostFiles: true, NoQueue: true},
		Settings:     func() provider.Settings { return &settings{} },
		// The keeper is this same program, and holds the containers while the agent is away.
		Commands: []provider.Command{daemon.Command()},
	}
}

// settings are read from the environment, and shown by the config command.
type settings struct {
	Path string `env:"VKUBELET_COMMAND_PATH" envDefault:"/usr/bin:/bin" doc:"PATH for a container that sets none."`
}

// Open returns the provider: a supervisor, which does all but launch the commands.
func (s *settings) Open(ctx context.Context, host provider.Host) (provider.Provider, error) {
	runner, err := keeperruntime.Open(host, supervisor.Options{})
	if err != nil {
		return nil, err
	}
	return supervisor.Open(ctx, host, supervisor.Config{
		Name: "command",
		Runtime: &commandRuntime{
			Runner:  runner,
			path:    s.Path,
			support: podspec.Supervised().With("containers.workingDir"),
		},
	})
}

// commandRuntime says what to launch. The Runner launches, signals and watches it.
type commandRuntime struct {
	*keeperruntime.Runner
	path    string
	support podspec.Support
}

// Check refuses, by name, each field of the pod that would otherwise be ignored.
func (r *commandRuntime) Check(pod *v1.Pod) error { return r.support.Check(pod) }

// CreateContainer is called for each start and restart of a container.
func (r *commandRuntime) CreateContainer(ctx context.Context, request supervisor.Request) (supervisor.Launch, error) {
	env, err := request.Env(ctx)
	if err != nil {
		return supervisor.Launch{}, err
	}
	if len(env.Command) == 0 {
		return supervisor.Launch{}, supervisor.ConfigError(errors.New("command is required, as no image is pulled"))
	}
	return r.Launch(request, keeper.Spec{
		Args:         slices.Concat(env.Command, env.Args),
		Env:          provider.WithDefaults(env.Environ(), "PATH="+r.path),
		Dir:          request.Spec.WorkingDir,
		Confidential: env.SecretCommand,
	}), nil
}
