package cluster

import (
	"cmp"
	"maps"
	"net"
	"slices"
	"strings"

	v1 "k8s.io/api/core/v1"
	"k8s.io/apimachinery/pkg/util/validation"

	"github.com/vkubelet/vkubelet/provider"
)

// handOverGate keeps a new remote pod from running until the home pod has a record
// of it. Whenever an agent dies, the next one can thus tell whether the pod may have run.
const handOverGate = ownPrefix + "hand-over"

func isGated(remote *v1.Pod) bool {
	return slices.Contains(remote.Spec.SchedulingGates, v1.PodSchedulingGate{Name: handOverGate})
}

// remotePod returns the pod to create, for the remote nodes that have the given labels.
func (o owner) remotePod(home *v1.Pod, in provider.Inputs, nodeSelector map[string]string) (*v1.Pod, error) {
	remote := &v1.Pod{ObjectMeta: o.meta(home.Namespace, home.Name, podName(home.Name, home.UID)), Spec: *home.Spec.DeepCopy()}
	state := appliedOf(home)
	maps.Copy(remote.Labels, state.Labels)
	maps.Copy(remote.Annotations, state.Annotations)
	remote.Labels[uidKey], remote.Annotations[appliedKey] = string(home.UID), state.String()

	spec := &remote.Spec
	spec.EphemeralContainers = nil // they can only be added
	spec.ServiceAccountName, spec.DeprecatedServiceAccount = "", ""
	spec.AutomountServiceAccountToken, spec.EnableServiceLinks = new(false), new(false)
	setHostname(spec, home.Name)
	setScheduling(spec, nodeSelector)
	referencesOf(spec).pointAtMirrors()
	for i := range spec.Volumes {
		pointAtFiles(&spec.Volumes[i], filesName(home))
	}
	for _, container := range containersOf(spec) {
		if err := setHomeEnv(container, in); err != nil {
			return nil, err
		}
	}
	return remote, nil
}

func remoteEphemeral(home *v1.EphemeralContainer, in provider.Inputs) (v1.EphemeralContainer, error) {
	remote := home.DeepCopy()
	var named references
	named.addContainer(asContainer(remote))
	named.pointAtMirrors()
	err := setHomeEnv(asContainer(remote), in)
	return *remote, err
}

func setHostname(spec *v1.PodSpec, homeName string) {
	if spec.Hostname != "" {
		return
	}
	atHome := strings.TrimRight(homeName[:min(len(homeName), validation.DNS1123LabelMaxLength)], "-.")
	spec.Hostname = dnsLabel(atHome, validation.DNS1123LabelMaxLength)
	// Only the override can hold dots. A cluster that lacks the field drops it.
	if spec.Hostname != atHome && !spec.HostNetwork && spec.SetHostnameAsFQDN == nil {
		spec.HostnameOverride = cmp.Or(spec.HostnameOverride, &atHome)
	}
}

// setScheduling drops what has done its work at home, or names things that exist only there.
func setScheduling(spec *v1.PodSpec, nodeSelector map[string]string) {
	spec.NodeName, spec.SchedulerName, spec.NodeSelector = "", "", nodeSelector
	spec.Affinity, spec.TopologySpreadConstraints, spec.SchedulingGroup = nil, nil, nil
	spec.PriorityClassName, spec.Priority, spec.PreemptionPolicy, spec.Overhead = "", nil, nil, nil
	spec.ReadinessGates, spec.ActiveDeadlineSeconds, spec.EvictionResponders = nil, nil, nil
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

// setHomeEnv makes the variables tell of the home pod and the home API server.
func setHomeEnv(container *v1.Container, in provider.Inputs) error {
	for i, variable := range container.Env {
		if variable.ValueFrom == nil || variable.ValueFrom.FieldRef == nil || strings.HasPrefix(variable.ValueFrom.FieldRef.FieldPath, "status.") {
			continue
		}
		value, err := in.Field(variable.ValueFrom.FieldRef.FieldPath)
		if err != nil {
			return err
		}
		container.Env[i] = v1.EnvVar{Name: variable.Name, Value: strings.ReplaceAll(value, "$", "$$")}
	}
	services, err := in.ServiceEnv()
	if err != nil {
		return err
	}
	// First, so that the container's own can refer to them and replace them.
	container.Env = append(apiServerEnv(services), container.Env...)
	return nil
}

// apiServerEnv sets every variable that the remote kubelet would, whose own API
// server is always on port 443 of a Service.
func apiServerEnv(services []provider.EnvVar) []v1.EnvVar {
	home := map[string]string{}
	for _, variable := range services {
		home[variable.Name] = variable.Value
	}
	host, port := home["KUBERNETES_SERVICE_HOST"], home["KUBERNETES_SERVICE_PORT"]
	address := "tcp://" + net.JoinHostPort(host, port)
	vars := []v1.EnvVar{
		{Name: "KUBERNETES_SERVICE_HOST", Value: host},
		{Name: "KUBERNETES_SERVICE_PORT", Value: port},
		{Name: "KUBERNETES_SERVICE_PORT_HTTPS", Value: port},
		{Name: "KUBERNETES_PORT", Value: address},
	}
	for _, number := range slices.Compact([]string{"443", cmp.Or(port, "443")}) {
		link := "KUBERNETES_PORT_" + number + "_TCP"
		vars = append(vars, v1.EnvVar{Name: link, Value: address}, v1.EnvVar{Name: link + "_PROTO", Value: "tcp"},
			v1.EnvVar{Name: link + "_PORT", Value: port}, v1.EnvVar{Name: link + "_ADDR", Value: host})
	}
	return vars
}
