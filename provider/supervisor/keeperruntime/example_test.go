package keeperruntime_test

import (
	"context"
	"slices"

	"github.com/vkubelet/vkubelet/provider"
	"github.com/vkubelet/vkubelet/provider/supervisor"
	"github.com/vkubelet/vkubelet/provider/supervisor/keeper"
	"github.com/vkubelet/vkubelet/provider/supervisor/keeper/daemon"
	"github.com/vkubelet/vkubelet/provider/supervisor/keeperruntime"
)

// niceRuntime runs each container's command on this host, at a low priority.
type niceRuntime struct{ *keeperruntime.Runner }

func (r niceRuntime) CreateContainer(ctx context.Context, request supervisor.Request) (supervisor.Launch, error) {
	env, err := request.Env(ctx)
	if err != nil {
		return supervisor.Launch{}, err
	}
	return r.Launch(request, keeper.Spec{
		Args: slices.Concat([]string{"nice", "--"}, env.Command, env.Args),
		Env:  provider.WithDefaults(env.Environ(), "PATH=/usr/bin:/bin"),
	}), nil
}

// settings gives the provider the supervisor's variables.
type settings struct{ supervisor.Options }

func (s *settings) Open(ctx context.Context, host provider.Host) (provider.Provider, error) {
	runner, err := keeperruntime.Open(host, s.Options)
	if err != nil {
		return nil, err
	}
	return supervisor.Open(ctx, host, supervisor.Config{Name: "nice", Runtime: niceRuntime{runner}, Options: s.Options})
}

// A provider whose containers outlive the agent. A program passes the Kind to cli.Main.
func Example() {
	_ = provider.Kind{
		Name:         "nice",
		Capabilities: provider.Capabilities{HostLocal: true, HostFiles: true},
		Settings:     func() provider.Settings { return &settings{} },
		Commands:     []provider.Command{daemon.Command()},
	}
}
