package config

import (
	"strings"
	"testing"
)

func TestFeatureGatesAsPeopleTypeThem(t *testing.T) {
	for typed, want := range map[string]FeatureGates{
		"":            {},
		"Routes=true": {Routes: true},
		"Routes=true,LoadBalancer=true,Admission=true":           {true, true, true},
		` "loadbalancer = Yes, ADMISSION=1 ,Routes=off,"` + "\r": {LoadBalancer: true, Admission: true},
		"Admission=true,admission=on":                            {Admission: true},
	} {
		config, err := load(environ(t, "VKUBELET_PROVIDER=container", "VKUBELET_POD_NETWORK=bridge", "VKUBELET_FEATURE_GATES="+typed))
		if err != nil {
			t.Errorf("%q: %v", typed, err)
			continue
		}
		var again FeatureGates
		if err := again.UnmarshalText([]byte(config.FeatureGates.String())); err != nil || config.FeatureGates != want || again != want {
			t.Errorf("%q: got %s, and from that %s, %v; want %s", typed, config.FeatureGates, again, err, want)
		}
	}
}

func TestGateAndAddressMistakes(t *testing.T) {
	const gates = "VKUBELET_FEATURE_GATES="
	for _, tc := range []struct {
		want     string
		settings []string
	}{
		{"there is no gate named Route", []string{gates + "Route=true"}},
		{"there is no gate named Ingress", []string{gates + "Admission=true,Ingress=false"}},
		{`"Admission" has no equals sign`, []string{gates + "Admission"}},
		{"neither true nor false", []string{gates + "Admission=true LoadBalancer=true"}},
		{"has two values", []string{gates + "Admission=true,admission=false"}},
		{"Routes is for the container provider", []string{"VKUBELET_PROVIDER=process", gates + "Routes=true"}},
		{"needs VKUBELET_POD_NETWORK=bridge", []string{"VKUBELET_PROVIDER=container", gates + "Routes=true"}},
		{"the mock provider has no address", []string{"VKUBELET_PROVIDER=mock", gates + "LoadBalancer=true"}},
		{"the plugin provider has no address", []string{"VKUBELET_PROVIDER=plugin", "VKUBELET_PLUGIN_URL=unix:///p", gates + "LoadBalancer=true"}},
		{"KUBELET_PORT is the same port", []string{gates + "Admission=true", "KUBELET_PORT=10260"}},
		{"(127.0.0.1:10255) has the same port", []string{gates + "Admission=true", "VKUBELET_ADMISSION_PORT=10255"}},
		{"VKUBELET_NODE_SECOND_IP the other family's", []string{"VKUBELET_NODE_IP=192.0.2.1,2001:db8::1"}},
		{"VKUBELET_NODE_SECOND_IP needs it", []string{"VKUBELET_NODE_SECOND_IP=2001:db8::1"}},
		{"of the same family", []string{"VKUBELET_NODE_IP=192.0.2.1", "VKUBELET_NODE_SECOND_IP=::ffff:192.0.2.2"}},
		{"cannot connect", []string{"VKUBELET_NODE_IP=192.0.2.1", "VKUBELET_NODE_SECOND_IP=::"}},
	} {
		if got := mistakes(t, tc.settings...); len(got) != 1 || !strings.Contains(got[0], tc.want) {
			t.Errorf("%q: got %q, want one mistake with %q", tc.settings, got, tc.want)
		}
	}
}
