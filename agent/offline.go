package agent

import (
	"context"
	"time"

	apierrors "k8s.io/apimachinery/pkg/api/errors"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/util/wait"

	"github.com/vkubelet/vkubelet/kube"
	"github.com/vkubelet/vkubelet/kube/node"
)

// An agent that is starting asks the API server each contactPeriod, and is offline after
// offlineAfter with no answer.
const contactPeriod, offlineAfter = time.Second, 5 * time.Second

// offline is provider.Host.Offline.
func (a *agent) offline() bool {
	if n := a.served.Load(); n != nil {
		return n.nodes.Check((*node.Controller).CheckReach) != nil
	}
	since := a.silentSince.Load()
	return since != nil && time.Since(*since) >= offlineAfter
}

// followContact tells a slow start-up from an outage, until the heartbeat takes that over.
func (a *agent) followContact(client *kube.Client) {
	a.silentSince.Store(new(time.Now()))
	a.launch("contact with the API server", func(ctx context.Context) error {
		// The only error is the end of ctx.
		_ = wait.PollUntilContextCancel(ctx, contactPeriod, false, func(ctx context.Context) (bool, error) {
			if a.served.Load() != nil {
				return true, nil
			}
			_, err := client.Heartbeat.CoreV1().Nodes().Get(ctx, a.Config.NodeNames()[0], metav1.GetOptions{})
			if err == nil || apierrors.IsNotFound(err) {
				a.silentSince.Store(new(time.Now()))
			}
			return false, nil
		})
		return nil
	})
}
