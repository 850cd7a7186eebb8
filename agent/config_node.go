package agent

import (
	"crypto/sha256"
	"encoding/hex"
	"errors"
	"fmt"
	"maps"
	"net/netip"
	"os"
	"strconv"
	"strings"

	v1 "k8s.io/api/core/v1"
	"k8s.io/apimachinery/pkg/api/resource"
	"k8s.io/apimachinery/pkg/util/validation"

	"github.com/vkubelet/vkubelet/kube/node"
)

func (l *loader) checkNode() {
	c := &l.config
	switch {
	case c.NodeName != "":
	case c.Provider.onHost():
		var err error
		if c.NodeName, err = os.Hostname(); err != nil {
			l.refuse("VKUBELET_NODE_NAME", "the host's name is unknown: %w", err)
		}
	default:
		c.NodeName = "virtual-kubelet"
	}
	c.NodeName = strings.ToLower(c.NodeName)
	// The name is also the value of the hostname label.
	if len(validation.IsDNS1123Subdomain(c.NodeName)) > 0 || len(c.NodeName) > validation.LabelValueMaxLength {
		l.refuse("VKUBELET_NODE_NAME", "%s cannot name a Node", show(c.NodeName))
	}

	if c.NodeCount > 1 {
		l.checkNodeCount()
	}

	l.checkNodeIPs()
	if len(validation.IsQualifiedName(c.TaintKey)) > 0 && l.setting("VKUBELET_TAINT_KEY").value != "" {
		l.refuse("VKUBELET_TAINT_KEY", "not a valid key")
	}
	if c.TaintValue == "" {
		c.TaintValue = LabelValue(c.Provider)
	}

	if _, ok := c.NodeLabels[v1.LabelOSStable]; ok {
		l.refuse("VKUBELET_NODE_LABELS", "%s is set through VKUBELET_OS", v1.LabelOSStable)
	}
	for key, value := range c.topologyLabels() {
		if other, ok := c.NodeLabels[key]; ok && other != value {
			l.refuse("VKUBELET_NODE_LABELS", "another variable already sets %s to %q", key, value)
		}
	}
}

func (l *loader) checkNodeIPs() {
	const first, second = "VKUBELET_NODE_IP", "VKUBELET_NODE_SECOND_IP"
	c := &l.config
	for variable, ip := range map[string]*netip.Addr{first: &c.NodeIP, second: &c.NodeSecondIP} {
		if *ip = ip.Unmap(); ip.IsUnspecified() || ip.IsMulticast() || ip.Zone() != "" {
			l.refuse(variable, "the API server cannot connect to this address")
		}
	}
	if s := l.setting(first); strings.Contains(s.value, ",") {
		s.problem = errors.New("it takes one address, and " + second + " the other family's")
	}
	switch {
	case !c.NodeSecondIP.IsValid() || l.failed(first):
	case !c.NodeIP.IsValid():
		l.refuse(first, "%s needs it", second)
	case c.NodeIP.Is4() == c.NodeSecondIP.Is4():
		l.refuse(second, "it is of the same family as %s", first)
	}
}

func (l *loader) checkNodeCount() {
	const variable = "VKUBELET_NODE_COUNT"
	switch c := &l.config; {
	case c.Provider != Mock && c.Provider != "":
		l.refuse(variable, "only the mock provider serves more than one Node")
	case c.ProviderID != "":
		l.refuse(variable, "VKUBELET_PROVIDER_ID can identify only one Node")
	case c.Token != "" || c.BootstrapKubeconfig != "" || c.ServingCertCSR:
		l.refuse(variable, "a certificate from a CSR is for one Node, so use KUBECONFIG and no VKUBELET_SERVING_CERT_CSR")
	case len(c.NodeName)+len("-"+strconv.Itoa(c.NodeCount-1)) > validation.LabelValueMaxLength:
		l.refuse("VKUBELET_NODE_NAME", "it leaves no room for the number that %s adds", variable)
	}
}

func (c *Config) topologyLabels() map[string]string {
	labels := map[string]string{}
	for key, value := range map[string]LabelValue{
		v1.LabelTopologyZone: c.Zone, v1.LabelTopologyRegion: c.Region, v1.LabelInstanceTypeStable: c.InstanceType,
	} {
		if value != "" {
			labels[key] = string(value)
		}
	}
	return labels
}

func (c *Config) nodeNames() []string {
	if c.NodeCount <= 1 {
		return []string{c.NodeName}
	}
	names := make([]string, c.NodeCount)
	for i := range names {
		names[i] = c.NodeName + "-" + strconv.Itoa(i)
	}
	return names
}

// nodeIPs returns the Node's addresses, given its first.
func (c *Config) nodeIPs(first netip.Addr) []netip.Addr {
	if c.NodeSecondIP.IsValid() {
		return []netip.Addr{first, c.NodeSecondIP}
	}
	return []netip.Addr{first}
}

// agentID takes in the address and the path, so that a copy of the state
// directory, as in a cloned machine, is another agent. The agents of one election
// are one to the Node, as the Lease keeps them apart.
func (c *Config) agentID(stateID string, ip netip.Addr) string {
	identity := sha256.Sum256(fmt.Appendln(nil, stateID, ip, c.StateDir))
	if c.LeaderElect {
		identity = sha256.Sum256(fmt.Appendln(nil, c.Provider, c.LeaderNamespace, c.leaderLease()))
	}
	return hex.EncodeToString(identity[:16])
}

func (c *Config) nodeSettings() node.Settings {
	labels := c.topologyLabels()
	if !c.Provider.onHost() {
		// Nothing answers on the node's NodePorts, so a cloud's load balancer must leave it out.
		labels[v1.LabelNodeExcludeBalancers] = "true"
	}
	maps.Copy(labels, c.NodeLabels)
	maps.Copy(labels, c.balancerLabels())

	capacity := v1.ResourceList{}
	maps.Copy(capacity, c.ExtendedResources)
	for name, quantity := range map[v1.ResourceName]*resource.Quantity{
		v1.ResourceCPU:    resource.NewMilliQuantity(int64(c.CPU), resource.DecimalSI),
		v1.ResourceMemory: resource.NewQuantity(int64(c.Memory), resource.BinarySI),
		v1.ResourcePods:   resource.NewQuantity(int64(c.Pods), resource.DecimalSI),
	} {
		if !quantity.IsZero() {
			capacity[name] = *quantity
		}
	}
	return node.Settings{
		Name:       c.NodeName,
		Provider:   string(c.Provider),
		ProviderID: c.ProviderID,
		IP:         c.NodeIP,
		SecondIP:   c.NodeSecondIP,
		Labels:     labels,
		OS:         c.OS,
		Capacity:   capacity,
		Taint:      v1.Taint{Key: c.TaintKey, Value: string(c.TaintValue), Effect: c.TaintEffect},
		Untainted:  c.DisableTaint,
	}
}
