package cluster

import (
	"maps"
	"slices"
	"strings"

	v1 "k8s.io/api/core/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/util/validation/field"

	"github.com/vkubelet/vkubelet/provider/cluster/remoteapi"
)

// The home scheduler sees all remote nodes as one. So a pod's required inter-pod affinity
// and topology spread go to the remote scheduler too, translated to that cluster's namespaces.
//
// When a pod is added or deleted, that scheduler requeues an unschedulable pod only if the former
// matches all its terms, and it ignores namespace labels in that match. Otherwise the retry takes
// five minutes. So each home term becomes a single remote term, which selects by pod labels.

const requiredField = "requiredDuringSchedulingIgnoredDuringExecution"

func requiredTerms(spec *v1.PodSpec) (affinity, antiAffinity []v1.PodAffinityTerm) {
	if spec.Affinity != nil && spec.Affinity.PodAffinity != nil {
		affinity = spec.Affinity.PodAffinity.RequiredDuringSchedulingIgnoredDuringExecution
	}
	if spec.Affinity != nil && spec.Affinity.PodAntiAffinity != nil {
		antiAffinity = spec.Affinity.PodAntiAffinity.RequiredDuringSchedulingIgnoredDuringExecution
	}
	return affinity, antiAffinity
}

// checkAffinity refuses the requirements that the remote scheduler cannot be given.
func (c *checker) checkAffinity(spec *v1.PodSpec, nodeSelector map[string]string) {
	affinity, antiAffinity := requiredTerms(spec)
	for i, term := range affinity {
		path := field.NewPath("spec", "affinity", "podAffinity", requiredField).Index(i)
		if term.TopologyKey == v1.LabelHostname {
			c.checkTerm(term, path)
			continue
		}
		// If all remote nodes in use agree on the label, the home scheduler was right to treat them as one.
		_, fixed := nodeSelector[term.TopologyKey]
		c.AddNodeLocal(!fixed && term.TopologyKey != v1.LabelOSStable && term.TopologyKey != v1.LabelArchStable, path.Child("topologyKey"),
			"the pods to be near may run outside the remote cluster; use "+v1.LabelHostname+", or a label that the node's VKUBELET_REMOTE_NODE_SELECTOR fixes")
	}
	for i, term := range antiAffinity {
		c.checkTerm(term, field.NewPath("spec", "affinity", "podAntiAffinity", requiredField).Index(i))
	}
	for i, spread := range spec.TopologySpreadConstraints {
		if spread.WhenUnsatisfiable == v1.DoNotSchedule {
			c.checkLabels(spread.LabelSelector, field.NewPath("spec", "topologySpreadConstraints").Index(i))
		}
	}
}

func (c *checker) checkTerm(term v1.PodAffinityTerm, path *field.Path) {
	c.Add(len(selectorKeys(term.NamespaceSelector)) > 0, path.Child("namespaceSelector"), "namespaces' labels do not cross to the remote cluster; list the namespaces by name")
	c.checkLabels(term.LabelSelector, path)
}

func (c *checker) checkLabels(selector *metav1.LabelSelector, parent *field.Path) {
	c.Add(slices.ContainsFunc(selectorKeys(selector), func(key string) bool { return strings.HasPrefix(key, remoteapi.KeyPrefix) }),
		parent.Child("labelSelector"), "labels under "+remoteapi.KeyPrefix+" do not cross to the remote cluster")
}

func selectorKeys(selector *metav1.LabelSelector) []string {
	if selector == nil {
		return nil
	}
	keys := slices.Collect(maps.Keys(selector.MatchLabels))
	for _, requirement := range selector.MatchExpressions {
		keys = append(keys, requirement.Key)
	}
	return keys
}

// remoteAffinity is nil for a pod that requires nothing of the remote scheduler.
func remoteAffinity(owner remoteapi.Owner, home *v1.Pod) *v1.Affinity {
	var near, apart []v1.PodAffinityTerm
	affinity, antiAffinity := requiredTerms(&home.Spec)
	for _, term := range affinity {
		if term.TopologyKey == v1.LabelHostname {
			near = append(near, termForOwnPods(owner, term, home))
		}
	}
	for _, term := range antiAffinity {
		apart = append(apart, termForHomePods(owner, term, home))
	}
	if near == nil && apart == nil {
		return nil
	}
	return &v1.Affinity{
		PodAffinity:     &v1.PodAffinity{RequiredDuringSchedulingIgnoredDuringExecution: near},
		PodAntiAffinity: &v1.PodAntiAffinity{RequiredDuringSchedulingIgnoredDuringExecution: apart},
	}
}

