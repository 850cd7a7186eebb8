package devices

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"maps"
	"slices"
	"sync"

	v1 "k8s.io/api/core/v1"
	"k8s.io/apimachinery/pkg/types"
	"k8s.io/apimachinery/pkg/util/sets"
)

// holder is a pod that has devices.
type holder struct {
	// saving keeps the pod's writes in order. It is taken before Manager.mu.
	saving sync.Mutex
	// assignments is guarded by Manager.mu, and replaced rather than modified.
	assignments []assignment
}

// Allocate gives the pod's containers their devices, before its sandbox starts. After an error
// the pod waits, and Allocate is called again. A resource that has never had a plugin is passed over.
func (m *Manager) Allocate(ctx context.Context, pod *v1.Pod) error {
	resources := m.resourcesOf(pod)
	if len(resources) == 0 {
		return nil
	}
	idle := !m.opts.SandboxStarted(pod.UID)
	if idle && m.isLost(pod.UID) {
		if err := m.Release(pod.UID); err != nil {
			return err
		}
	}
	for _, r := range resources {
		if err := m.assign(ctx, r, pod, requestsOf(pod, r.name), idle); err != nil {
			return err
		}
	}
	return nil
}

// resourcesOf returns the plugins' resources that the pod asks for. They are in order, so that two
// pods never wait for each other's.
func (m *Manager) resourcesOf(pod *v1.Pod) []*resource {
	m.mu.Lock()
	defer m.mu.Unlock()
	var wanted []*resource
	for _, name := range slices.Sorted(maps.Keys(m.resources)) {
		if len(requestsOf(pod, name)) > 0 {
			wanted = append(wanted, m.resources[name])
		}
	}
	return wanted
}

// assign sees to it that each of the requests has an assignment with a response. The
// devices that the pod has already can be exchanged only if it is idle.
func (m *Manager) assign(ctx context.Context, r *resource, pod *v1.Pod, requests []request, idle bool) error {
	own := m.assignmentsOf(pod.UID, r.name)
	if !slices.ContainsFunc(requests, func(wanted request) bool { return find(own, wanted.container).Response == nil }) {
		return nil
	}
	if err := m.checkLost(r.name); err != nil {
		return err
	}
	select {
	case r.turn <- struct{}{}:
		defer func() { <-r.turn }()
	case <-ctx.Done():
		return ctx.Err()
	}

	m.mu.Lock()
	choice := picker{plugin: r.plugin, devices: r.devices, others: m.heldByOthers(r.name, pod.UID)}
	m.mu.Unlock()
	if choice.plugin == nil {
		return m.errNoPlugin(r.name)
	}
	// Another container of the pod may have had the turn meanwhile.
	own, err := choice.pick(ctx, pod, requests, m.assignmentsOf(pod.UID, r.name), idle)
	// A pod that waits must not sit on devices that another could run with. But a plugin
	// that has no healthy one may only be starting, and the pod would like its own back.
	if errors.Is(err, errShortage) && idle && choice.devices.countHealthy() > 0 {
		err = errors.Join(err, m.giveBack(pod.UID))
	}
	if err != nil {
		return err
	}

	ofResource := func(a assignment) bool { return a.Resource == r.name }
	if err := m.replace(pod.UID, ofResource, own, m.store.save); err != nil {
		return fmt.Errorf("cannot record the pod's devices: %w", err)
	}
	for i := range own {
		if a := &own[i]; a.Response == nil {
			a.PreStart = choice.plugin.options.PreStartRequired
			if a.Response, err = choice.plugin.allocate(ctx, idsOf(*a)); err != nil {
				return err
			}
		}
	}
	return m.replace(pod.UID, ofResource, own, m.store.saveResponses)
}

// giveBack frees the devices that an idle pod has only reserved.
func (m *Manager) giveBack(uid types.UID) error {
	m.mu.Lock()
	holds := m.pods[uid] != nil && slices.ContainsFunc(m.pods[uid].assignments, isReservation)
	m.mu.Unlock()
	if !holds {
		return nil
	}
	return m.replace(uid, isReservation, nil, m.store.save)
}

func isReservation(a assignment) bool { return a.Response == nil }

// replace exchanges some of the pod's assignments, and saves them all.
func (m *Manager) replace(uid types.UID, old func(assignment) bool, with []assignment, save func(types.UID, []assignment) error) error {
	m.mu.Lock()
	pod := cmp.Or(m.pods[uid], &holder{})
	m.pods[uid] = pod
	m.mu.Unlock()

	pod.saving.Lock()
	defer pod.saving.Unlock()
	m.mu.Lock()
	all := append(slices.DeleteFunc(slices.Clone(pod.assignments), old), with...)
	pod.assignments = all
	m.mu.Unlock()
	return save(uid, all)
}

func (m *Manager) errNoPlugin(name v1.ResourceName) error {
	return errors.Join(fmt.Errorf("waiting for the device plugin of %s to register", name), m.opts.Plugins.Problem())
}

func (m *Manager) isLost(uid types.UID) bool {
	m.mu.Lock()
	defer m.mu.Unlock()
	return m.lost.Has(uid)
}

// checkLost holds up a resource of which a pod may be using any device.
func (m *Manager) checkLost(name v1.ResourceName) error {
	m.mu.Lock()
	lost := sets.List(m.lost)
	m.mu.Unlock()
	if len(lost) == 0 {
		return nil
	}
	pods := m.opts.Pods()
	for _, uid := range lost {
		if i := slices.IndexFunc(pods, func(pod *v1.Pod) bool { return pod.UID == uid }); i < 0 || len(requestsOf(pods[i], name)) > 0 {
			return fmt.Errorf("no %s can be given out until the pod with the UID %s has ended, as the record of its devices is damaged", name, uid)
		}
	}
	return nil
}

func (m *Manager) assignmentsOf(uid types.UID, name v1.ResourceName) []assignment {
	m.mu.Lock()
	defer m.mu.Unlock()
	pod := m.pods[uid]
	if pod == nil {
		return nil
	}
	return slices.DeleteFunc(slices.Clone(pod.assignments), func(a assignment) bool { return a.Resource != name })
}

// heldByOthers returns the IDs that all pods but this one have. It needs m.mu.
func (m *Manager) heldByOthers(name v1.ResourceName, except types.UID) sets.Set[string] {
	held := sets.New[string]()
	for uid, pod := range m.pods {
		for _, a := range pod.assignments {
			if uid != except && a.Resource == name {
				held.Insert(idsOf(a)...)
			}
		}
	}
	return held
}

// find returns the zero assignment for a container that has none.
func find(assignments []assignment, container string) assignment {
	if i := slices.IndexFunc(assignments, func(a assignment) bool { return a.Container == container }); i >= 0 {
		return assignments[i]
	}
	return assignment{}
}

func idsOf(assignments ...assignment) (ids []string) {
	for _, a := range assignments {
		for _, device := range a.Devices {
			ids = append(ids, device.ID)
		}
	}
	return ids
}
