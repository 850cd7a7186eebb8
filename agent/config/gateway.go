package config

import (
	"cmp"
	"net"

	"k8s.io/apimachinery/pkg/util/validation"

	"github.com/vkubelet/vkubelet/kube/gateway"
	"github.com/vkubelet/vkubelet/kube/gateway/link"
	"github.com/vkubelet/vkubelet/provider"
)

// checkGateway checks the settings of the agent's link to the gateway.
func (c *Config) checkGateway() {
	const url, namespace, hostPods = "VKUBELET_GATEWAY_URL", "VKUBELET_GATEWAY_NAMESPACE", "VKUBELET_GATEWAY_HOST_PODS"
	if address := c.GatewayURL.URL(); c.GatewayURL != "" && (address.Scheme != "https" || address.Path != "") {
		c.Loader.Refuse(url, "the link is TLS to a port, so it takes neither http:// nor a path")
	}
	if len(validation.IsDNS1123Label(c.GatewayNamespace)) > 0 {
		c.Loader.Refuse(namespace, "no namespace can have this name")
	}
	switch {
	case !c.GatewayHostPods || c.Provider == "":
	case !c.Kind.Capabilities.HostLocal:
		c.Loader.Refuse(hostPods, "it is for %s, and the %s provider's pods do not run on this host",
			c.providersThat(func(can provider.Capabilities) bool { return can.HostLocal }), c.Provider)
	case c.FeatureGates.LoadBalancer:
		c.Loader.Refuse(hostPods, "the LoadBalancer gate needs the pods' addresses, so turn one of the two off")
	}
	if c.Gateway || c.Loader.Failed("VKUBELET_GATEWAY") {
		return
	}
	for name, changed := range map[string]bool{
		url: c.GatewayURL != "", namespace: c.GatewayNamespace != gateway.DefaultNamespace, hostPods: c.GatewayHostPods,
		"VKUBELET_GATEWAY_KUBELET_API": !c.GatewayKubeletAPI, "VKUBELET_GATEWAY_EXPORTS": !c.GatewayExports,
	} {
		if changed && c.Loader.Given(name) {
			c.Loader.Refuse(name, "it has no effect without VKUBELET_GATEWAY=true")
		}
	}
}

// GatewayLink says how the agent finds the gateway.
func (c *Config) GatewayLink() link.Settings {
	settings := link.Settings{Namespace: c.GatewayNamespace}
	if address := c.GatewayURL.URL(); c.GatewayURL != "" {
		settings.Address = net.JoinHostPort(address.Hostname(), cmp.Or(address.Port(), "443"))
	}
	return settings
}

// ReachesExports reports whether the provider gets Host.Exports.
func (c *Config) ReachesExports() bool {
	return c.Gateway && c.GatewayExports && c.Kind.Capabilities.Remote()
}
