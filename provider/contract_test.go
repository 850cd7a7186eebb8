package provider_test

import (
	"testing"

	"github.com/vkubelet/vkubelet/provider"
	"github.com/vkubelet/vkubelet/provider/providertest"
)

func TestExampleKeepsTheContract(t *testing.T) {
	kind := provider.Kind{Settings: func() provider.Settings { return &settings{} }}
	providertest.Run(t, providertest.Opener(kind), providertest.Options{})
}
