package cluster

import (
	"cmp"
	"context"
	"maps"
	"slices"
	"strings"

	v1 "k8s.io/api/core/v1"
	"k8s.io/apimachinery/pkg/util/validation"

	"github.com/vkubelet/vkubelet/provider"
	"github.com/vkubelet/vkubelet/provider/cluster/exports"
	"github.com/vkubelet/vkubelet/provider/cluster/remoteapi"
	"github.com/vkubelet/vkubelet/provider/podspec"
)

// handOverGate keeps a new remote pod from running until the home pod has a record
// of it. Whenever an agent dies, the next one can thus tell whether the pod may have run.
const handOverGate = remoteapi.KeyPrefix + "hand-over"

func isGated(remote *v1.Pod) bool {
	return slices.Contains(remote.Spec.SchedulingGates, v1.PodSchedulingGate{Name: handOverGate})
}

// remotePod returns the pod to create, for the remote nodes that have the given labels.
func remotePod(ctx context.Context, owner remoteapi.Owner, home *v1.Pod, in provider.Inputs, nodeSelector map[string]string, access exports.Access) (*v1.Pod, error) {
	remote := &v1.Pod{ObjectMeta: owner.ObjectMeta(home.Namespace, home.Name, remotePodName(home.Name, home.UID)), Spec: *home.Spec.DeepCopy()}
	applied := appliedStateOf(home)
	maps.Copy(remote.Labels, applied.Labels)
	maps.Copy(remote.Annotations, applied.Annotations)
	remote.Labels[uidKey], remote.Labels[remoteapi.NamespaceKey] = string(home.UID), home.Namespace
	remote.Annotations[remoteapi.AppliedKey] = applied.String()

	spec := &remote.Spec
	spec.EphemeralContainers = nil // they can only be added
	spec.ServiceAccountName, spec.DeprecatedServiceAccount = "", ""
	spec.AutomountServiceAccountToken, spec.EnableServiceLinks = new(false), new(false)
	access.Apply(remote)
	setHostname(spec, home)
	setScheduling(spec, nodeSelector)
	spec.Tolerations = remoteTolerations(remote)
	spec.Affinity, spec.TopologySpreadConstraints = remoteAffinity(owner, home), remoteSpread(home)
	for _, container := range podspec.Containers(remote) {
		if err := setHomeEnv(ctx, container.Container, home, in, access.Env); err != nil {
			return nil, err
		}
	}
	referencesOf(remote).pointAtMirrors()
	files, mode := filesSecretName(home), tokenMode(spec)
	for i := range spec.Volumes {
		pointAtFilesSecret(&spec.Volumes[i], files, mode)
	}
	if needsHosts(home, nodeSelector, access.AwaitsAddress) {
		mountHosts(remote, files, hasFullName(home), access.AwaitsAddress)
	}
	return remote, nil
}

func remoteEphemeral(ctx context.Context, home *v1.Pod, index int, in provider.Inputs, links []v1.EnvVar) (v1.EphemeralContainer, error) {
	remote := home.Spec.EphemeralContainers[index].DeepCopy()
	err := setHomeEnv(ctx, asContainer(remote), home, in, links)
	envReferencesOf(remote.EnvFrom, remote.Env).pointAtMirrors()
	return *remote, err
}

// setScheduling drops the fields that the home cluster has acted on, or that name objects which exist only there.
func setScheduling(spec *v1.PodSpec, nodeSelector map[string]string) {
	spec.NodeName, spec.SchedulerName, spec.NodeSelector = "", "", nodeSelector
	spec.PriorityClassName, spec.Priority, spec.PreemptionPolicy, spec.Overhead = "", nil, nil, nil
	spec.ReadinessGates, spec.ActiveDeadlineSeconds, spec.EvictionResponders, spec.SchedulingGroup = nil, nil, nil, nil
	spec.SchedulingGates = []v1.PodSchedulingGate{{Name: handOverGate}}
}

// remoteTolerations leaves out those of the taints that are reserved.
func remoteTolerations(pod *v1.Pod) []v1.Toleration {
	return slices.DeleteFunc(slices.Clone(pod.Spec.Tolerations), func(t v1.Toleration) bool {
		nodeIsAway := t.Key == v1.TaintNodeNotReady || t.Key == v1.TaintNodeUnreachable
		return t.Key == "" || isReservedTaint(t.Key) && (!nodeIsAway || t.Effect != v1.TaintEffectNoExecute)
	})
}

// isReservedTaint reports whether the taint keeps all our pods off a remote node, whatever they tolerate at home.
func isReservedTaint(taint string) bool {
	return taint == "CriticalAddonsOnly" || slices.ContainsFunc([]string{remoteapi.KeyPrefix, "node.kubernetes.io/", "node-role.kubernetes.io/"},
		func(prefix string) bool { return strings.HasPrefix(taint, prefix) })
}

// hasDottedHostname reports whether the pod takes its hostname from a name that spec.hostname cannot hold.
func hasDottedHostname(home *v1.Pod) bool {
	return home.Spec.HostnameOverride == nil && !home.Spec.HostNetwork && strings.Contains(podspec.Hostname(home), ".")
}

func setHostname(spec *v1.PodSpec, home *v1.Pod) {
	spec.Hostname = cmp.Or(spec.Hostname, remoteapi.DNSLabel(podspec.Hostname(home), validation.DNS1123LabelMaxLength))
	// A cluster that lacks the override drops it. setHostnameAsFQDN would forbid it, and means nothing without a subdomain.
	if hasDottedHostname(home) {
		spec.HostnameOverride, spec.SetHostnameAsFQDN = new(podspec.Hostname(home)), nil
	}
}
