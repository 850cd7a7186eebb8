package supervisor

import (
	"cmp"

	v1 "k8s.io/api/core/v1"
	"k8s.io/utils/ptr"
)

// PodSecurity is the pod's security context, empty if it has none.
func PodSecurity(pod *v1.Pod) v1.PodSecurityContext {
	return ptr.Deref(pod.Spec.SecurityContext, v1.PodSecurityContext{})
}

// Security is the container's security context, with the pod's filling its gaps.
func Security(pod *v1.Pod, container *v1.Container) v1.SecurityContext {
	own, shared := ptr.Deref(container.SecurityContext, v1.SecurityContext{}), PodSecurity(pod)
	own.RunAsUser = cmp.Or(own.RunAsUser, shared.RunAsUser)
	own.RunAsGroup = cmp.Or(own.RunAsGroup, shared.RunAsGroup)
	own.RunAsNonRoot = cmp.Or(own.RunAsNonRoot, shared.RunAsNonRoot)
	own.SELinuxOptions = cmp.Or(own.SELinuxOptions, shared.SELinuxOptions)
	own.SeccompProfile = cmp.Or(own.SeccompProfile, shared.SeccompProfile)
	own.AppArmorProfile = cmp.Or(own.AppArmorProfile, shared.AppArmorProfile)
	return own
}

// ExtraGroups are the pod's fsGroup and supplemental groups.
func ExtraGroups(pod *v1.Pod) []uint32 {
	var groups []uint32
	security := PodSecurity(pod)
	if security.FSGroup != nil {
		groups = append(groups, uint32(*security.FSGroup))
	}
	for _, group := range security.SupplementalGroups {
		groups = append(groups, uint32(group))
	}
	return groups
}
