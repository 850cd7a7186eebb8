package config

import (
	"net"
	"net/netip"
	"strconv"
	"time"

	"k8s.io/apimachinery/pkg/util/validation"
	"k8s.io/client-go/tools/leaderelection"

	"github.com/vkubelet/vkubelet/kube/leader"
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
		// A standby tells one renewal from the next only to the second.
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
