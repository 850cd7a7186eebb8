package upstream

import (
	"cmp"
	"context"
	"maps"
	"runtime"
	"strings"
	"sync"
	"time"

	"github.com/virtual-kubelet/virtual-kubelet/node"
	v1 "k8s.io/api/core/v1"
	"k8s.io/apimachinery/pkg/api/resource"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/util/wait"

	"github.com/vkubelet/vkubelet/provider"
)

const pingTimeout = 30 * time.Second

// newNode returns the Node that upstream hands to a provider's constructor.
func newNode(name string) *v1.Node {
	n := &v1.Node{
		ObjectMeta: metav1.ObjectMeta{
			Name:   name,
			Labels: map[string]string{"type": "virtual-kubelet", "kubernetes.io/role": "agent", v1.LabelHostname: name},
		},
		Status: v1.NodeStatus{Phase: v1.NodePending},
	}
	for _, kind := range []v1.NodeConditionType{v1.NodeReady, v1.NodeDiskPressure, v1.NodeMemoryPressure, v1.NodePIDPressure, v1.NodeNetworkUnavailable} {
		n.Status.Conditions = append(n.Status.Conditions, v1.NodeCondition{Type: kind})
	}
	return n
}

// nodeReporter follows the provider's Node.
type nodeReporter struct {
	host provider.Host
	// provider is nil if the constructor returned none. The Node is then always Ready.
	provider node.NodeProvider
	pinging  sharedCall[struct{}]

	mu sync.Mutex
	// node is replaced, never modified.
	node    *v1.Node
	pingErr error
}

func newNodeReporter(host provider.Host, initial *v1.Node, p node.NodeProvider) *nodeReporter {
	return &nodeReporter{host: host, provider: p, node: initial.DeepCopy()}
}

func (r *nodeReporter) run(ctx context.Context) {
	if r.provider == nil {
		return
	}
	// The panic is logged, and leaves the Node as the constructor made it.
	_ = recovering(r.host.Log, func() error {
		r.provider.NotifyNodeStatus(ctx, r.notified)
		return nil
	})
	wait.UntilWithContext(ctx, r.ping, node.DefaultPingInterval)
}

// notified takes what upstream takes of a notification: the status, labels and annotations.
func (r *nodeReporter) notified(n *v1.Node) {
	if n == nil {
		return
	}
	n = n.DeepCopy()
	r.mu.Lock()
	n.Spec = r.node.Spec
	r.node = n
	r.mu.Unlock()
	r.host.Observer.NodeChanged()
}

func (r *nodeReporter) ping(ctx context.Context) {
	_, err := r.pinging.do(ctx, pingTimeout, func() (struct{}, error) {
		ctx, cancel := context.WithTimeout(ctx, pingTimeout)
		defer cancel()
		return struct{}{}, recovering(r.host.Log, func() error { return r.provider.Ping(ctx) })
	})
	if ctx.Err() != nil {
		return
	}
	r.mu.Lock()
	changed := (err == nil) != (r.pingErr == nil)
	r.pingErr = err
	r.mu.Unlock()
	if changed {
		r.host.Observer.NodeChanged()
	}
}

func (r *nodeReporter) info() provider.NodeInfo {
	r.mu.Lock()
	n, pingErr := r.node.DeepCopy(), r.pingErr
	r.mu.Unlock()

	system := n.Status.NodeInfo
	info := provider.NodeInfo{
		OS:                strings.ToLower(cmp.Or(n.Labels[v1.LabelOSStable], system.OperatingSystem, string(v1.Linux))),
		Architecture:      cmp.Or(n.Labels[v1.LabelArchStable], system.Architecture, runtime.GOARCH),
		Labels:            n.Labels,
		Annotations:       n.Annotations,
		Taints:            n.Spec.Taints,
		System:            system,
		Images:            n.Status.Images,
		ReachesClusterIPs: true,
	}
	info.Capacity, info.Reserved = resourcesOf(&n.Status)
	if r.provider != nil {
		info.NotReady = &provider.Problem{Reason: "ProviderNotReady", Message: "the provider has not reported the node as Ready"}
	}
	for _, c := range n.Status.Conditions {
		var raised *provider.Problem
		if c.Status == v1.ConditionTrue {
			raised = &provider.Problem{Reason: cmp.Or(c.Reason, string(c.Type)), Message: c.Message}
		}
		switch c.Type {
		case v1.NodeReady:
			if c.Status == v1.ConditionTrue {
				info.NotReady = nil
			} else if info.NotReady != nil {
				info.NotReady = &provider.Problem{Reason: cmp.Or(c.Reason, info.NotReady.Reason), Message: cmp.Or(c.Message, info.NotReady.Message)}
			}
		case v1.NodeMemoryPressure:
			info.MemoryPressure = raised
		case v1.NodeDiskPressure:
			info.DiskPressure = raised
		case v1.NodePIDPressure:
			info.PIDPressure = raised
		case v1.NodeNetworkUnavailable:
			info.Unreachable = raised
		}
	}
	if pingErr != nil {
		info.Unreachable = &provider.Problem{Reason: "ProviderPingFailed", Message: pingErr.Error()}
	}
	return info
}

// resourcesOf fills in what the provider leaves out, as the agent admits no pod to a Node
// without room for it.
func resourcesOf(status *v1.NodeStatus) (capacity, reserved v1.ResourceList) {
	capacity = v1.ResourceList{
		v1.ResourceCPU:    resource.MustParse("100"),
		v1.ResourceMemory: resource.MustParse("1Ti"),
		v1.ResourcePods:   resource.MustParse("110"),
	}
	maps.Copy(capacity, status.Allocatable)
	maps.Copy(capacity, status.Capacity)
	reserved = v1.ResourceList{}
	for name, allocatable := range status.Allocatable {
		rest := capacity[name].DeepCopy()
		rest.Sub(allocatable)
		if rest.Sign() > 0 {
			reserved[name] = rest
		}
	}
	return capacity, reserved
}
