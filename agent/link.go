package agent

import (
	"context"
	"fmt"
	"net/netip"
	"slices"
	"sync"
	"sync/atomic"

	v1 "k8s.io/api/core/v1"
	"k8s.io/apimachinery/pkg/types"

	"github.com/vkubelet/vkubelet/kube"
	"github.com/vkubelet/vkubelet/kube/node"
	"github.com/vkubelet/vkubelet/provider"
)

// maxHeldEvents bounds the events that wait for the API server. The oldest are dropped.
const maxHeldEvents = 500

// providerLink connects the provider to whatever serves its pods. Until connect is called it
// knows of the cluster only what was last known, and holds events back.
type providerLink struct {
	agent *agent
	// standalone is set from an early opening of the provider until the Node is registered, and node
	// from the claim on. In between, both are notified.
	standalone atomic.Pointer[standaloneNode]
	node       atomic.Pointer[servedNode]
	// localIP stands in for the Node's address until the claim.
	localIP atomic.Pointer[netip.Addr]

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
	repeat := slices.IndexFunc(l.held, func(held provider.Event) bool {
		return held.Pod.UID == event.Pod.UID && held.Container == event.Container && held.Reason == event.Reason
	})
	switch {
	case repeat >= 0:
		l.held = slices.Delete(l.held, repeat, repeat+1)
	case len(l.held) == maxHeldEvents:
		l.held = slices.Delete(l.held, 0, 1)
	}
	l.held = append(l.held, event)
	// With no API server, nothing else says why a volume or a sandbox cannot be made.
	if repeat < 0 && event.Warning {
		l.agent.Log.Warn("pod event", "pod", event.Pod.Namespace+"/"+event.Pod.Name, "uid", event.Pod.UID, "reason", event.Reason, "message", event.Message)
	}
}

// PodChanged implements provider.Observer.
func (l *providerLink) PodChanged(uid types.UID) {
	if s := l.standalone.Load(); s != nil {
		s.pods.PodChanged(uid)
	}
	if n := l.node.Load(); n != nil {
		n.pods.PodChanged(uid)
	}
}

// NodeChanged implements provider.Observer.
func (l *providerLink) NodeChanged() {
	if s := l.standalone.Load(); s != nil {
		s.providerChanged.Notify()
	}
	if n := l.node.Load(); n != nil {
		n.nodes.ProviderChanged()
	}
}

func (l *providerLink) staticPodsChanged() {
	if s := l.standalone.Load(); s != nil {
		s.pods.StaticPodsChanged()
	}
	if n := l.node.Load(); n != nil {
		n.pods.StaticPodsChanged()
	}
}

// Swap implements provider.Journal.
func (l *providerLink) Swap(ctx context.Context, pod *v1.Pod, old, next provider.Submission) (provider.Submission, error) {
	if n := l.node.Load(); n != nil {
		return n.journal.Swap(ctx, pod, old, next)
	}
	return provider.Submission{}, fmt.Errorf("cannot record the submission of pod %s: the API server has not answered yet", pod.Name)
}

// findLocalIP returns the address that the Node would probably have. The provider gets it too, unless there
// is neither a last known Node nor a static pod: no pod can start then, and running ones keep their last address.
func (l *providerLink) findLocalIP() netip.Addr {
	config, last := l.agent.Config, l.agent.lastKnown.Node()
	if config.NodeIP.IsValid() {
		return config.NodeIP
	}
	var lastIPs []string
	if last != nil {
		lastIPs = kube.HostIPs(last)
	}
	ip := node.HostAddress(lastIPs)
	if last != nil || config.StaticPodPath != "" {
		l.localIP.Store(&ip)
	}
	return ip
}

func (l *providerLink) nodeIPs() (ips []string) {
	config := l.agent.Config
	first := config.NodeIP
	if n := l.node.Load(); n != nil {
		first = n.ip
	} else if local := l.localIP.Load(); local != nil {
		first = *local
	}
	if first.IsValid() {
		for _, ip := range config.NodeIPs(first) {
			ips = append(ips, ip.String())
		}
	}
	return ips
}

func (l *providerLink) podCIDRs() []string {
	if n := l.node.Load(); n != nil {
		return n.nodes.First().PodCIDRs()
	}
	if store := l.agent.lastKnown; store != nil {
		if last := store.Node(); last != nil {
			return slices.Clone(last.Spec.PodCIDRs)
		}
	}
	return nil
}

func (l *providerLink) pods() []*v1.Pod {
	if n := l.node.Load(); n != nil {
		return n.pods.Pods()
	}
	if s := l.standalone.Load(); s != nil {
		return s.pods.Pods()
	}
	return nil
}

func (l *providerLink) services() []*v1.Service {
	if n := l.node.Load(); n != nil {
		return n.inputs.Services()
	}
	if s := l.standalone.Load(); s != nil {
		return s.inputs.Services()
	}
	return nil
}

// exports is only for a remote provider, which is opened after the claim.
func (l *providerLink) exports() provider.Exports {
	if n := l.node.Load(); n != nil && n.exports != nil {
		return n.exports
	}
	return nil
}
