package mock

import (
	"context"

	"github.com/vkubelet/vkubelet/provider"
)

// Kind declares the mock provider.
func Kind() provider.Kind {
	return provider.Kind{
		Name:         "mock",
		Summary:      "runs nothing and reports each pod's lifecycle, for tests of the control plane",
		Capabilities: provider.Capabilities{Simulated: true, NoQueue: true, ManyNodes: true},
		Settings:     func() provider.Settings { return new(settings) },
		TrimPod:      Trim,
	}
}

// settings is empty, as pods' annotations steer the mock.
type settings struct{}

func (*settings) Open(ctx context.Context, host provider.Host) (provider.Provider, error) {
	return Open(ctx, host)
}
