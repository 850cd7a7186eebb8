package agent

import (
	"context"
	"errors"
	"fmt"
	"slices"
	"sync"
	"sync/atomic"

	v1 "k8s.io/api/core/v1"
	"k8s.io/apimachinery/pkg/types"

	"github.com/vkubelet/vkubelet/agent/statedir"
	"github.com/vkubelet/vkubelet/provider"
)

// maxHeldEvents bounds the events that wait for the API server. The oldest are dropped.
const maxHeldEvents = 500

// opensOffline reports whether the provider may have pods on this host, which need
// supervision whether or not the API server answers. An unbound state directory has
// none, and stays unbound until the claim so that a mistyped name can be corrected.
func (a *agent) opensOffline() bool {
	can := a.Config.Kind.Capabilities
	awaitsClusterID := can.NeedsClusterID && a.Config.ClusterID == ""
	return can.HostLocal && !awaitsClusterID && a.state.Tenant() != statedir.Tenant{}
}

// openProvider opens the provider and runs it for the rest of the agent's life.
func (a *agent) openProvider(ctx context.Context, clusterID string) error {
	a.opening.Lock()
	defer a.opening.Unlock()
	if err := a.state.Bind(); err != nil {
		return err
	}
	opened, err := a.Config.ProviderSettings.Open(ctx, provider.Host{
		NodeName:  a.Config.NodeName,
		ClusterID: clusterID,
		NodeIPs:   a.nodeIPs,
		PodCIDRs:  a.link.podCIDRs,
		Pods:      a.link.pods,
		Services:  a.link.services,
		Offline:   a.offline,
		StateDir:  a.state.Path(),
		Log:       a.Log,
		Observer:  &a.link,
		Journal:   &a.link,
	})
	if err == nil && opened == nil {
		err = errors.New("its Open returned neither a provider nor an error")
	}
	if err != nil {
		return fmt.Errorf("cannot open the %s provider: %w", a.Config.Provider, err)
	}
	a.provider = opened
	a.launch(a.Config.Provider+" provider", opened.Run)
	return nil
}

// openedProvider waits for an openProvider that is under way. It returns nil if none has succeeded.
func (a *agent) openedProvider() provider.Provider {
	a.opening.Lock()
	defer a.opening.Unlock()
	return a.provider
}

// providerLink connects the provider to the Node. Until connect is called it knows
// nothing of the cluster and holds events back. It drops other notifications, because
// the Node is described and every pod is synced afterwards anyway.
type providerLink struct {
	node atomic.Pointer[servedNode]

	mu   sync.Mutex
	held []provider.Event
}

// connect is called once the Node is claimed.
func (l *providerLink) connect(n *servedNode) {
	l.mu.Lock()
	defer l.mu.Unlock()
	l.node.Store(n)
	for _, event := range l.held {
		n.recordEvent(event)
	}
	l.held = nil
}

// Event implements provider.Observer. Of held events that repeat, it keeps the last.
func (l *providerLink) Event(event provider.Event) {
	l.mu.Lock()
	defer l.mu.Unlock()
	if n := l.node.Load(); n != nil {
		n.recordEvent(event)
		return
	}
	l.held = slices.DeleteFunc(l.held, func(held provider.Event) bool {
		return held.Pod.UID == event.Pod.UID && held.Container == event.Container && held.Reason == event.Reason
	})
	if len(l.held) == maxHeldEvents {
		l.held = slices.Delete(l.held, 0, 1)
	}
	l.held = append(l.held, event)
}

// PodChanged implements provider.Observer.
func (l *providerLink) PodChanged(uid types.UID) {
	if n := l.node.Load(); n != nil {
		n.pods.PodChanged(uid)
	}
}

// NodeChanged implements provider.Observer.
func (l *providerLink) NodeChanged() {
	if n := l.node.Load(); n != nil {
		n.nodes.ProviderChanged()
	}
}

// Swap implements provider.Journal.
func (l *providerLink) Swap(ctx context.Context, pod *v1.Pod, old, next provider.Submission) (provider.Submission, error) {
	if n := l.node.Load(); n != nil {
		return n.journal.Swap(ctx, pod, old, next)
	}
	return provider.Submission{}, fmt.Errorf("cannot record the submission of pod %s: the API server has not answered yet", pod.Name)
}

func (a *agent) nodeIPs() (ips []string) {
	first := a.Config.NodeIP
	if n := a.link.node.Load(); n != nil {
		first = n.ip
	}
	if first.IsValid() {
		for _, ip := range a.Config.NodeIPs(first) {
			ips = append(ips, ip.String())
		}
	}
	return ips
}

func (l *providerLink) podCIDRs() []string {
	if n := l.node.Load(); n != nil {
		return n.nodes.First().PodCIDRs()
	}
	return nil
}

func (l *providerLink) pods() []*v1.Pod {
	if n := l.node.Load(); n != nil {
		return n.pods.Pods()
	}
	return nil
}

func (l *providerLink) services() []*v1.Service {
	if n := l.node.Load(); n != nil {
		return n.inputs.Services()
	}
	return nil
}
