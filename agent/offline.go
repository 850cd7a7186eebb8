package agent

import (
	"context"
	"time"

	apierrors "k8s.io/apimachinery/pkg/api/errors"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/util/wait"

	"github.com/vkubelet/vkubelet/kube"
	"github.com/vkubelet/vkubelet/kube/node"
	"github.com/vkubelet/vkubelet/provider"
)

// An agent that is starting asks the API server each contactPeriod, and is offline after
// offlineAfter with no answer.
const contactPeriod, offlineAfter = time.Second, 5 * time.Second

// offline is provider.Host.Offline.
func (a *agent) offline() bool {
	if n := a.served.Load(); n != nil {
		return n.nodes.Check((*node.Controller).CheckReach) != nil
	}
	return a.silence() >= offlineAfter
}

// silence is how long the API server has not answered an agent that is starting.
func (a *agent) silence() time.Duration {
	if since := a.silentSince.Load(); since != nil {
		return time.Since(*since)
	}
	return 0
}

func (a *agent) heardFromServer() {
	if a.silence() >= offlineAfter {
		a.hadOutage.Store(true)
	}
	a.silentSince.Store(new(time.Now()))
}

// reconnected tells the provider that an outage after the start-up is over.
func (a *agent) reconnected() {
	if runner, ok := a.openedProvider().(provider.OfflineRunner); ok {
		runner.Reconnected()
	}
}

// followContact tells a slow start-up from an outage, until the heartbeat takes that over.
func (a *agent) followContact(client *kube.Client) {
	a.heardFromServer()
	a.launch("contact with the API server", func(ctx context.Context) error {
		// The only error is the end of ctx.
		_ = wait.PollUntilContextCancel(ctx, contactPeriod, false, func(ctx context.Context) (bool, error) {
			if a.served.Load() != nil {
				return true, nil
			}
			_, err := client.Heartbeat.CoreV1().Nodes().Get(ctx, a.Config.NodeNames()[0], metav1.GetOptions{})
			if err == nil || apierrors.IsNotFound(err) {
				a.heardFromServer()
			}
			return false, nil
		})
		return nil
	})
}
