package offline

import (
	"errors"
	"fmt"
	"slices"

	v1 "k8s.io/api/core/v1"
	"k8s.io/klog/v2"

	"github.com/vkubelet/vkubelet/agent/config"
	"github.com/vkubelet/vkubelet/kube/inputs"
	"github.com/vkubelet/vkubelet/provider"
	"github.com/vkubelet/vkubelet/provider/podspec"
)

// mendedOnline ends the reasons that are about a file.
const mendedOnline provider.Fix = "the agent writes it when it next reaches the API server"

// WhyHeld says why the pod would not start with no API server, with a provider.Fix if one would help.
// It is nil if the pod would. The pod need not be one of Pods. It reads the pod's files.
func (s *Store) WhyHeld(pod *v1.Pod) error {
	if podspec.IsStatic(pod) {
		return nil
	}
	s.mu.Lock()
	node := s.node
	_, known := s.pods[pod.UID]
	s.mu.Unlock()
	if why := s.whyRuledOut(pod, node); why != nil {
		return why
	}
	err := errNotKept
	if known {
		_, err = s.disk.pod(pod.UID)
	}
	if err != nil {
		return fmt.Errorf("it needs its own record, but %w; %w", err, mendedOnline)
	}
	return s.whyIncomplete(pod)
}

// whyRuledOut gives the reasons that do not depend on what is on disk. The node may be nil.
func (s *Store) whyRuledOut(pod *v1.Pod, node *v1.Node) error {
	switch {
	case pod.DeletionTimestamp != nil:
		return errors.New("it is terminating")
	case provider.IsTerminal(pod.Status.Phase):
		return errors.New("it has finished")
	case s.policy == config.OfflineNone:
		return errors.New("VKUBELET_OFFLINE_PODS is none")
	}
	if why := whyEvicted(pod, node); why != "" && s.policy != config.OfflineAll {
		return fmt.Errorf("%s, so it may run elsewhere by now; %w", why,
			provider.Fix("tolerate that taint with no time limit, or set VKUBELET_OFFLINE_PODS=all"))
	}
	for _, ref := range inputs.References(pod) {
		if ref.Needed && !s.keeps(ref.Source) {
			return fmt.Errorf("it needs %s for %s, but Secrets are not kept on disk; %w", ref.Source, ref.Use,
				provider.Fix("set VKUBELET_OFFLINE_SECRETS=true while the node is online"))
		}
	}
	return nil
}

// whyEvicted says why the cluster would take the pod from the node while that is unreachable.
// As in the taint-eviction controller, each NoExecute taint is judged by the first toleration that matches it.
func whyEvicted(pod *v1.Pod, node *v1.Node) string {
	taints := []v1.Taint{{Key: v1.TaintNodeUnreachable, Effect: v1.TaintEffectNoExecute}}
	if node != nil {
		taints = append(taints, node.Spec.Taints...)
	}
	for _, taint := range taints {
		if taint.Effect != v1.TaintEffectNoExecute {
			continue
		}
		i := slices.IndexFunc(pod.Spec.Tolerations, func(t v1.Toleration) bool { return t.ToleratesTaint(klog.Background(), &taint, true) })
		if i < 0 {
			return "it does not tolerate " + taint.ToString()
		}
		if seconds := pod.Spec.Tolerations[i].TolerationSeconds; seconds != nil {
			return fmt.Sprintf("it tolerates %s for only %d s", taint.ToString(), max(*seconds, 0))
		}
	}
	return ""
}

// whyIncomplete names an object that the pod needs and cannot have.
func (s *Store) whyIncomplete(pod *v1.Pod) error {
	if _, err := s.disk.ClusterServices(); err != nil {
		return fmt.Errorf("it needs the record of the cluster's API and DNS Services, but %w; %w", err, mendedOnline)
	}
	if inputs.HasServiceLinks(pod) {
		if _, err := s.disk.services(pod.Namespace); err != nil {
			return fmt.Errorf("it needs the list of Services in namespace %s, but %w; %w", pod.Namespace, err, mendedOnline)
		}
	}
	// A pod may name one object many times.
	absent := map[inputs.Source]bool{}
	for _, ref := range inputs.References(pod) {
		if !ref.Needed {
			continue
		}
		if _, checked := absent[ref.Source]; !checked {
			found, err := s.disk.source(ref.Source)
			if err == nil && ref.Source.Kind == inputs.SecretKind && s.disk.aead != nil {
				_, err = s.disk.Secret(ref.Source)
			}
			if err != nil {
				return fmt.Errorf("it needs %s for %s, but %w; %w", ref.Source, ref.Use, err, mendedOnline)
			}
			absent[ref.Source] = found.Absent
		}
		if absent[ref.Source] && !ref.Optional {
			return fmt.Errorf("it needs %s for %s, which did not exist when the node was last online; %w", ref.Source, ref.Use, provider.Fix("create it"))
		}
	}
	return nil
}
