package config

import (
	"fmt"
	"net"
	"net/netip"
	"strconv"
	"strings"
	"time"

	"k8s.io/apimachinery/pkg/util/validation"
	"k8s.io/client-go/tools/leaderelection"

	"github.com/vkubelet/vkubelet/kube/leader"
	"github.com/vkubelet/vkubelet/provider"
	"github.com/vkubelet/vkubelet/provider/setting"
)

func (c *Config) checkListeners() {
	c.ListenAddress = c.ListenAddress.Unmap()
	single := c.ListenAddress.IsValid() && !c.ListenAddress.IsUnspecified()
	if single && !c.NodeIP.IsValid() {
		c.NodeIP = c.ListenAddress.WithZone("")
	}

	host, port, _ := net.SplitHostPort(string(c.MetricsAddr))
	metricsIP, err := netip.ParseAddr(host)
	apart := single && err == nil && !metricsIP.IsUnspecified() && metricsIP != c.ListenAddress
	if c.KubeletPort != 0 && port == strconv.Itoa(c.KubeletPort) && !apart {
		c.Loader.Refuse("KUBELET_PORT", "VKUBELET_METRICS_ADDR (%s) has the same port", c.MetricsAddr)
	}
	switch {
	case !c.FeatureGates.Admission || c.AdmissionPort == 0:
	case c.AdmissionPort == c.KubeletPort:
		c.Loader.Refuse(AdmissionPortVariable, "KUBELET_PORT is the same port")
	case port == strconv.Itoa(c.AdmissionPort) && !apart:
		c.Loader.Refuse(AdmissionPortVariable, "VKUBELET_METRICS_ADDR (%s) has the same port", c.MetricsAddr)
	}
}

// ListenOn returns the address for a listener that the API server connects to.
func (c *Config) ListenOn(port int) string {
	var host string
	if c.ListenAddress.IsValid() {
		host = c.ListenAddress.String()
	}
	return net.JoinHostPort(host, strconv.Itoa(port))
}

// checkPodAccess checks which pods are served, and how they find the API server.
func (c *Config) checkPodAccess() {
	if c.Namespace != "" && len(validation.IsDNS1123Label(c.Namespace)) > 0 {
		c.Loader.Refuse("VKUBELET_NAMESPACE", "no namespace can have this name")
	}
	inCluster := c.Server == "" && len(c.Kubeconfig) == 0 && c.Joining == nil && c.Credentials != nil
	if c.Provider != "" && c.Kind.Capabilities.Remote() && c.PodAPIServer == "" && inCluster {
		c.Loader.Refuse("VKUBELET_POD_API_SERVER", "the agent knows the API server only by its Service address, which leads elsewhere or nowhere from where the pods run")
	}
}

func (c *Config) checkElection() {
	if !c.LeaderElect {
		return
	}
	if c.Kind.Capabilities.HostLocal {
		c.Loader.Refuse("VKUBELET_LEADER_ELECT", "the %s provider's pods live on this host, where a standby on another could not adopt them", c.Provider)
	}
	if len(validation.IsDNS1123Label(c.LeaderNamespace)) > 0 {
		c.Loader.Refuse("VKUBELET_LEADER_NAMESPACE", "no namespace can have this name")
	}
	timings := c.LeaderTimings()
	switch {
	case c.Loader.Failed("VKUBELET_LEADER_LEASE_DURATION") || c.Loader.Failed("VKUBELET_LEADER_RENEW_DEADLINE") || c.Loader.Failed("VKUBELET_LEADER_RETRY_PERIOD"):
	case timings.LeaseDuration%time.Second != 0:
		c.Loader.Refuse("VKUBELET_LEADER_LEASE_DURATION", "a Lease counts whole seconds")
	case timings.RenewDeadline > timings.LeaseDuration-time.Second:
		// Standbys compare renewal times only to the second.
		c.Loader.Refuse("VKUBELET_LEADER_RENEW_DEADLINE", "it must be at least a second less than the Lease's duration (%s)", timings.LeaseDuration)
	case float64(timings.RenewDeadline) <= leaderelection.JitterFactor*float64(timings.RetryPeriod):
		c.Loader.Refuse("VKUBELET_LEADER_RETRY_PERIOD", "it leaves no time for a renewal within the deadline (%s)", timings.RenewDeadline)
	}
}

// LeaderLease returns the name of the Lease that standbys contend for.
func (c *Config) LeaderLease() string { return "vkubelet-" + c.NodeName }

// LeaderTimings returns the election's timings, with their defaults.
func (c *Config) LeaderTimings() leader.Timings {
	timings := leader.Timings{LeaseDuration: c.LeaderLeaseDuration, RenewDeadline: c.LeaderRenewDeadline, RetryPeriod: c.LeaderRetryPeriod}
	if timings.RenewDeadline == 0 {
		timings.RenewDeadline = timings.LeaseDuration * 2 / 3
	}
	return timings
}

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
