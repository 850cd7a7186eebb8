package admission

import (
	"slices"

	v1 "k8s.io/api/core/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/component-helpers/scheduling/corev1/nodeaffinity"

	"github.com/vkubelet/vkubelet/kube/node"
)

// pin is how closely a pod is confined; a greater one is closer.
type pin int

const (
	unpinned pin = iota
	toProvider
	toNode
)

// pinOf returns, for a pinned pod, a Node of this agent that it is aimed at.
func (r *Reviewer) pinOf(pod *v1.Pod) (pin, *v1.Node) {
	if name := pod.Spec.NodeName; name != "" {
		if !r.NodeNames.Has(name) {
			return unpinned, nil
		}
		return toNode, r.Node(name)
	}
	closest := r.pinOfAffinity(pod.Spec.Affinity)
	for key, value := range pod.Spec.NodeSelector {
		closest = max(closest, r.pinOfLabel(key, []string{value}))
	}
	if closest == unpinned {
		return unpinned, nil
	}
	required := nodeaffinity.GetRequiredNodeAffinity(pod)
	for name := range r.NodeNames {
		candidate := r.Node(name)
		if match, _ := required.Match(candidate); match { // a term that cannot be parsed matches nothing
			return closest, candidate
		}
	}
	return unpinned, nil
}

// pinOfAffinity is that of the loosest term, since any one of them will do for the scheduler.
func (r *Reviewer) pinOfAffinity(affinity *v1.Affinity) pin {
	if affinity == nil || affinity.NodeAffinity == nil {
		return unpinned
	}
	required := affinity.NodeAffinity.RequiredDuringSchedulingIgnoredDuringExecution
	if required == nil || len(required.NodeSelectorTerms) == 0 {
		return unpinned
	}
	loosest := toNode
	for _, term := range required.NodeSelectorTerms {
		closest := unpinned
		for _, label := range term.MatchExpressions {
			if label.Operator == v1.NodeSelectorOpIn {
				closest = max(closest, r.pinOfLabel(label.Key, label.Values))
			}
		}
		for _, field := range term.MatchFields {
			if field.Operator == v1.NodeSelectorOpIn && field.Key == metav1.ObjectNameField && r.NodeNames.HasAll(field.Values...) {
				closest = toNode
			}
		}
		loosest = min(loosest, closest)
	}
	return loosest
}

func (r *Reviewer) pinOfLabel(key string, values []string) pin {
	switch {
	case key == v1.LabelHostname && r.NodeNames.HasAll(values...):
		return toNode
	case key == node.ProviderLabel && !slices.ContainsFunc(values, func(value string) bool { return value != r.Provider }):
		return toProvider
	}
	return unpinned
}
