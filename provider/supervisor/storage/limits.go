package storage

import (
	"context"
	"fmt"

	v1 "k8s.io/api/core/v1"
	"k8s.io/component-helpers/resource"

	"github.com/vkubelet/vkubelet/provider/supervisor"
)

// Layout says where a runtime's pods write. The directories need not exist, and none of one list lies in another.
type Layout interface {
	// OfPod lists all that counts as the pod's ephemeral storage.
	OfPod(pod supervisor.ActivePod) []string
	// OfContainer lists the part of it that counts as the container's.
	OfContainer(c supervisor.Container) []string
	// OfEmptyDir lists nothing for a volume that cannot outgrow its sizeLimit.
	OfEmptyDir(pod *v1.Pod, volume *v1.Volume) []string
}

// Measurer is a Layout that has its own Measure, such as a Cache's.
type Measurer interface {
	Measure(ctx context.Context, dirs ...string) Footprint
}

func hasSizeLimit(volume v1.Volume) bool {
	dir := volume.EmptyDir
	return dir != nil && dir.SizeLimit != nil && dir.SizeLimit.Sign() > 0
}

// OverLimit says, in the kubelet's words, which of its storage limits a pod exceeds,
// if any. It reads nothing for a pod that has none.
func OverLimit(ctx context.Context, p supervisor.ActivePod, layout Layout) (why supervisor.Eviction, over bool) {
	measure := Measure
	if own, ok := layout.(Measurer); ok {
		measure = own.Measure
	}
	for _, volume := range p.Pod.Spec.Volumes {
		if !hasSizeLimit(volume) {
			continue
		}
		// Printing a quantity writes to it, and the pod is shared.
		if limit := *volume.EmptyDir.SizeLimit; measure(ctx, layout.OfEmptyDir(p.Pod, &volume)...).Bytes > limit.Value() {
			return exceeded(supervisor.SignalEmptyDirLimit, fmt.Sprintf("Usage of EmptyDir volume %q exceeds the limit %q. ", volume.Name, &limit)), true
		}
	}
	limits := resource.PodLimits(p.Pod, resource.PodResourcesOptions{})
	limit := limits.StorageEphemeral()
	if limit.Sign() <= 0 {
		return why, false
	}
	used := measure(ctx, layout.OfPod(p)...).Bytes
	if used > limit.Value() {
		return exceeded(supervisor.SignalPodLimit, fmt.Sprintf("Pod ephemeral local storage usage exceeds the total limit of containers %s. ", limit)), true
	}
	for _, c := range p.Containers {
		own := c.Spec.Resources.Limits.StorageEphemeral()
		// No container holds more than its whole pod, which usually saves a second walk.
		if own.Sign() > 0 && used > own.Value() && measure(ctx, layout.OfContainer(c)...).Bytes > own.Value() {
			return exceeded(supervisor.SignalContainerLimit, fmt.Sprintf("Container %s exceeded its local ephemeral storage limit %q. ", c.Spec.Name, own)), true
		}
	}
	return why, false
}

func exceeded(limit supervisor.EvictionSignal, message string) supervisor.Eviction {
	return supervisor.Eviction{Message: message, OwnLimit: true, Signal: limit}
}
