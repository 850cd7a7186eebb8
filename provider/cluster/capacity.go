package cluster

import (
	"cmp"
	"context"
	"maps"
	"slices"
	"strings"
	"time"

	v1 "k8s.io/api/core/v1"
	"k8s.io/apimachinery/pkg/api/equality"
	"k8s.io/apimachinery/pkg/api/resource"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/labels"
	"k8s.io/apimachinery/pkg/util/wait"
	"k8s.io/client-go/tools/cache"
	resourcehelper "k8s.io/component-helpers/resource"

	"github.com/vkubelet/vkubelet/provider/cluster/remoteapi"
)

// capacityPeriod is the least time between two changes of the Node's capacity.
const capacityPeriod = 2 * time.Second

// capacityTracker holds the watches that the remote cluster's free capacity is counted from.
type capacityTracker struct {
	nodes   *remoteapi.Cache[*remoteNode]
	pods    *remoteapi.Cache[*scheduledPod]
	changed chan struct{}
}

func (c *cluster) watchCapacity(conn *connection) *capacityTracker {
	t := &capacityTracker{changed: make(chan struct{}, 1)}
	markChanged := func() {
		select {
		case t.changed <- struct{}{}:
		default:
		}
	}
	markChanged() // an empty cluster must be counted too
	t.nodes = remoteapi.Watch[*v1.Node, *remoteNode]{
		Resource: "nodes", Labels: labels.Set(c.settings.NodeSelector), Example: &v1.Node{}, Trim: trimNode,
		Equal: func(a, b *remoteNode) bool {
			return a.usable == b.usable && a.platform == b.platform && equality.Semantic.DeepEqual(a.allocatable, b.allocatable)
		},
		OnChange: func(*remoteNode, remoteapi.Change) { markChanged() }, OnFailure: conn.fail,
	}.Start(conn.ctx, c.client, &c.mu)
	t.pods = remoteapi.Watch[*v1.Pod, *scheduledPod]{
		Resource: "pods", Fields: "spec.nodeName!=,status.phase!=Succeeded,status.phase!=Failed", Example: &v1.Pod{},
		Trim: func(pod *v1.Pod) *scheduledPod { return trimScheduledPod(c.owner, pod) },
		Equal: func(a, b *scheduledPod) bool {
			return a.node == b.node && a.ours == b.ours && maps.Equal(a.requests, b.requests)
		},
		OnChange: func(*scheduledPod, remoteapi.Change) { markChanged() }, OnFailure: conn.fail,
	}.Start(conn.ctx, c.client, &c.mu)
	return t
}

// trackCapacity updates the Node's capacity after each change until ctx ends, and calls counted each time.
func (c *cluster) trackCapacity(ctx context.Context, t *capacityTracker, counted func()) {
	if !cache.WaitFor(ctx, "", t.pods.Synced) {
		return
	}
	wait.UntilWithContext(ctx, func(ctx context.Context) {
		select {
		case <-ctx.Done():
			return
		case <-t.changed:
		}
		defer counted()
		nodes := t.nodes.List()
		capacity := capacityOf(c.choosePlatform(nodes), nodes, t.pods.List())
		c.mu.Lock()
		defer c.mu.Unlock()
		if !equality.Semantic.DeepEqual(capacity, c.capacity) {
			c.capacity = capacity
			c.host.Observer.NodeChanged()
		}
	}, capacityPeriod)
}

func (c *cluster) choosePlatform(nodes []*remoteNode) platform {
	c.mu.Lock()
	defer c.mu.Unlock()
	if chosen := commonPlatform(c.platform, nodes); chosen != c.platform {
		c.platform = chosen
		c.host.Observer.NodeChanged()
	}
	return c.platform
}

// nodeSelector selects the remote nodes that the home Node stands for. It leaves out a platform that is not known yet.
func (c *cluster) nodeSelector() map[string]string {
	c.mu.Lock()
	defer c.mu.Unlock()
	selector := map[string]string{v1.LabelOSStable: c.platform.os, v1.LabelArchStable: c.platform.arch}
	maps.DeleteFunc(selector, func(_, value string) bool { return value == "" })
	maps.Copy(selector, c.settings.NodeSelector)
	return selector
}

