//go:build linux

package network

import (
	"encoding/json"
	"errors"
	"fmt"
	"math"
	"net/netip"
)

const (
	// BridgeName is the name of the bridge's link.
	BridgeName    = "vkubelet0"
	bridgeNetwork = "vkubelet-bridge"
	// bridgeCNIVersion is known to every release of the plugins that distributions ship.
	bridgeCNIVersion = "0.4.0"
)

type bridgePlugin struct {
	Type        string    `json:"type"`
	Bridge      string    `json:"bridge"`
	IsGateway   bool      `json:"isGateway"`
	HairpinMode bool      `json:"hairpinMode"`
	MTU         int       `json:"mtu"`
	IPAM        hostLocal `json:"ipam"`
}

type hostLocal struct {
	Type    string           `json:"type"`
	DataDir string           `json:"dataDir"`
	Ranges  [][]addressRange `json:"ranges"`
	Routes  []ipamRoute      `json:"routes"`
}

type addressRange struct {
	Subnet netip.Prefix `json:"subnet"`
}

type ipamRoute struct {
	Dst string `json:"dst"`
}

// bridgeConfig has only the plugins that the pod needs, since each costs a process.
// It leaves masquerading to one rule for the node: the plugin's takes several iptables runs a pod.
func bridgeConfig(cidrs []netip.Prefix, mtu int, dataDir string, args pluginArgs) (cniConfig, error) {
	ipam := hostLocal{Type: "host-local", DataDir: dataDir}
	for _, cidr := range cidrs {
		ipam.Ranges = append(ipam.Ranges, []addressRange{{cidr}})
		ipam.Routes = append(ipam.Routes, ipamRoute{familyOf(cidr).everywhere})
	}
	first, err := json.Marshal(bridgePlugin{Type: "bridge", Bridge: BridgeName, IsGateway: true, HairpinMode: true, MTU: mtu, IPAM: ipam})
	conf := cniConfig{CNIVersion: bridgeCNIVersion, Name: bridgeNetwork, Plugins: []json.RawMessage{first}}
	if len(args.Ports) > 0 {
		conf.Plugins = append(conf.Plugins, json.RawMessage(`{"type":"portmap","capabilities":{"portMappings":true}}`))
	}
	if args.Bandwidth != (bandwidth{}) {
		conf.Plugins = append(conf.Plugins, json.RawMessage(`{"type":"bandwidth","capabilities":{"bandwidth":true}}`))
	}
	return conf, err
}

// podAddresses is how many pods fit. Each takes an address of every range.
func podAddresses(cidrs []netip.Prefix) int {
	fewest := math.MaxInt32
	for _, cidr := range cidrs {
		taken := 2 // by the network and the gateway
		if cidr.Addr().Is4() {
			taken++ // by broadcast
		}
		fewest = min(fewest, 1<<min(cidr.Addr().BitLen()-cidr.Bits(), 30)-taken)
	}
	return fewest
}

// ParsePodCIDRs returns the Node's ranges, or says why a bridge cannot use them.
func ParsePodCIDRs(texts []string) ([]netip.Prefix, error) {
	if len(texts) == 0 {
		return nil, errors.New("the Node has no pod CIDR, which VKUBELET_POD_NETWORK=bridge needs: " +
			"run kube-controller-manager with --allocate-node-cidrs and --cluster-cidr (kubeadm: --pod-network-cidr), " +
			`or give it an unused range: kubectl patch node NAME -p '{"spec":{"podCIDR":"10.244.9.0/24"}}'`)
	}
	var cidrs []netip.Prefix
	for _, text := range texts {
		cidr, err := netip.ParsePrefix(text)
		if err != nil {
			return nil, fmt.Errorf("the Node's pod CIDR is not valid: %w", err)
		}
		if cidr.Addr().BitLen()-cidr.Bits() < 2 {
			return nil, fmt.Errorf("the Node's pod CIDR %s is too small for a gateway and a pod", cidr)
		}
		cidrs = append(cidrs, cidr.Masked())
	}
	return cidrs, nil
}
