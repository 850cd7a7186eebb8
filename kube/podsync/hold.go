package podsync

import (
	"slices"
	"time"

	v1 "k8s.io/api/core/v1"
	"k8s.io/apimachinery/pkg/api/equality"

	"github.com/vkubelet/vkubelet/provider"
)

const (
	// settleTime is the longest that a settling status is held back if it has news.
	settleTime = time.Second
	// longestHold is for one that nobody is waiting for.
	longestHold = 15 * time.Second
	// firstSpacing spreads out the first statuses of a burst of pods, which say only
	// that a start has begun. Most are then overtaken by the one that says Ready.
	firstSpacing = 200 * time.Millisecond
)

// holdFor is how long a settling status may wait for its successor. The caller holds mu.
func (s *Syncer) holdFor(server *v1.Pod, previous, next *v1.PodStatus) time.Duration {
	switch {
	case server.DeletionTimestamp != nil && !anyRunning(next):
		return longestHold
	case previous == nil && server.Status.StartTime == nil:
		hold := min(max(time.Until(s.lastFirst)+firstSpacing, settleTime), longestHold)
		s.lastFirst = time.Now().Add(hold)
		return hold
	case previous == nil || hasNews(previous, next):
		return settleTime
	default:
		return longestHold
	}
}

func anyRunning(status *v1.PodStatus) bool {
	return slices.ContainsFunc(slices.Concat(status.InitContainerStatuses, status.ContainerStatuses, status.EphemeralContainerStatuses),
		func(c v1.ContainerStatus) bool { return c.State.Running != nil })
}

// hasNews overlooks the pod's sandbox and addresses, and the generation that was observed.
func hasNews(previous, next *v1.PodStatus) bool {
	gist := func(status v1.PodStatus) v1.PodStatus {
		status.PodIP, status.PodIPs, status.ObservedGeneration = "", nil, 0
		status.Conditions = slices.DeleteFunc(slices.Clone(status.Conditions),
			func(c v1.PodCondition) bool {
				return c.Type == v1.PodReadyToStartContainers || c.Type == provider.RemoteAddressCondition
			})
		for i := range status.Conditions {
			status.Conditions[i].ObservedGeneration = 0
		}
		return status
	}
	return !equality.Semantic.DeepEqual(gist(*previous), gist(*next))
}
