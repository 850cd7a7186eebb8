package admission

import (
	"cmp"
	"maps"
	"slices"

	v1 "k8s.io/api/core/v1"
	"k8s.io/apimachinery/pkg/types"
)

// Victims returns the pods that must stop for a critical pod to fit, or none if that would not help.
// As under the kubelet, no critical pod is among them, a lower QoS class goes before a higher one,
// and no pod is preempted for its host port.
func (l *Ledger) Victims(pod *v1.Pod, allocatable v1.ResourceList) []types.UID {
	wanted := usageOf(pod)
	l.mu.Lock()
	defer l.mu.Unlock()
	if l.fit(usage{bindings: wanted.bindings}, allocatable) != nil {
		return nil
	}
	trial := NewLedger()
	var candidates []types.UID
	for _, uid := range slices.Sorted(maps.Keys(l.usages)) {
		if held := l.usages[uid]; held.critical {
			trial.add(uid, held)
		} else {
			candidates = append(candidates, uid)
		}
	}
	if trial.fit(wanted, allocatable) != nil {
		return nil
	}

	// Each pod that still leaves room is spared. The small ones come first, so that there are few victims.
	slices.SortStableFunc(candidates, func(a, b types.UID) int {
		first, second := l.usages[a], l.usages[b]
		return cmp.Or(
			cmp.Compare(qosRank(second.qos), qosRank(first.qos)),
			cmp.Compare(first.amount(v1.ResourceMemory), second.amount(v1.ResourceMemory)),
			cmp.Compare(first.amount(v1.ResourceCPU), second.amount(v1.ResourceCPU)),
		)
	})
	var victims []types.UID
	for _, uid := range candidates {
		trial.add(uid, l.usages[uid])
		if trial.fit(wanted, allocatable) != nil {
			trial.remove(uid)
			victims = append(victims, uid)
		}
	}
	return victims
}

func qosRank(class v1.PodQOSClass) int {
	return slices.Index([]v1.PodQOSClass{v1.PodQOSBestEffort, v1.PodQOSBurstable, v1.PodQOSGuaranteed}, class)
}
