//go:build linux

package evict

import (
	"cmp"
	"context"
	"fmt"
	"slices"
	"strings"

	v1 "k8s.io/api/core/v1"
	"k8s.io/apimachinery/pkg/api/resource"
	podresource "k8s.io/component-helpers/resource"
	"k8s.io/utils/ptr"

	"github.com/vkubelet/vkubelet/provider/supervisor"
	"github.com/vkubelet/vkubelet/provider/supervisor/storage"
)

// resourceInodes is a resource that pods cannot request.
const resourceInodes v1.ResourceName = "inodes"

func priority(pod *v1.Pod) int32 { return ptr.Deref(pod.Spec.Priority, 0) }

// candidate is a pod that could be evicted, with its use of the resource that is short.
type candidate struct {
	supervisor.ActivePod
	used, requested int64
}

// evictionOrder orders pods that use more than they requested before all others, then
// by rising priority, then by how much more they use.
func evictionOrder(a, b candidate) int {
	within := func(c candidate) int {
		if c.used > c.requested {
			return 0
		}
		return 1
	}
	return cmp.Or(
		cmp.Compare(within(a), within(b)),
		cmp.Compare(priority(a.Pod), priority(b.Pod)),
		cmp.Compare(b.used-b.requested, a.used-a.requested),
		cmp.Compare(a.Pod.UID, b.Pod.UID),
	)
}

// chooseVictim picks the pod to evict, among those whose eviction would free some of the resource.
func (o Options) chooseVictim(ctx context.Context, pods []supervisor.ActivePod, name v1.ResourceName) (victim candidate, found bool) {
	var candidates []candidate
	for _, p := range pods {
		if used, frees := o.podUse(ctx, p, name); frees {
			request := podresource.PodRequests(p.Pod, podresource.PodResourcesOptions{ExcludeOverhead: true})[name]
			// As under the kubelet, overhead alone does not protect a pod that has requested nothing.
			if !request.IsZero() {
				request.Add(p.Pod.Spec.Overhead[name])
			}
			candidates = append(candidates, candidate{ActivePod: p, used: used, requested: request.Value()})
		}
	}
	if len(candidates) == 0 {
		return candidate{}, false
	}
	return slices.MinFunc(candidates, evictionOrder), true
}

func (o Options) podUse(ctx context.Context, p supervisor.ActivePod, name v1.ResourceName) (used int64, frees bool) {
	if name == v1.ResourceMemory {
		used, _ = o.Meter.PodWorkingSet(p.Pod)
		used += tmpfsUse(o.Folders.Tmpfs(p.Pod.UID))
		// A pod that has waited since the boot, as for the API server, holds none.
		return used, used > 0 || len(p.Containers) > 0
	}
	held, idle := o.Folders.measureOnDisk(ctx, o.Folders.OfPod(p)), idleFootprint(p.Pod)
	unlinked := o.measureUnlinked(ctx, p)
	held = storage.Footprint{Bytes: held.Bytes + unlinked.Bytes, Inodes: held.Inodes + unlinked.Inodes}
	if name == resourceInodes {
		return held.Inodes, held.Inodes > idle.Inodes
	}
	return held.Bytes, held.Bytes > idle.Bytes
}

// idleFootprint is more than a pod takes by merely running: its folders, its mount
// points, the files of /etc and a short log. Its replacement would take that again.
func idleFootprint(pod *v1.Pod) storage.Footprint {
	idle := storage.Footprint{Bytes: 1 << 20, Inodes: 64}
	for _, m := range supervisor.PodContainers(pod) {
		idle.Bytes += 2 * smallLog
		idle.Inodes += 32 + 8*int64(len(m.VolumeMounts))
	}
	return idle
}

// evictionMessage returns the eviction's message, in the kubelet's words.
func (o Options) evictionMessage(ctx context.Context, s shortage, victim candidate) string {
	quantity := func(n int64) *resource.Quantity {
		if s.resource == resourceInodes {
			return resource.NewQuantity(n, resource.DecimalSI)
		}
		return resource.NewQuantity(n, resource.BinarySI)
	}
	var message strings.Builder
	fmt.Fprintf(&message, "The node was low on resource: %s. Threshold quantity: %s, available: %s. ",
		s.resource, quantity(s.threshold), quantity(s.available))
	describeExcess := func(kind, name string, used int64, requests v1.ResourceList) {
		if request := requests[s.resource]; used > request.Value() {
			fmt.Fprintf(&message, "%s %s was using %s, request is %s, has larger consumption of %s. ", kind, name, quantity(used), &request, s.resource)
		}
	}
	if podLevel := victim.Pod.Spec.Resources; podLevel != nil && s.resource == v1.ResourceMemory && !podLevel.Requests.Memory().IsZero() {
		describeExcess("Pod", victim.Pod.Name, victim.used, podLevel.Requests)
	}
	for _, c := range victim.Containers {
		switch s.resource {
		case v1.ResourceMemory:
			used, _ := o.Meter.Usage(c.Pod, c.ContainerID)
			describeExcess("Container", c.Spec.Name, int64(used.WorkingSetBytes), c.Spec.Resources.Requests)
		case v1.ResourceEphemeralStorage:
			describeExcess("Container", c.Spec.Name, o.Folders.measureOnDisk(ctx, o.Folders.OfContainer(c)).Bytes, c.Spec.Resources.Requests)
		}
	}
	return message.String()
}
