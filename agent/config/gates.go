package config

import (
	"fmt"
	"strings"

	"github.com/vkubelet/vkubelet/provider"
	"github.com/vkubelet/vkubelet/provider/setting"
)

// The variables of the feature gates, for messages.
const (
	GatesVariable         = "VKUBELET_FEATURE_GATES"
	AdmissionPortVariable = "VKUBELET_ADMISSION_PORT"
)

// FeatureGates turn on the controllers that the agent runs for the whole cluster.
type FeatureGates struct {
	Routes, LoadBalancer, Admission bool
}

// UnmarshalText implements encoding.TextUnmarshaler.
func (g *FeatureGates) UnmarshalText(text []byte) error {
	var gates FeatureGates
	known := map[string]*bool{"routes": &gates.Routes, "loadbalancer": &gates.LoadBalancer, "admission": &gates.Admission}
	given := map[*bool]bool{}
	_, err := setting.ParsePairs(string(text), func(name, value string) error {
		gate := known[strings.ToLower(name)]
		on, err := setting.ParseBool(value)
		switch {
		case gate == nil:
			return fmt.Errorf("there is no gate named %s", name)
		case err != nil:
			return fmt.Errorf("the value %q of %s is %w", value, name, err)
		case given[gate] && *gate != on:
			return fmt.Errorf("%s has two values", name)
		}
		*gate = on
		given[gate] = true
		return nil
	})
	if err == nil {
		*g = gates
	}
	return err
}

func (g FeatureGates) String() string {
	return fmt.Sprintf("Routes=%t,LoadBalancer=%t,Admission=%t", g.Routes, g.LoadBalancer, g.Admission)
}

// checkGates refuses a gate that the provider cannot serve.
func (c *Config) checkGates() {
	switch {
	case c.Provider == "":
	case c.FeatureGates.Routes && !c.Kind.Capabilities.Routes:
		c.Loader.Refuse(GatesVariable, "Routes is for %s, and the %s provider has no pod network on this host, so turn that gate off",
			c.providersThat(func(can provider.Capabilities) bool { return can.Routes }), c.Provider)
	case c.FeatureGates.LoadBalancer && !c.Kind.Capabilities.LoadBalancers:
		c.Loader.Refuse(GatesVariable, "LoadBalancer is for %s, and the %s provider has no address that leads to its pods, so turn that gate off",
			c.providersThat(func(can provider.Capabilities) bool { return can.LoadBalancers }), c.Provider)
	}
}
