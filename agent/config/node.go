package config

import (
	"crypto/sha256"
	"encoding/hex"
	"errors"
	"fmt"
	"maps"
	"net/netip"
	"os"
	"runtime"
	"slices"
	"strconv"
	"strings"

	v1 "k8s.io/api/core/v1"
	"k8s.io/apimachinery/pkg/api/resource"
	"k8s.io/apimachinery/pkg/util/validation"

	"github.com/vkubelet/vkubelet/kube/balancer"
	"github.com/vkubelet/vkubelet/kube/gateway"
	"github.com/vkubelet/vkubelet/kube/node"
	"github.com/vkubelet/vkubelet/provider"
	"github.com/vkubelet/vkubelet/provider/setting"
)

func (c *Config) checkNode() {
	switch {
	case c.NodeName != "":
	case c.Kind.Capabilities.HostLocal:
		var err error
		if c.NodeName, err = os.Hostname(); err != nil {
			c.Loader.Refuse("VKUBELET_NODE_NAME", "the host's name is unknown: %w", err)
		}
	default:
		c.NodeName = "virtual-kubelet"
	}
	c.NodeName = strings.ToLower(c.NodeName)
	// The name is also the value of the hostname label.
	if len(validation.IsDNS1123Subdomain(c.NodeName)) > 0 || len(c.NodeName) > validation.LabelValueMaxLength {
		c.Loader.Refuse("VKUBELET_NODE_NAME", "%s cannot name a Node", setting.Quote(c.NodeName))
	}

	if c.NodeCount > 1 {
		c.checkNodeCount()
	}

	if c.Kind.Capabilities.HostLocal && c.OS != "" && c.OS != runtime.GOOS {
		c.Loader.Refuse("VKUBELET_OS", "the %s provider runs pods on this host, so it accepts only %s", c.Provider, runtime.GOOS)
	}
	c.checkNodeIPs()
	if len(validation.IsQualifiedName(c.TaintKey)) > 0 && c.Loader.Given("VKUBELET_TAINT_KEY") {
		c.Loader.Refuse("VKUBELET_TAINT_KEY", "not a valid key")
	}
	if c.TaintValue == "" {
		c.TaintValue = setting.LabelValue(c.Provider)
	}

	if _, ok := c.NodeLabels[v1.LabelOSStable]; ok {
		c.Loader.Refuse("VKUBELET_NODE_LABELS", "%s is set through VKUBELET_OS", v1.LabelOSStable)
	}
	if _, ok := c.NodeLabels[gateway.NodeLabel]; ok {
		c.Loader.Refuse("VKUBELET_NODE_LABELS", "%s is set through VKUBELET_GATEWAY", gateway.NodeLabel)
	}
	for key, value := range c.topologyLabels() {
		if other, ok := c.NodeLabels[key]; ok && other != value {
			c.Loader.Refuse("VKUBELET_NODE_LABELS", "another variable already sets %s to %q", key, value)
		}
	}
}

func (c *Config) checkNodeIPs() {
	const first, second = "VKUBELET_NODE_IP", "VKUBELET_NODE_SECOND_IP"
	for variable, ip := range map[string]*netip.Addr{first: &c.NodeIP, second: &c.NodeSecondIP} {
		if *ip = ip.Unmap(); ip.IsUnspecified() || ip.IsMulticast() || ip.Zone() != "" {
			c.Loader.Refuse(variable, "the API server cannot connect to this address")
		}
	}
	if v := c.Loader.Variable(first); strings.Contains(v.Given, ",") {
		v.Problem = errors.New("it takes one address, and " + second + " the other family's")
	}
	switch {
	case !c.NodeSecondIP.IsValid() || c.Loader.Failed(first):
	case !c.NodeIP.IsValid():
		c.Loader.Refuse(first, "%s needs it", second)
	case c.NodeIP.Is4() == c.NodeSecondIP.Is4():
		c.Loader.Refuse(second, "it is of the same family as %s", first)
	}
}

