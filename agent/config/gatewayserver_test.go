package config

import (
	"maps"
	"slices"
	"strings"
	"testing"

	"github.com/vkubelet/vkubelet/provider/setting"
)

func gatewayEnviron(changes map[string]string) map[string]string {
	environ := map[string]string{"VKUBELET_GATEWAY_POD_NAME": "gateway-1", "VKUBELET_GATEWAY_POD_IPS": "10.244.0.5,fd00::5"}
	maps.Copy(environ, changes)
	return environ
}

func TestGatewayServerMistakes(t *testing.T) {
	for _, c := range []struct{ variable, value, want string }{
		{"VKUBELET_GATEWAY_POD_NAME", "", "downward API"},
		{"VKUBELET_GATEWAY_POD_NAME", "Not a name", "no object can have"},
		{"VKUBELET_GATEWAY_POD_IPS", ",", "no address"},
		{"VKUBELET_GATEWAY_POD_IPS", "127.0.0.1", "cannot hold 127.0.0.1"},
		{"VKUBELET_GATEWAY_POD_IPS", "10.0.0.1,10.0.0.2", "one family"},
		{"VKUBELET_GATEWAY_ADDRESS", "0.0.0.0", "cannot advertise"},
		{"VKUBELET_GATEWAY_PORT", "tcp://10.96.0.9:10270", "enableServiceLinks"},
		{"VKUBELET_GATEWAY_PORT", "10255", "VKUBELET_METRICS_ADDR"},
		{"VKUBELET_GATEWAY_KUBELET_PORTS", "19999-11000", "ends before"},
		{"VKUBELET_GATEWAY_POD_PORTS", "19999-30000", "overlaps 11000-19999"},
		{"VKUBELET_GATEWAY_MAX_CONNECTIONS", "31", "too small"},
	} {
		g, _ := LoadGatewayServer(gatewayEnviron(map[string]string{c.variable: c.value}))
		// The other is that there are no credentials.
		mistakes := g.Loader.Mistakes()
		if len(mistakes) != 2 || !strings.HasPrefix(mistakes[0], c.variable) || !strings.Contains(mistakes[0], c.want) {
			t.Errorf("%s=%s gives %q, want %q", c.variable, c.value, mistakes, c.want)
		}
	}
}

func TestGatewayHealthKeepsOffLoopbackUnlessTold(t *testing.T) {
	for value, want := range map[string][]string{
		"": {"10.244.0.5:10255", "[fd00::5]:10255"}, "0.0.0.0:80": {"10.244.0.5:80", "[fd00::5]:80"}, "127.0.0.1:80": {"127.0.0.1:80"}, "off": nil,
	} {
		g, _ := LoadGatewayServer(gatewayEnviron(map[string]string{"VKUBELET_METRICS_ADDR": value}))
		if got := g.HealthAddresses(); !slices.Equal(got, want) {
			t.Errorf("%q gives %q, want %q", value, got, want)
		}
	}
}

func TestOnlyUnknownGatewayVariablesAreWarnedOf(t *testing.T) {
	environ := gatewayEnviron(map[string]string{"VKUBELET_GATEWAY_POD_PORT": "1"})
	gateway, _ := LoadGatewayServer(environ)
	agent := &Config{Loader: setting.NewLoader(environ), environ: environ}
	want := []UnknownVariable{{"VKUBELET_GATEWAY_POD_PORT", "VKUBELET_GATEWAY_POD_PORTS"}}
	if !slices.Equal(gateway.UnknownVariables(), want) || !slices.Equal(agent.UnknownVariables(), want) {
		t.Errorf("the gateway finds %v and the agent %v, want %v", gateway.UnknownVariables(), agent.UnknownVariables(), want)
	}
}
