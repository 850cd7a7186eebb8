package admission

import (
	"slices"

	v1 "k8s.io/api/core/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/component-helpers/scheduling/corev1/nodeaffinity"
	"k8s.io/utils/ptr"

	"github.com/vkubelet/vkubelet/kube/node"
)

// pinning is how narrowly a pod selects its nodes. A greater one is narrower.
type pinning int

const (
	unpinned pinning = iota
	// toOtherNodesOfProvider selects the provider, and also labels that this agent's Nodes lack.
	toOtherNodesOfProvider
	toProvider
	toNode
)

// pinningOf returns, for a pinned pod, a Node of this agent to check it against.
func (r *Reviewer) pinningOf(pod *v1.Pod) (pinning, *v1.Node) {
	if name := pod.Spec.NodeName; name != "" {
		if !r.NodeNames.Has(name) {
			return unpinned, nil
		}
		return toNode, r.Node(name)
	}
	closest := r.pinningOfTerms(requiredTerms(&pod.Spec))
	for key, value := range pod.Spec.NodeSelector {
		closest = max(closest, r.pinningOfLabel(key, []string{value}))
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
		return toOtherNodesOfProvider, candidate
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

// pinningOfTerms is that of the loosest term, since any one of them will do for the scheduler.
func (r *Reviewer) pinningOfTerms(terms []v1.NodeSelectorTerm) pinning {
	if len(terms) == 0 {
		return unpinned
	}
	loosest := toNode
	for _, term := range terms {
		closest := unpinned
		for _, label := range term.MatchExpressions {
			if label.Operator == v1.NodeSelectorOpIn {
				closest = max(closest, r.pinningOfLabel(label.Key, label.Values))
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

func (r *Reviewer) pinningOfLabel(key string, values []string) pinning {
	switch {
	case key == v1.LabelHostname && r.NodeNames.HasAll(values...):
		return toNode
	case key == node.ProviderLabel && slices.Equal(slices.Compact(slices.Clone(values)), []string{r.Provider}):
		return toProvider
	}
	return unpinned
}
