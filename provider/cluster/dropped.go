package cluster

import (
	"slices"
	"strings"

	v1 "k8s.io/api/core/v1"
	"k8s.io/utils/ptr"

	"github.com/vkubelet/vkubelet/provider"
)

// checkNothingDropped refuses a pod that asks for a feature which the remote cluster is too old
// for, or has turned off. Its API server drops such a field without a word.
func checkNothingDropped(home, remote *v1.Pod) error {
	kept := recentFeatures(remote)
	dropped := slices.DeleteFunc(recentFeatures(home), func(feature string) bool { return slices.Contains(kept, feature) })
	if len(dropped) == 0 {
		return nil
	}
	return &provider.Rejection{Reason: provider.ReasonUnsupportedField, Local: true, Message: "the remote cluster does not support " + strings.Join(dropped, ", ")}
}

// recentFeatures names the pod's fields that not every supported remote cluster has. Containers
// go by name, as the remote cluster may inject others.
func recentFeatures(pod *v1.Pod) (fields []string) {
	note := func(used bool, field string) {
		if used {
			fields = append(fields, field)
		}
	}
	spec := &pod.Spec
	note(spec.HostnameOverride != nil, "spec.hostnameOverride")
	note(!ptr.Deref(spec.HostUsers, true), "spec.hostUsers")
	note(spec.Resources != nil && len(spec.Resources.Requests)+len(spec.Resources.Limits) > 0, "spec.resources")
	note(spec.SecurityContext != nil && ptr.Deref(spec.SecurityContext.SupplementalGroupsPolicy, "") == v1.SupplementalGroupsPolicyStrict,
		"spec.securityContext.supplementalGroupsPolicy")
	for _, c := range containersOf(spec) {
		of := " of container " + c.Name
		note(c.RestartPolicy != nil, "restartPolicy"+of)
		note(len(c.RestartPolicyRules) > 0, "restartPolicyRules"+of)
		note(c.Lifecycle != nil && c.Lifecycle.StopSignal != nil, "lifecycle.stopSignal"+of)
		note(slices.ContainsFunc(c.VolumeMounts, func(mount v1.VolumeMount) bool {
			return ptr.Deref(mount.RecursiveReadOnly, "") == v1.RecursiveReadOnlyEnabled
		}), "volumeMounts.recursiveReadOnly"+of)
	}
	return fields
}
