package agent

import (
	"fmt"
	"strings"
)

// FeatureGates turn on the duties that the agent does for the whole cluster.
type FeatureGates struct {
	Routes, LoadBalancer, Admission bool
}

// UnmarshalText implements encoding.TextUnmarshaler.
func (g *FeatureGates) UnmarshalText(text []byte) error {
	var gates FeatureGates
	known := map[string]*bool{"routes": &gates.Routes, "loadbalancer": &gates.LoadBalancer, "admission": &gates.Admission}
	given := map[*bool]bool{}
	_, err := parsePairs(string(text), func(name, value string) error {
		gate := known[strings.ToLower(name)]
		on, err := parseBool(value)
		switch {
		case gate == nil:
			return fmt.Errorf("there is no gate named %s", name)
		case err != nil:
			return fmt.Errorf("the value %q of %s is %w", value, name, err)
		case given[gate] && *gate != on:
			return fmt.Errorf("%s has two values", name)
		}
		*gate, given[gate] = on, true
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

const gatesVariable = "VKUBELET_FEATURE_GATES"

// checkGates refuses a gate that the provider cannot serve.
func (l *loader) checkGates() {
	switch c := &l.config; {
	case c.Provider == "":
	case c.FeatureGates.Routes && c.Provider != Container:
		l.refuse(gatesVariable, "Routes is for the container provider, and the %s provider has no pod network on this host, so turn that gate off", c.Provider)
	case c.FeatureGates.Routes && c.PodNetwork != BridgeNetwork && !l.failed("VKUBELET_POD_NETWORK"):
		l.refuse(gatesVariable, "Routes needs VKUBELET_POD_NETWORK=bridge, as a network add-on keeps routes of its own")
	case c.FeatureGates.LoadBalancer && !c.Provider.onHost() && c.Provider != Cluster:
		l.refuse(gatesVariable, "LoadBalancer is for the container, process and cluster providers, and the %s provider has no address that leads to its pods, so turn that gate off", c.Provider)
	}
}
