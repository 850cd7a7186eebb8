package exports

import (
	"net/netip"
	"slices"
	"time"

	v1 "k8s.io/api/core/v1"
	"k8s.io/apimachinery/pkg/types"

	"github.com/vkubelet/vkubelet/provider"
	"github.com/vkubelet/vkubelet/provider/cluster/remoteapi"
)

const (
	// ReasonNotReady is that of a pod for which Prepare returns a [*NotReady].
	ReasonNotReady    = "RelayNotReady"
	reasonUnmirrored  = "ExportNotMirrored"
	reasonHostNetwork = "ExportsUnreachable"
	reasonLimit       = "TooManyConnections"
	reasonStranger    = "UnknownSourceAddress"
	reasonDNSLimits   = "DNSConfigForming"
)

// pod is a pod of the node that has not ended. Controller.mu guards it.
type pod struct {
	// home has only a UID until the agent has named the pod.
	home      *v1.Pod
	namespace string
	// usesRelay says that it was given, or will be given, addresses of the relay's Services.
	usesRelay bool
	// These are the remote pod's. starting says that it may run already, though it has no address yet.
	created     time.Time
	dnsAddress  string
	addresses   []netip.Addr
	hostNetwork bool
	starting    bool
	// waiting says that Prepare has held it back.
	waiting bool
	// warned has the reasons of the events that it has had.
	warned []string
}

// SetPod records a pod that has not ended. remote is nil until it is made. Unless it is
// current, the remote pod may be gone, and its address another's.
func (c *Controller) SetPod(home, remote *v1.Pod, current bool) {
	c.mu.Lock()
	defer c.mu.Unlock()
	p := c.pods[home.UID]
	if p == nil {
		p = &pod{}
		c.pods[home.UID] = p
	}
	usedRelay, wasStarting := p.usesRelay, p.starting
	p.home = home
	var addresses []netip.Addr
	if remote == nil {
		p.namespace, p.usesRelay = home.Namespace, c.opts.Exports != nil && home.Name != "" && needsRelay(home)
	} else {
		p.namespace, p.dnsAddress = remote.Annotations[remoteapi.NamespaceKey], remote.Annotations[relayKey]
		p.usesRelay, p.created, p.hostNetwork = p.dnsAddress != "", remote.CreationTimestamp.Time, remote.Spec.HostNetwork
		for _, ip := range remote.Status.PodIPs {
			if address, err := netip.ParseAddr(ip.IP); err == nil && current && !lacksSandbox(remote) {
				addresses = append(addresses, address)
			}
		}
		p.starting = len(addresses) == 0 && remote.Spec.NodeName != "" && !p.hostNetwork
	}
	if !slices.Equal(addresses, p.addresses) || wasStarting && !p.starting {
		p.addresses = addresses
		c.tableChangedLocked()
	}
	if p.usesRelay != usedRelay {
		c.Resync()
	}
}

// lacksSandbox reports whether the pod's address may be another's by now. A kubelet goes on showing that of a dead sandbox.
func lacksSandbox(remote *v1.Pod) bool {
	return slices.ContainsFunc(remote.Status.Conditions, func(c v1.PodCondition) bool {
		return c.Type == v1.PodReadyToStartContainers && c.Status == v1.ConditionFalse
	})
}

// ForgetPod is for a pod that has ended.
func (c *Controller) ForgetPod(uid types.UID) {
	c.mu.Lock()
	defer c.mu.Unlock()
	if p := c.pods[uid]; p != nil {
		delete(c.pods, uid)
		p.starting = false
		c.tableChangedLocked()
		c.Resync()
	}
}

// holderLocked returns the pod that has the address, if any. Of two that show it, the older one's status is taken to be behind.
func (c *Controller) holderLocked(address netip.Addr) (holder *pod) {
	for _, p := range c.pods {
		if !p.hostNetwork && slices.Contains(p.addresses, address) && (holder == nil || p.created.After(holder.created)) {
			holder = p
		}
	}
	return holder
}

func (c *Controller) warnOnceLocked(p *pod, reason, message string) {
	if p.home.Name != "" && !slices.Contains(p.warned, reason) {
		p.warned = append(p.warned, reason)
		c.opts.Observer.Event(provider.Event{Pod: p.home, Warning: true, Reason: reason, Message: message})
	}
}