// avoidUnlabelledPods extends the new pod's anti-affinity to this node's pods that an earlier
// release made. They lack the label for their home namespace.
func (c *cluster) avoidUnlabelledPods(wanted, home *v1.Pod) {
	_, antiAffinity := requiredTerms(&home.Spec)
	if len(antiAffinity) == 0 || !slices.ContainsFunc(c.activeRemotePods(), func(pod *v1.Pod) bool { return pod.Labels[remoteapi.NamespaceKey] == "" }) {
		return
	}
	terms := &wanted.Spec.Affinity.PodAntiAffinity.RequiredDuringSchedulingIgnoredDuringExecution
	for _, term := range antiAffinity {
		*terms = append(*terms, termForOwnPods(c.owner, term, home))
	}
}

// namespacesOf returns the home namespaces that a term is about, or nil for all.
func namespacesOf(term v1.PodAffinityTerm, home *v1.Pod) []string {
	switch {
	case term.NamespaceSelector != nil: // only an empty one passes the check
		return nil
	case len(term.Namespaces) == 0:
		return []string{home.Namespace}
	}
	return term.Namespaces
}

// termForOwnPods is the term for the pods of this node. It needs no matchLabelKeys, which
// the home API server has merged into the selector.
func termForOwnPods(owner remoteapi.Owner, term v1.PodAffinityTerm, home *v1.Pod) v1.PodAffinityTerm {
	remote := v1.PodAffinityTerm{TopologyKey: term.TopologyKey, LabelSelector: term.LabelSelector.DeepCopy()}
	for _, namespace := range namespacesOf(term, home) {
		remote.Namespaces = append(remote.Namespaces, owner.Namespace(namespace))
	}
	if remote.Namespaces == nil {
		remote.NamespaceSelector = &metav1.LabelSelector{}
		addRequirement(remote.LabelSelector, remoteapi.ClusterKey, owner.Cluster)
		addRequirement(remote.LabelSelector, remoteapi.NodeKey, owner.Labels()[remoteapi.NodeKey])
	}
	return remote
}

// termForHomePods is the term for the pods of all home nodes that share the remote cluster.
func termForHomePods(owner remoteapi.Owner, term v1.PodAffinityTerm, home *v1.Pod) v1.PodAffinityTerm {
	selector := term.LabelSelector.DeepCopy()
	addRequirement(selector, remoteapi.ClusterKey, owner.Cluster)
	if namespaces := namespacesOf(term, home); namespaces != nil {
		addRequirement(selector, remoteapi.NamespaceKey, namespaces...)
	}
	return v1.PodAffinityTerm{TopologyKey: term.TopologyKey, LabelSelector: selector, NamespaceSelector: &metav1.LabelSelector{}}
}

// addRequirement narrows a selector, unless it is nil and so matches nothing.
func addRequirement(selector *metav1.LabelSelector, key string, values ...string) {
	if selector != nil {
		selector.MatchExpressions = append(selector.MatchExpressions,
			metav1.LabelSelectorRequirement{Key: key, Operator: metav1.LabelSelectorOpIn, Values: values})
	}
}

// remoteSpread spreads this node's pods over the remote nodes. It omits minDomains, which the home scheduler has enforced.
func remoteSpread(home *v1.Pod) (constraints []v1.TopologySpreadConstraint) {
	for _, spread := range home.Spec.TopologySpreadConstraints {
		if spread.WhenUnsatisfiable != v1.DoNotSchedule {
			continue
		}
		remote := v1.TopologySpreadConstraint{
			MaxSkew: spread.MaxSkew, TopologyKey: spread.TopologyKey, WhenUnsatisfiable: v1.DoNotSchedule, LabelSelector: spread.LabelSelector.DeepCopy(),
			// Otherwise a node that takes no pod of ours would count as an empty domain, and block the others.
			NodeTaintsPolicy: new(v1.NodeInclusionPolicyHonor),
		}
		// Any other label is one that the operator gave the home Node, which makes it one domain. Remote nodes may lack it.
		if spread.TopologyKey != v1.LabelHostname {
			remote.WhenUnsatisfiable = v1.ScheduleAnyway
		}
		// Only some versions of the API server merge matchLabelKeys into the selector.
		for _, key := range spread.MatchLabelKeys {
			if value, found := home.Labels[key]; found && !slices.Contains(selectorKeys(spread.LabelSelector), key) {
				addRequirement(remote.LabelSelector, key, value)
			}
		}
		constraints = append(constraints, remote)
	}
	return constraints
}