// platform is an OS and an architecture. A Node has one, so only remote nodes of one are used.
type platform struct {
	os, arch string
}

// remoteNode is a remote node, trimmed for the watch's cache.
type remoteNode struct {
	metav1.ObjectMeta
	platform    platform
	usable      bool
	allocatable v1.ResourceList
}

func trimNode(node *v1.Node) *remoteNode {
	ready := slices.ContainsFunc(node.Status.Conditions, func(c v1.NodeCondition) bool {
		return c.Type == v1.NodeReady && c.Status == v1.ConditionTrue
	})
	reserved := slices.ContainsFunc(node.Spec.Taints, func(t v1.Taint) bool {
		return t.Effect != v1.TaintEffectPreferNoSchedule && isReservedTaint(t.Key)
	})
	return &remoteNode{
		ObjectMeta:  remoteapi.Identity(node),
		platform:    platform{node.Labels[v1.LabelOSStable], node.Labels[v1.LabelArchStable]},
		usable:      ready && !reserved && !node.Spec.Unschedulable,
		allocatable: node.Status.Allocatable,
	}
}

// milliAmounts holds quantities in thousandths.
type milliAmounts map[v1.ResourceName]int64

// scheduledPod is any remote pod that is bound to a node, trimmed for the watch's cache.
type scheduledPod struct {
	metav1.ObjectMeta
	node     string
	ours     bool
	requests milliAmounts
}

func trimScheduledPod(owner remoteapi.Owner, pod *v1.Pod) *scheduledPod {
	p := &scheduledPod{ObjectMeta: remoteapi.Identity(pod), node: pod.Spec.NodeName, ours: owner.Owns(pod), requests: milliAmounts{v1.ResourcePods: 1000}}
	for name, quantity := range resourcehelper.PodRequests(pod, resourcehelper.PodResourcesOptions{UseStatusResources: true}) {
		p.requests[name] = quantity.MilliValue()
	}
	return p
}

// commonPlatform keeps the current platform while any node has it. Otherwise it picks the commonest among the usable nodes.
func commonPlatform(current platform, nodes []*remoteNode) platform {
	usable := map[platform]int{}
	for _, node := range nodes {
		if node.platform == current && current != (platform{}) {
			return current
		}
		if node.usable {
			usable[node.platform]++
		}
	}
	if len(usable) == 0 {
		return current
	}
	return slices.MaxFunc(slices.Collect(maps.Keys(usable)), func(a, b platform) int {
		return cmp.Or(cmp.Compare(usable[a], usable[b]), cmp.Compare(b.os, a.os), cmp.Compare(b.arch, a.arch))
	})
}

// capacityOf is what the usable nodes have free, plus what our pods request on any node.
// The home scheduler subtracts those requests again.
func capacityOf(chosen platform, nodes []*remoteNode, pods []*scheduledPod) v1.ResourceList {
	capacity := v1.ResourceList{v1.ResourceCPU: {}, v1.ResourceMemory: {}, v1.ResourcePods: {}}
	add := func(name v1.ResourceName, thousandths int64) {
		format := resource.DecimalSI
		if name == v1.ResourceMemory || name == v1.ResourceEphemeralStorage || strings.HasPrefix(string(name), v1.ResourceHugePagesPrefix) {
			format = resource.BinarySI
		}
		part := resource.NewQuantity(thousandths/1000, format)
		if name == v1.ResourceCPU {
			part = resource.NewMilliQuantity(thousandths, format)
		}
		sum := capacity[name]
		sum.Add(*part)
		capacity[name] = sum
	}
	taken := map[string]milliAmounts{}
	for _, p := range pods {
		if taken[p.node] == nil {
			taken[p.node] = milliAmounts{}
		}
		for name, amount := range p.requests {
			taken[p.node][name] += amount
			if p.ours {
				add(name, amount)
			}
		}
	}
	for _, node := range nodes {
		if !node.usable || node.platform != chosen {
			continue
		}
		for name, quantity := range node.allocatable {
			if !strings.HasPrefix(string(name), v1.ResourceAttachableVolumesPrefix) {
				add(name, max(0, quantity.MilliValue()-taken[node.Name][name]))
			}
		}
	}
	return capacity
}
