package admission

import (
	"slices"

	v1 "k8s.io/api/core/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/component-helpers/scheduling/corev1/nodeaffinity"
	"k8s.io/utils/ptr"

	"github.com/vkubelet/vkubelet/kube/node"
)

// VirtualNode distinguishes the DaemonSets that were meant for it from those that run on every node.
type VirtualNode struct {
	Node *v1.Node
	// Taint is the configured one, whether or not the Node has it.
	Taint v1.Taint
}

// CameByBlanketToleration reports whether a DaemonSet's pod tolerates taints of any key, and
// names this kind of node nowhere. The DaemonSet's controller replaces the required node
// affinity of each pod with the node's name, so NamedByTemplate must be asked too.
func (n VirtualNode) CameByBlanketToleration(pod *v1.Pod) bool {
	blanket := func(t v1.Toleration) bool { return t.Key == "" && t.Operator == v1.TolerationOpExists }
	return StaysPending(pod) && slices.ContainsFunc(pod.Spec.Tolerations, blanket) && !n.namedBy(&pod.Spec)
}

// NamedByTemplate reports whether a DaemonSet's template names this node or its kind.
func (n VirtualNode) NamedByTemplate(template *v1.PodSpec) bool {
	byName := func(term v1.NodeSelectorTerm) bool {
		return n.meets(term) && slices.ContainsFunc(term.MatchFields, func(field v1.NodeSelectorRequirement) bool {
			return field.Key == metav1.ObjectNameField && field.Operator == v1.NodeSelectorOpIn
		})
	}
	return template.NodeName != "" || n.namedBy(template) || slices.ContainsFunc(requiredTerms(template), byName)
}

func (n VirtualNode) namedBy(spec *v1.PodSpec) bool {
	for key, value := range spec.NodeSelector {
		if n.isOwnLabel(key, value) {
			return true
		}
	}
	preferred := func(p v1.PreferredSchedulingTerm) bool { return n.namedByTerm(p.Preference) }
	affinity := ptr.Deref(ptr.Deref(spec.Affinity, v1.Affinity{}).NodeAffinity, v1.NodeAffinity{})
	return slices.ContainsFunc(spec.Tolerations, n.namedByToleration) ||
		slices.ContainsFunc(requiredTerms(spec), n.namedByTerm) ||
		slices.ContainsFunc(affinity.PreferredDuringSchedulingIgnoredDuringExecution, preferred)
}

// namedByToleration also accepts the default taint, which names virtual nodes whatever taint this one has.
func (n VirtualNode) namedByToleration(t v1.Toleration) bool {
	names := func(key, value string) bool {
		return t.Key == key && (t.Operator == v1.TolerationOpExists || t.Value == value)
	}
	return names(n.Taint.Key, n.Taint.Value) || names(node.ProviderLabel, n.Node.Labels[node.ProviderLabel])
}

// namedByTerm ignores NotIn and DoesNotExist, which a real node meets as well.
func (n VirtualNode) namedByTerm(term v1.NodeSelectorTerm) bool {
	return n.meets(term) && slices.ContainsFunc(term.MatchExpressions, func(label v1.NodeSelectorRequirement) bool {
		return label.Operator == v1.NodeSelectorOpIn && n.isOwnLabel(label.Key, n.Node.Labels[label.Key]) ||
			label.Operator == v1.NodeSelectorOpExists && label.Key == node.ProviderLabel
	})
}

func (n VirtualNode) meets(term v1.NodeSelectorTerm) bool {
	// A term that cannot be parsed matches nothing, as in the scheduler.
	match, _ := nodeaffinity.NewLazyErrorNodeSelector(&v1.NodeSelector{NodeSelectorTerms: []v1.NodeSelectorTerm{term}}).Match(n.Node)
	return match
}

// isOwnLabel reports whether this node has the label and no real one does. Its OS, its
// zone and the operator's labels may all be shared.
func (n VirtualNode) isOwnLabel(key, value string) bool {
	own := key == node.ProviderLabel || key == v1.LabelHostname || key == node.TypeLabel && value == node.VirtualType
	return own && n.Node.Labels[key] == value
}
