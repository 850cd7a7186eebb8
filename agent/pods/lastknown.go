package pods

import (
	"cmp"
	"slices"
	"time"

	v1 "k8s.io/api/core/v1"
	"k8s.io/apimachinery/pkg/types"

	"github.com/vkubelet/vkubelet/provider"
	"github.com/vkubelet/vkubelet/provider/podspec"
)

// reasonHeld is shown by a pod that does not come back without the API server.
const reasonHeld = "WaitingForAPIServer"

// lastKnownPods is the source that takes the API server's place in a standalone controller.
type lastKnownPods struct{ memory }

func (l *lastKnownPods) SetStatus(uid types.UID, status *v1.PodStatus, _ bool) {
	l.setStatus(uid, status)
}

// Flushed is never true, because the API server has yet to learn how the pod ended.
func (*lastKnownPods) Flushed(types.UID) bool { return false }

func (*lastKnownPods) Delete(types.UID) {}

// Resume has a standalone controller run last known pods, which an earlier agent admitted.
// It may be called at any time after Adopt, and never blocks.
func (c *Controller) Resume(pods []*v1.Pod) {
	for _, pod := range pods {
		c.add(c.lastKnown, pod, true, func() { c.lastKnown.put(pod) })
	}
}

// countHeldPorts tells a standalone controller's ledger of the host ports of the pods that run
// without it. Their resources are left out, as the static pod that needs them may be the API server.
func (c *Controller) countHeldPorts() {
	known := provider.KnownPods(c.provider)
	c.mu.Lock()
	defer c.mu.Unlock()
	for _, held := range known {
		switch node := c.nodeOf(held.Pod); {
		case c.pods[held.Pod.UID] != nil, node == nil, podspec.IsStatic(held.Pod):
		case anyRunning(held.Status.InitContainers, held.Status.Containers):
			node.ledger.ReservePorts(held.Pod)
		default:
			node.ledger.Release(held.Pod.UID)
		}
	}
}

func anyRunning(lists ...[]v1.ContainerStatus) bool {
	return slices.ContainsFunc(slices.Concat(lists...), func(c v1.ContainerStatus) bool { return c.State.Running != nil })
}

// Show describes a pod that the provider knows and no controller runs. last is the API
// server's last known copy, or nil. heldBecause, unless empty, says why the pod is not resumed.
func Show(known provider.KnownPod, last *v1.Pod, heldBecause string) *v1.Pod {
	pod, now := *cmp.Or(last, known.Pod), time.Now()
	pod.Status = *compose(&pod, &pod.Status, known.Status, now)
	status := &pod.Status
	if pod.CreationTimestamp.IsZero() && status.StartTime != nil {
		pod.CreationTimestamp = *status.StartTime
	}
	switch {
	case known.Status.Finished():
	case known.Terminating:
		pod.DeletionTimestamp = cmp.Or(pod.DeletionTimestamp, wholeSeconds(now))
	case heldBecause != "":
		status.Message = heldBecause
		if anyRunning(status.InitContainerStatuses, status.ContainerStatuses) {
			break
		}
		status.Reason = reasonHeld
		for _, list := range [][]v1.ContainerStatus{status.InitContainerStatuses, status.ContainerStatuses} {
			for i := range list {
				if list[i].State.Waiting != nil {
					list[i].State.Waiting = &v1.ContainerStateWaiting{Reason: reasonHeld, Message: heldBecause}
				}
			}
		}
	}
	return &pod
}
