// Package mock is a provider that runs nothing: each pod goes through its lifecycle
// at once, or as its annotations say. It keeps nothing on disk, and after a restart
// takes up each pod from the status that the API server has.
package mock

import (
	"context"
	"errors"
	"maps"
	"runtime"
	"slices"
	"sync"
	"time"

	v1 "k8s.io/api/core/v1"
	"k8s.io/apimachinery/pkg/api/resource"
	"k8s.io/apimachinery/pkg/types"

	"github.com/vkubelet/vkubelet/provider"
)

type mock struct {
	nodeIPs  []string
	observer provider.Observer

	mu        sync.Mutex
	pods      map[types.UID]*record
	addresses addressPool
}

// record is where one pod stands.
type record struct {
	provider.Status
	admittedAt time.Time
	// wake is set while the pod's script has a next step.
	wake *time.Timer
}

// Open returns the mock provider.
func Open(_ context.Context, host provider.Host) (provider.Provider, error) {
	return &mock{nodeIPs: host.NodeIPs(), observer: host.Observer, pods: map[types.UID]*record{}, addresses: addressPool{}}, nil
}

func (*mock) Run(ctx context.Context) error {
	<-ctx.Done()
	return nil
}

func (*mock) Node(context.Context) (provider.NodeInfo, error) {
	return provider.NodeInfo{
		OS:           "linux",
		Architecture: runtime.GOARCH,
		Capacity: v1.ResourceList{
			v1.ResourceCPU:              resource.MustParse("1000"),
			v1.ResourceMemory:           resource.MustParse("4Ti"),
			v1.ResourceEphemeralStorage: resource.MustParse("16Ti"),
			v1.ResourcePods:             resource.MustParse("10000"),
		},
		System: v1.NodeSystemInfo{OSImage: "vkubelet mock", ContainerRuntimeVersion: "mock://1"},
		// No pod makes a request, so none needs another way to the API server.
		ReachesClusterIPs: true,
	}, nil
}

func (*mock) Check(pod *v1.Pod) error {
	if _, refusal := scriptOf(pod); refusal != nil {
		return refusal
	}
	return nil
}

func (m *mock) List(context.Context) ([]types.UID, error) {
	m.mu.Lock()
	defer m.mu.Unlock()
	return slices.Collect(maps.Keys(m.pods)), nil
}

func (m *mock) Sync(_ context.Context, pod *v1.Pod, _ provider.Inputs) (provider.Status, error) {
	script, refusal := scriptOf(pod)
	if refusal != nil {
		return provider.Status{}, errors.New(refusal.Message) // a slip in a later edit should not fail the pod
	}
	m.mu.Lock()
	defer m.mu.Unlock()
	r := m.pods[pod.UID]
	if r == nil {
		r = m.adopt(pod)
	}
	if !r.Finished() {
		m.wakeAt(r, pod.UID, r.play(pod, script, time.Now()))
	}
	return clone(&r.Status), nil
}

func (m *mock) wakeAt(r *record, uid types.UID, at time.Time) {
	if r.wake != nil {
		r.wake.Stop()
		r.wake = nil
	}
	if !at.IsZero() {
		r.wake = time.AfterFunc(time.Until(at), func() { m.observer.PodChanged(uid) })
	}
}

func (m *mock) Stop(_ context.Context, pod *v1.Pod, _ time.Time) (provider.Status, error) {
	m.mu.Lock()
	defer m.mu.Unlock()
	r := m.pods[pod.UID]
	if r == nil {
		if pod.Status.Phase != v1.PodRunning {
			return provider.Status{Phase: v1.PodFailed}, nil
		}
		r = m.adopt(pod)
	}
	if !r.Finished() {
		m.wakeAt(r, pod.UID, time.Time{})
		r.finish(time.Now())
	}
	return clone(&r.Status), nil
}

func (m *mock) Remove(_ context.Context, uid types.UID) error {
	m.mu.Lock()
	defer m.mu.Unlock()
	if r := m.pods[uid]; r != nil {
		m.addresses.release(uid, r.PodIPs)
		delete(m.pods, uid)
	}
	return nil
}

// adopt starts a pod's record from its status, which is empty for a new pod.
func (m *mock) adopt(pod *v1.Pod) *record {
	r := &record{admittedAt: time.Now(), Status: provider.Status{
		Phase:               pod.Status.Phase,
		InitContainers:      pod.Status.InitContainerStatuses,
		Containers:          pod.Status.ContainerStatuses,
		EphemeralContainers: pod.Status.EphemeralContainerStatuses,
		PodIPs:              m.nodeIPs,
	}}
	// A new pod's start time is this very moment, cut to the second.
	if len(r.Containers) > 0 && pod.Status.StartTime != nil {
		r.admittedAt = pod.Status.StartTime.Time
	}
	if !pod.Spec.HostNetwork {
		r.PodIPs = []string{m.addresses.claim(pod.UID, pod.Status.PodIP)}
	}
	m.pods[pod.UID] = r
	return r
}

func clone(status *provider.Status) provider.Status {
	copied := *status
	copied.PodIPs = slices.Clone(status.PodIPs)
	copied.InitContainers = slices.Clone(status.InitContainers)
	copied.Containers = slices.Clone(status.Containers)
	copied.EphemeralContainers = slices.Clone(status.EphemeralContainers)
	return copied
}