func (c *Config) checkNodeCount() {
	const variable = "VKUBELET_NODE_COUNT"
	switch {
	case !c.Kind.Capabilities.ManyNodes && c.Provider != "":
		c.Loader.Refuse(variable, "only %s serves more than one Node", c.providersThat(func(can provider.Capabilities) bool { return can.ManyNodes }))
	case c.ProviderID != "":
		c.Loader.Refuse(variable, "VKUBELET_PROVIDER_ID can identify only one Node")
	case c.Token != "" || c.BootstrapKubeconfig != "" || c.ServingCertCSR:
		c.Loader.Refuse(variable, "a certificate from a CSR is for one Node, so use KUBECONFIG and no VKUBELET_SERVING_CERT_CSR")
	case len(c.NodeName)+len("-"+strconv.Itoa(c.NodeCount-1)) > validation.LabelValueMaxLength:
		c.Loader.Refuse("VKUBELET_NODE_NAME", "it leaves no room for the number that %s adds", variable)
	}
}

func (c *Config) topologyLabels() map[string]string {
	labels := map[string]string{
		v1.LabelTopologyZone: string(c.Zone), v1.LabelTopologyRegion: string(c.Region), v1.LabelInstanceTypeStable: string(c.InstanceType),
	}
	maps.DeleteFunc(labels, func(_, value string) bool { return value == "" })
	return labels
}

// NodeNames returns the names of the Nodes that the agent serves.
func (c *Config) NodeNames() []string {
	if c.NodeCount <= 1 {
		return []string{c.NodeName}
	}
	names := make([]string, c.NodeCount)
	for i := range names {
		names[i] = c.NodeName + "-" + strconv.Itoa(i)
	}
	return names
}

// NodeIPs returns the Node's addresses, given its first.
func (c *Config) NodeIPs(first netip.Addr) []netip.Addr {
	if c.NodeSecondIP.IsValid() {
		return []netip.Addr{first, c.NodeSecondIP}
	}
	return []netip.Addr{first}
}

// AgentID identifies this agent on the Node. It depends on the address and the path, so
// that a copy of the state directory, as in a cloned machine, is another agent. The
// agents of one election share an ID, because the Lease lets only one of them act.
func (c *Config) AgentID(stateID string, ip netip.Addr) string {
	identity := sha256.Sum256(fmt.Appendln(nil, stateID, ip, c.StateDir))
	if c.LeaderElect {
		identity = sha256.Sum256(fmt.Appendln(nil, c.Provider, c.LeaderNamespace, c.LeaderLease()))
	}
	return hex.EncodeToString(identity[:16])
}

// NodeSettings returns what the operator has said about the Node.
func (c *Config) NodeSettings() node.Settings {
	labels := c.topologyLabels()
	if !c.Kind.Capabilities.HostLocal {
		// Nothing answers on the node's NodePorts, so a cloud's load balancer must leave it out.
		labels[v1.LabelNodeExcludeBalancers] = "true"
	}
	maps.Copy(labels, c.NodeLabels)
	// With the gate off these labels are absent, which removes them from the Node.
	if c.FeatureGates.LoadBalancer {
		maps.Copy(labels, balancer.NodeLabels(!c.Kind.Capabilities.HostLocal, c.Namespace))
	}
	if c.Gateway {
		labels[gateway.NodeLabel] = "true"
	}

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
		Provider:   c.Provider,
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

// Resources are a Node's extended resources.
type Resources v1.ResourceList

// UnmarshalText implements encoding.TextUnmarshaler.
func (r *Resources) UnmarshalText(text []byte) error {
	*r = Resources{}
	_, err := setting.ParsePairs(string(text), func(name, value string) error {
		domain, _, qualified := strings.Cut(name, "/")
		if !qualified || strings.HasSuffix("."+domain, ".kubernetes.io") || strings.HasPrefix(name, v1.DefaultResourceRequestsPrefix) {
			return fmt.Errorf("%s is no extended resource, whose name has a domain outside kubernetes.io", name)
		}
		count, err := resource.ParseQuantity(value)
		if _, digitErr := strconv.Atoi(value[:min(1, len(value))]); err != nil || digitErr != nil || count.MilliValue()%1000 != 0 {
			return fmt.Errorf("the count %q of %s is not a whole number", value, name)
		}
		(*r)[v1.ResourceName(name)] = count
		return nil
	})
	return err
}

func (r Resources) String() string {
	var pairs []string
	for name, count := range r {
		pairs = append(pairs, fmt.Sprintf("%s=%d", name, count.Value()))
	}
	slices.Sort(pairs)
	return strings.Join(pairs, ",")
}
