package agent

import (
	"time"

	"k8s.io/apimachinery/pkg/util/validation"
	"k8s.io/client-go/tools/leaderelection"

	"github.com/vkubelet/vkubelet/kube/leader"
)

func (l *loader) checkElection() {
	c := &l.config
	if !c.LeaderElect {
		return
	}
	if c.Provider.onHost() {
		l.refuse("VKUBELET_LEADER_ELECT", "the %s provider's pods live on this host, where a standby on another could not adopt them", c.Provider)
	}
	if len(validation.IsDNS1123Label(c.LeaderNamespace)) > 0 {
		l.refuse("VKUBELET_LEADER_NAMESPACE", "no namespace can have this name")
	}
	timings := c.leaderTimings()
	switch {
	case l.failed("VKUBELET_LEADER_LEASE_DURATION") || l.failed("VKUBELET_LEADER_RENEW_DEADLINE") || l.failed("VKUBELET_LEADER_RETRY_PERIOD"):
	case timings.LeaseDuration%time.Second != 0:
		l.refuse("VKUBELET_LEADER_LEASE_DURATION", "a Lease counts whole seconds")
	case timings.RenewDeadline > timings.LeaseDuration-time.Second:
		// A standby tells one renewal from the next only to the second.
		l.refuse("VKUBELET_LEADER_RENEW_DEADLINE", "it must be at least a second less than the Lease's duration (%s)", timings.LeaseDuration)
	case float64(timings.RenewDeadline) <= leaderelection.JitterFactor*float64(timings.RetryPeriod):
		l.refuse("VKUBELET_LEADER_RETRY_PERIOD", "it leaves no time for a renewal within the deadline (%s)", timings.RenewDeadline)
	}
}

func (c *Config) leaderLease() string { return "vkubelet-" + c.NodeName }

func (c *Config) leaderTimings() leader.Timings {
	timings := leader.Timings{LeaseDuration: c.LeaderLeaseDuration, RenewDeadline: c.LeaderRenewDeadline, RetryPeriod: c.LeaderRetryPeriod}
	if timings.RenewDeadline == 0 {
		timings.RenewDeadline = timings.LeaseDuration * 2 / 3
	}
	return timings
}
