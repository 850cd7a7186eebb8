package cluster

import (
	"context"
	"maps"
	"slices"
	"strings"

	v1 "k8s.io/api/core/v1"

	"github.com/vkubelet/vkubelet/provider"
)

// handOverGate keeps a new remote pod from running until the home pod has a record
// of it. Whenever an agent dies, the next one can thus tell whether the pod may have run.
const handOverGate = ownPrefix + "hand-over"

func isGated(remote *v1.Pod) bool {
	return slices.Contains(remote.Spec.SchedulingGates, v1.PodSchedulingGate{Name: handOverGate})
}

// remotePod returns the pod to create, for the remote nodes that have the given labels.
func (o owner) remotePod(ctx context.Context, home *v1.Pod, in provider.Inputs, nodeSelector map[string]string) (*v1.Pod, error) {
	remote := &v1.Pod{ObjectMeta: o.meta(home.Namespace, home.Name, podName(home.Name, home.UID)), Spec: *home.Spec.DeepCopy()}
	state := appliedOf(home)
	maps.Copy(remote.Labels, state.Labels)
	maps.Copy(remote.Annotations, state.Annotations)
	remote.Labels[uidKey], remote.Labels[namespaceKey] = string(home.UID), home.Namespace
	remote.Annotations[appliedKey] = state.String()

	spec := &remote.Spec
	spec.EphemeralContainers = nil // they can only be added
	spec.ServiceAccountName, spec.DeprecatedServiceAccount = "", ""
	spec.AutomountServiceAccountToken, spec.EnableServiceLinks = new(false), new(false)
	setHostname(spec, home)
	setScheduling(spec, nodeSelector)
	spec.Affinity, spec.TopologySpreadConstraints = o.remoteAffinity(home), remoteSpread(home)
	for _, container := range containersOf(spec) {
		if err := setHomeEnv(ctx, container, home, in); err != nil {
			return nil, err
		}
	}
	referencesOf(spec).pointAtMirrors()
	files, mode := filesName(home), tokenMode(spec)
	for i := range spec.Volumes {
		pointAtFiles(&spec.Volumes[i], files, mode)
	}
	if needsHosts(home, nodeSelector) {
		mountHosts(spec, files)
	}
	return remote, nil
}

func remoteEphemeral(ctx context.Context, home *v1.Pod, index int, in provider.Inputs) (v1.EphemeralContainer, error) {
	remote := home.Spec.EphemeralContainers[index].DeepCopy()
	err := setHomeEnv(ctx, asContainer(remote), home, in)
	var named references
	named.addContainer(asContainer(remote))
	named.pointAtMirrors()
	return *remote, err
}

// setScheduling drops what has done its work at home, or names things that exist only there.
func setScheduling(spec *v1.PodSpec, nodeSelector map[string]string) {
	spec.NodeName, spec.SchedulerName, spec.NodeSelector = "", "", nodeSelector
	spec.PriorityClassName, spec.Priority, spec.PreemptionPolicy, spec.Overhead = "", nil, nil, nil
	spec.ReadinessGates, spec.ActiveDeadlineSeconds, spec.EvictionResponders, spec.SchedulingGroup = nil, nil, nil, nil
	spec.SchedulingGates = []v1.PodSchedulingGate{{Name: handOverGate}}
	spec.Tolerations = slices.DeleteFunc(spec.Tolerations, func(t v1.Toleration) bool {
		nodeIsAway := t.Key == v1.TaintNodeNotReady || t.Key == v1.TaintNodeUnreachable
		return t.Key == "" || keepsUsOff(t.Key) && (!nodeIsAway || t.Effect != v1.TaintEffectNoExecute)
	})
}

// keepsUsOff reports whether no pod of ours is placed on a node with the taint, whatever it tolerates at home.
func keepsUsOff(taint string) bool {
	return taint == "CriticalAddonsOnly" || slices.ContainsFunc([]string{ownPrefix, "node.kubernetes.io/", "node-role.kubernetes.io/"},
		func(prefix string) bool { return strings.HasPrefix(taint, prefix) })
}
