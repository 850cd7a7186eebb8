package podspec

import (
	"math"
	"time"

	v1 "k8s.io/api/core/v1"
)

// ActiveUntil is when the pod's activeDeadlineSeconds run out, or zero if it has none or has not started.
// It comes from the spec and the status alone, so every agent agrees on it. As under the
// kubelet, it is a time of day, which a step of the clock brings nearer or puts off.
func ActiveUntil(pod *v1.Pod, status *v1.PodStatus) (until time.Time, limited bool) {
	limit, start := pod.Spec.ActiveDeadlineSeconds, status.StartTime
	if limit == nil || start == nil {
		return time.Time{}, false
	}
	// The cap keeps the Duration from overflowing.
	return start.Add(time.Duration(min(*limit, math.MaxInt32)) * time.Second), true
}
