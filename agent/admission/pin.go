package admission

import (
	"slices"

	v1 "k8s.io/api/core/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/component-helpers/scheduling/corev1/nodeaffinity"
	"k8s.io/utils/ptr"

	"github.com/vkubelet/vkubelet/kube/node"
)

// pin is how closely a pod is confined; a greater one is closer.
type pin int

const (
	unpinned pin = iota
	// toPeers is to the provider, with other labels that this agent's Nodes lack.
	toPeers
	toProvider
	toNode
)

// pinOf returns, for a pinned pod, a Node of this agent that can speak for it.
func (r *Reviewer) pinOf(pod *v1.Pod) (pin, *v1.Node) {
	if name := pod.Spec.NodeName; name != "" {
		if !r.NodeNames.Has(name) {
			return unpinned, nil
		}
		return toNode, r.Node(name)
	}
	closest := r.pinOfTerms(requiredTerms(&pod.Spec))
	for key, value := range pod.Spec.NodeSelector {
		closest = max(closest, r.pinOfLabel(key, []string{value}))
	}
	if closest == unpinned {
		return unpinned, nil
	}
	required := nodeaffinity.GetRequiredNodeAffinity(pod)
	var candidate *v1.Node
	for name := range r.NodeNames {
		candidate = r.Node(name)
		if match, _ := required.Match(candidate); match { // a term that cannot be parsed matches nothing
			return closest, candidate
		}
	}
	if !namesNodes(pod) {
		return toPeers, candidate
	}
	return unpinned, nil
}

func requiredTerms(spec *v1.PodSpec) []v1.NodeSelectorTerm {
	nodes := ptr.Deref(ptr.Deref(spec.Affinity, v1.Affinity{}).NodeAffinity, v1.NodeAffinity{})
	return ptr.Deref(nodes.RequiredDuringSchedulingIgnoredDuringExecution, v1.NodeSelector{}).NodeSelectorTerms
}

// namesNodes reports whether the pod chooses among nodes by their names.
func namesNodes(pod *v1.Pod) bool {
	_, named := pod.Spec.NodeSelector[v1.LabelHostname]
	return named || slices.ContainsFunc(requiredTerms(&pod.Spec), func(term v1.NodeSelectorTerm) bool {
		return len(term.MatchFields) > 0 ||
			slices.ContainsFunc(term.MatchExpressions, func(label v1.NodeSelectorRequirement) bool { return label.Key == v1.LabelHostname })
	})
}

// pinOfTerms is that of the loosest term, since any one of them will do for the scheduler.
func (r *Reviewer) pinOfTerms(terms []v1.NodeSelectorTerm) pin {
	if len(terms) == 0 {
		return unpinned
	}
	loosest := toNode
	for _, term := range terms {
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
	case key == node.ProviderLabel && slices.Equal(slices.Compact(slices.Clone(values)), []string{r.Provider}):
		return toProvider
	}
	return unpinned
}
