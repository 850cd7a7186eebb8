package agent

import (
	"context"
	"net/netip"

	v1 "k8s.io/api/core/v1"

	"github.com/vkubelet/vkubelet/kube/gateway"
	"github.com/vkubelet/vkubelet/kube/gateway/link"
	"github.com/vkubelet/vkubelet/kube/node"
)

// prepareGateway makes the links of the Nodes with these options, which publish the key.
func (n *servedNode) prepareGateway(key *gateway.Key, nodes []node.Options) {
	config := n.agent.Config
	options := link.Options{Settings: config.GatewayLink(), Client: n.client, Key: key, KubeletAPI: config.GatewayKubeletAPI, Pods: n.pods}
	for _, member := range nodes {
		name := member.Name
		options.Nodes = append(options.Nodes, link.Node{
			Name: name, Advertise: func(at netip.AddrPort) { n.nodes.Advertise(name, at) }, Event: member.Event, Log: member.Log,
		})
	}
	n.gateway = link.NewGroup(options)
	if config.ReachesExports() {
		n.exports = link.NewExports(n.gateway, &n.agent.link)
	}
}

func (n *servedNode) serviceChanged(before, after *v1.Service) {
	if n.gateway != nil {
		n.gateway.ServiceChanged(before, after)
	}
	if n.exports != nil {
		n.exports.ServiceChanged(before, after)
	}
}

func (n *servedNode) registered(name string) {
	if n.gateway != nil {
		n.gateway.Registered(name)
	}
}

// gatewayAddress is the one that the serving certificate must name, if it is valid. The
// channel is closed when it may have changed.
func (n *servedNode) gatewayAddress() (netip.Addr, <-chan struct{}) {
	if n.gateway == nil || !n.agent.Config.GatewayKubeletAPI {
		return netip.Addr{}, nil
	}
	return n.gateway.Address()
}

// startLinks keeps the links up until stop is called. They outlast the agent's other
// parts, so that the kubelet API can tell its clients of a shutdown.
func (n *servedNode) startLinks() (stop func()) {
	ctx, stop := context.WithCancel(context.WithoutCancel(n.agent.running))
	if n.gateway != nil {
		n.agent.launch("link to the gateway", func(context.Context) error { return n.gateway.Run(ctx, n.agent.openedProvider()) })
	}
	return stop
}
