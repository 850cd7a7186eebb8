//go:build linux

package container

import (
	"slices"
	"strings"

	v1 "k8s.io/api/core/v1"
	"k8s.io/apimachinery/pkg/util/validation/field"
	"k8s.io/utils/ptr"

	"github.com/vkubelet/vkubelet/provider"
	"github.com/vkubelet/vkubelet/provider/podcheck"
	"github.com/vkubelet/vkubelet/provider/supervisor"
)

func (r *ociRuntime) Check(pod *v1.Pod) error {
	if err := checkSysctls(pod, r.options.UnsafeSysctls); err != nil {
		return err
	}
	var refused podcheck.Refusals
	spec := field.NewPath("spec")
	refused.If(!ptr.Deref(pod.Spec.HostUsers, true), spec.Child("hostUsers"), "user namespaces are not supported")
	for i := range pod.Spec.Volumes {
		volume, path := &pod.Spec.Volumes[i], spec.Child("volumes").Index(i)
		switch {
		case provider.HasFiles(volume), volume.HostPath != nil, isClaim(volume):
		case volume.EmptyDir != nil:
			refused.If(strings.HasPrefix(string(volume.EmptyDir.Medium), string(v1.StorageMediumHugePages)),
				path.Child("emptyDir", "medium"), "huge pages are not supported")
		default:
			refused.If(true, path.Child(podcheck.VolumeKind(volume)),
				"there are no CSI drivers or volume plugins: use emptyDir, hostPath, or a claim of a local volume")
		}
	}
	shared := supervisor.PodSecurity(pod)
	r.checkProfiles(&refused, shared.SeccompProfile, shared.AppArmorProfile, shared.SELinuxOptions, spec.Child("securityContext"))
	for _, m := range supervisor.Members(pod) {
		own, path := ptr.Deref(m.SecurityContext, v1.SecurityContext{}), m.Path.Child("securityContext")
		r.checkProfiles(&refused, own.SeccompProfile, own.AppArmorProfile, own.SELinuxOptions, path)
		for i, added := range ptr.Deref(own.Capabilities, v1.Capabilities{}).Add {
			name := capabilityName(string(added))
			refused.IfHere(name != allCapabilities && !slices.Contains(r.facts.capabilities, name),
				path.Child("capabilities", "add").Index(i), "this node has no capability "+name)
		}
	}
	return refused.Err()
}

// checkProfiles lets SELinux labels pass on a host without SELinux, where they
// mean nothing to the kubelet either.
func (r *ociRuntime) checkProfiles(refused *podcheck.Refusals, seccomp *v1.SeccompProfile, appArmor *v1.AppArmorProfile,
	seLinux *v1.SELinuxOptions, path *field.Path,
) {
	refused.IfHere(seccomp != nil && seccomp.Type != v1.SeccompProfileTypeUnconfined && !r.facts.seccomp,
		path.Child("seccompProfile"), "this node's kernel has no seccomp")
	refused.IfHere(seLinux != nil && *seLinux != v1.SELinuxOptions{} && r.facts.seLinux,
		path.Child("seLinuxOptions"), "SELinux labels are not supported")
	if appArmor != nil {
		refused.If(appArmor.Type == v1.AppArmorProfileTypeRuntimeDefault, path.Child("appArmorProfile"),
			"there is no default AppArmor profile: load one on the node and name it with the type Localhost")
		refused.IfHere(appArmor.LocalhostProfile != nil && !r.appArmor.has(*appArmor.LocalhostProfile),
			path.Child("appArmorProfile"), "this node has no such AppArmor profile loaded")
	}
}
