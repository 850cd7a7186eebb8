package cluster

import (
	"cmp"
	"maps"
	"slices"
	"strings"

	v1 "k8s.io/api/core/v1"
	"k8s.io/apimachinery/pkg/api/resource"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	resourcehelper "k8s.io/component-helpers/resource"
)

// platform is an OS and an architecture. A Node has one, so only remote nodes of one are used.
type platform struct {
	os, arch string
}

// orSelected leaves empty what neither the remote nodes nor the selector tell.
func (p platform) orSelected(selector map[string]string) platform {
	return platform{cmp.Or(p.os, selector[v1.LabelOSStable]), cmp.Or(p.arch, selector[v1.LabelArchStable])}
}

// remoteNode is what is kept of a remote node.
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
	barred := slices.ContainsFunc(node.Spec.Taints, func(t v1.Taint) bool {
		return t.Effect != v1.TaintEffectPreferNoSchedule && keepsUsOff(t.Key)
	})
	return &remoteNode{
		ObjectMeta:  identityOf(node),
		platform:    platform{node.Labels[v1.LabelOSStable], node.Labels[v1.LabelArchStable]},
		usable:      ready && !barred && !node.Spec.Unschedulable,
		allocatable: node.Status.Allocatable,
	}
}

// amounts are in thousandths.
type amounts map[v1.ResourceName]int64

// tenant is what is kept of any remote pod that has a node.
type tenant struct {
	metav1.ObjectMeta
	node     string
	ours     bool
	requests amounts
}

func (o owner) trimTenant(pod *v1.Pod) *tenant {
	t := &tenant{ObjectMeta: identityOf(pod), node: pod.Spec.NodeName, ours: o.owns(pod), requests: amounts{v1.ResourcePods: 1000}}
	for name, quantity := range resourcehelper.PodRequests(pod, resourcehelper.PodResourcesOptions{UseStatusResources: true}) {
		t.requests[name] = quantity.MilliValue()
	}
	return t
}

// commonPlatform keeps the current one while any node has it, and else picks that of most usable nodes.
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

// capacityOf is what the usable nodes have free, plus what our pods hold on any node.
// The home scheduler takes the latter off again.
func capacityOf(chosen platform, nodes []*remoteNode, tenants []*tenant) v1.ResourceList {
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
	taken := map[string]amounts{}
	for _, t := range tenants {
		if taken[t.node] == nil {
			taken[t.node] = amounts{}
		}
		for name, amount := range t.requests {
			taken[t.node][name] += amount
			if t.ours {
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
