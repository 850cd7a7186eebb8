//go:build linux

package container

import (
	"cmp"
	"slices"
	"strings"

	v1 "k8s.io/api/core/v1"
	"k8s.io/apimachinery/pkg/util/validation/field"
	"k8s.io/utils/ptr"

	"github.com/vkubelet/vkubelet/provider/podspec"
	"github.com/vkubelet/vkubelet/provider/supervisor"
	"github.com/vkubelet/vkubelet/provider/supervisor/containerspec"
	"github.com/vkubelet/vkubelet/provider/supervisor/sysctls"
)

// Check adds to the table's refusals those that depend on a value, a setting or the host.
func (r *ociRuntime) Check(pod *v1.Pod) error {
	refused, spec := podspec.ContainerProvider().Refusals(pod), field.NewPath("spec")
	// These two have the kubelet's own reasons, unless the pod also has an unsupported field.
	if err := cmp.Or(sysctls.Check(pod, r.settings.UnsafeSysctls), r.appArmor.check(pod)); err != nil {
		return refused.Join(err)
	}
	for i, volume := range pod.Spec.Volumes {
		refused.Add(volume.EmptyDir != nil && strings.HasPrefix(string(volume.EmptyDir.Medium), string(v1.StorageMediumHugePages)),
			spec.Child("volumes").Index(i).Child("emptyDir", "medium"), "huge pages are not supported")
	}
	r.checkUsers(&refused, pod)
	r.checkSeccomp(&refused, supervisor.PodSecurity(pod).SeccompProfile, spec.Child("securityContext"))
	// On a host without SELinux, labels mean nothing to the kubelet either.
	const noLabels = "SELinux labels are not supported, except the type spc_t"
	var inheritsLabel bool
	for _, ctr := range supervisor.PodContainers(pod) {
		own, path := ptr.Deref(ctr.SecurityContext, v1.SecurityContext{}), ctr.Path.Child("securityContext")
		r.checkSeccomp(&refused, own.SeccompProfile, path)
		labelled := r.facts.seLinux && containerspec.AsksForSELinuxLabel(supervisor.Security(pod, ctr.Container))
		refused.AddNodeLocal(labelled && own.SELinuxOptions != nil, path.Child("seLinuxOptions"), noLabels)
		inheritsLabel = inheritsLabel || labelled && own.SELinuxOptions == nil
		for i, added := range ptr.Deref(own.Capabilities, v1.Capabilities{}).Add {
			name := containerspec.CapabilityName(string(added))
			refused.AddNodeLocal(name != containerspec.AllCapabilities && !slices.Contains(r.facts.capabilities, name),
				path.Child("capabilities", "add").Index(i), "this node has no capability "+name)
		}
	}
	refused.AddNodeLocal(inheritsLabel, spec.Child("securityContext", "seLinuxOptions"), noLabels)
	return refused.Err()
}

func (r *ociRuntime) checkSeccomp(refused *podspec.Refusals, profile *v1.SeccompProfile, path *field.Path) {
	refused.AddNodeLocal(profile != nil && profile.Type != v1.SeccompProfileTypeUnconfined && !r.facts.seccomp,
		path.Child("seccompProfile"), "this node's kernel has no seccomp")
}

// podSysctls returns the pod's sysctls, after the defaults with which current runtimes
// let an unprivileged pod bind any port and ping.
func podSysctls(pod *v1.Pod) []v1.Sysctl {
	var defaults []v1.Sysctl
	if !pod.Spec.HostNetwork {
		defaults = []v1.Sysctl{
			{Name: "net.ipv4.ip_unprivileged_port_start", Value: "0"},
			{Name: "net.ipv4.ping_group_range", Value: "0 2147483647"},
		}
	}
	return append(defaults, supervisor.PodSecurity(pod).Sysctls...)
}
