package devices

import (
	"context"
	"errors"
	"fmt"
	"slices"

	v1 "k8s.io/api/core/v1"
	"k8s.io/apimachinery/pkg/util/sets"

	"github.com/vkubelet/vkubelet/provider/podspec"
)

var errShortage = errors.New("requested number of devices unavailable")

// request is what one container asks for of one resource.
type request struct {
	container string
	count     int64
	// endsFirst marks an init container that is no sidecar, whose devices can serve those after it.
	endsFirst bool
}

// requestsOf returns the requests in the order in which the containers start.
func requestsOf(pod *v1.Pod, name v1.ResourceName) (requests []request) {
	add := func(containers []v1.Container, init bool) {
		for i := range containers {
			if limit := containers[i].Resources.Limits[name]; limit.Value() > 0 {
				requests = append(requests, request{containers[i].Name, limit.Value(), init && !podspec.IsSidecar(&containers[i])})
			}
		}
	}
	add(pod.Spec.InitContainers, true)
	add(pod.Spec.Containers, false)
	return requests
}

// picker chooses one pod's devices of one resource.
type picker struct {
	plugin  *plugin
	devices deviceList
	// others holds the IDs that other pods have.
	others sets.Set[string]
}

// pick returns the pod's assignments, with one for each of wanted. Those in own stay, unless
// the pod is idle and cannot use them any more, as after a reboot that lost a device.
func (p picker) pick(ctx context.Context, pod *v1.Pod, wanted []request, own []assignment, idle bool) ([]assignment, error) {
	unusable := func(id string) bool { return !p.devices[id].healthy || p.others.Has(id) }
	reusable := sets.New[string]()
	if ids := idsOf(own...); idle && slices.ContainsFunc(ids, unusable) {
		reusable.Insert(slices.DeleteFunc(ids, unusable)...)
		own = nil
	}
	taken := p.others.Union(reusable).Insert(idsOf(own...)...)
	requests := requestsOf(pod, p.plugin.resource)
	// A later container has its devices first if the plugin came after the pod.
	inUse := sets.New[string]()
	for _, r := range requests {
		if !r.endsFirst {
			inUse.Insert(idsOf(find(own, r.container))...)
		}
	}

	for _, r := range requests {
		a := find(own, r.container)
		if a.Devices == nil && slices.Contains(wanted, r) {
			ids, err := p.choose(ctx, r.count, sets.List(reusable.Difference(inUse)), slices.DeleteFunc(p.devices.healthy(), taken.Has))
			if err != nil {
				return nil, err
			}
			a = assignment{Container: r.container, Resource: p.plugin.resource}
			for _, id := range ids {
				a.Devices = append(a.Devices, p.devices[id].Device)
			}
			own = append(own, a)
			taken.Insert(ids...)
		}
		if r.endsFirst {
			reusable.Insert(idsOf(a)...)
		} else {
			inUse.Insert(idsOf(a)...)
		}
	}
	return own, nil
}

// choose takes the devices that the pod can reuse, then the free ones that the plugin prefers, and then any.
func (p picker) choose(ctx context.Context, count int64, reusable, free []string) ([]string, error) {
	if available := len(reusable) + len(free); int64(available) < count {
		return nil, fmt.Errorf("%w for %s. Requested: %d, Available: %d", errShortage, p.plugin.resource, count, available)
	}
	if int(count) <= len(reusable) {
		return reusable[:count], nil
	}
	preferred, err := p.plugin.prefer(ctx, slices.Concat(reusable, free), reusable, int(count))
	if err != nil {
		return nil, err
	}
	chosen, left := reusable, sets.New(free...)
	for _, id := range slices.Concat(preferred, free) {
		if len(chosen) < int(count) && left.Has(id) {
			chosen = append(chosen, id)
			left.Delete(id)
		}
	}
	return chosen, nil
}
