package agent

import (
	"context"
	"sync/atomic"
	"time"

	apierrors "k8s.io/apimachinery/pkg/api/errors"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"

	"github.com/vkubelet/vkubelet/kube"
	"github.com/vkubelet/vkubelet/kube/node"
	"github.com/vkubelet/vkubelet/provider"
)

const (
	// An agent that is starting asks the API server each contactPeriod, and is offline after
	// offlineAfter with no answer.
	contactPeriod, offlineAfter = time.Second, 5 * time.Second
	// The last known pods wait for a silent API server until resumeAfter into the start-up, and
	// until stalledAfter for one that answers. Both leave them time to be up within 30 seconds.
	resumeAfter, stalledAfter = 15 * time.Second, 20 * time.Second
)

// contact tells a slow start-up from an outage. The heartbeat begins too late for that, and is slow to fail.
type contact struct {
	// begunAt and lastAnswer are nil until begin.
	begunAt, lastAnswer atomic.Pointer[time.Time]
	// claiming is set while the agent finds out whether another serves the Node.
	claiming atomic.Bool
	// hadOutage says that the agent has had to do without the API server.
	hadOutage atomic.Bool
	// ended makes follow return.
	ended atomic.Bool
}

func (c *contact) begin() {
	now := time.Now()
	c.begunAt.Store(&now)
	c.lastAnswer.Store(&now)
}

// follow keeps asking for the Node. Call it when the API server has just answered.
func (c *contact) follow(ctx context.Context, client kube.CoreClient, nodeName string) {
	c.answered()
	for kube.Sleep(ctx, contactPeriod) && !c.ended.Load() {
		if _, err := client.CoreV1().Nodes().Get(ctx, nodeName, metav1.GetOptions{}); err == nil || apierrors.IsNotFound(err) {
			c.answered()
		}
	}
}

func (c *contact) answered() {
	if c.silent() {
		c.hadOutage.Store(true)
	}
	c.lastAnswer.Store(new(time.Now()))
}

func (c *contact) silent() bool { return hasPassed(offlineAfter, c.lastAnswer.Load()) }

// away reports whether the last known pods have waited long enough for an API server that is silent.
func (c *contact) away() bool { return c.silent() && hasPassed(resumeAfter, c.begunAt.Load()) }

// stalled reports whether they have waited long enough for a start-up that is not over, as when the API
// server sends no lists or takes no writes. They do wait for a claim, since another agent may run them.
func (c *contact) stalled() bool {
	return hasPassed(stalledAfter, c.begunAt.Load()) && !c.claiming.Load()
}

func hasPassed(d time.Duration, since *time.Time) bool {
	return since != nil && time.Since(*since) >= d
}

// offline is provider.Host.Offline.
func (a *agent) offline() bool {
	if n := a.served.Load(); n != nil {
		return n.nodes.Check((*node.Controller).CheckReach) != nil
	}
	return a.contact.silent()
}

// reconnected tells the provider that an outage after the start-up is over.
func (a *agent) reconnected() {
	if runner, ok := a.openedProvider().(provider.OfflineRunner); ok {
		runner.Reconnected()
	}
}
