package cli_test

import (
	"context"

	"github.com/vkubelet/vkubelet/agent/cli"
	"github.com/vkubelet/vkubelet/provider"
	"github.com/vkubelet/vkubelet/provider/mock"
)

type settings struct {
	Region string `env:"VKUBELET_CLOUD_REGION" envDefault:"north" oneof:"north,south" doc:"Where pods run."`
}

func (s *settings) Open(ctx context.Context, host provider.Host) (provider.Provider, error) {
	host.Log.Info("opening the cloud", "region", s.Region)
	return mock.Open(ctx, host) // a real program returns its own provider.Provider
}

// This is the main function of a whole node agent, for one provider with one setting.
func ExampleMain() {
	cli.Main(provider.Kind{
		Name:     "cloud",
		Summary:  "runs pods in our cloud",
		Settings: func() provider.Settings { return new(settings) },
	})
}
