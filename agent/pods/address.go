package pods

import (
	"strings"
	"time"

	v1 "k8s.io/api/core/v1"

	"github.com/vkubelet/vkubelet/kube/podsync"
	"github.com/vkubelet/vkubelet/provider"
)

// remoteAddress returns the condition that shows a pod's unrouted addresses, if it has
// any. As with published ones, the last stay until the provider reports others.
func remoteAddress(pod *v1.Pod, previous *v1.PodStatus, report provider.Status, now time.Time) []v1.PodCondition {
	before, addresses := podsync.Condition(previous, provider.RemoteAddressCondition), strings.Join(report.UnroutedIPs, ",")
	switch {
	case len(report.PodIPs) > 0, before == nil && addresses == "":
		return nil
	case before != nil && (addresses == "" || addresses == before.Message):
		return []v1.PodCondition{*before}
	}
	return []v1.PodCondition{{
		Type:               provider.RemoteAddressCondition,
		Status:             v1.ConditionTrue,
		Reason:             "PodsNotRouted",
		Message:            addresses,
		ObservedGeneration: pod.Generation,
		LastTransitionTime: *wholeSeconds(now),
	}}
}
