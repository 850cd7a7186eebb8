package config

import (
	"strings"
	"testing"
)

func TestGatewayMistakes(t *testing.T) {
	const on = "VKUBELET_GATEWAY=true"
	for _, tc := range []struct {
		want     string
		settings []string
	}{
		{"no effect without VKUBELET_GATEWAY=true", []string{"VKUBELET_GATEWAY_URL=gateway.example:10270"}},
		{"no effect without VKUBELET_GATEWAY=true", []string{"VKUBELET_GATEWAY=false", "VKUBELET_GATEWAY_EXPORTS=false"}},
		{"neither http:// nor a path", []string{on, "VKUBELET_GATEWAY_URL=http://gateway.example"}},
		{"neither http:// nor a path", []string{on, "VKUBELET_GATEWAY_URL=https://gateway.example/link"}},
		{"no namespace can have this name", []string{on, "VKUBELET_GATEWAY_NAMESPACE=a.b"}},
		{"do not run on this host", []string{on, "VKUBELET_PROVIDER=mock", "VKUBELET_GATEWAY_HOST_PODS=true"}},
		{"the LoadBalancer gate needs", []string{on, "VKUBELET_PROVIDER=process", "VKUBELET_GATEWAY_HOST_PODS=true", "VKUBELET_FEATURE_GATES=LoadBalancer=true"}},
		{"is set through VKUBELET_GATEWAY", []string{"VKUBELET_NODE_LABELS=virtual-kubelet.io/gateway=true"}},
	} {
		if got := mistakes(t, tc.settings...); len(got) != 1 || !strings.Contains(got[0], tc.want) {
			t.Errorf("%q: got %q, want one mistake with %q", tc.settings, got, tc.want)
		}
	}
}

func TestGatewayURLAsPeopleTypeIt(t *testing.T) {
	for typed, want := range map[string]string{
		"": "", "gateway.example:10270": "gateway.example:10270", "https://gateway.example/": "gateway.example:443", "https://[2001:db8::1]:1": "[2001:db8::1]:1",
	} {
		config, err := load(environ(t, "VKUBELET_GATEWAY=true", "VKUBELET_GATEWAY_URL="+typed))
		if got := config.GatewayLink().Address; got != want || err != nil {
			t.Errorf("%q: got %q, %v; want %q", typed, got, err, want)
		}
	}
}
