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
	pods      map[types.UID]*simulatedPod
	addresses addressPool
}

// simulatedPod is the state of one pod.
type simulatedPod struct {
	provider.Status
	admittedAt time.Time
	// wake is set while the pod's script has a next step.
	wake *time.Timer
}

// Open returns the mock provider.
func Open(_ context.Context, host provider.Host) (provider.Provider, error) {
	return &mock{nodeIPs: host.NodeIPs(), observer: host.Observer, pods: map[types.UID]*simulatedPod{}, addresses: addressPool{}}, nil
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
		return provider.Status{}, errors.New(refusal.Message) // a mistake in a later edit of the annotations should not fail the pod
	}
	m.mu.Lock()
	defer m.mu.Unlock()
	p := m.pods[pod.UID]
	if p == nil {
		p = m.adopt(pod)
	}
	if !p.Finished() {
		m.wakeAt(p, pod.UID, p.advance(pod, script, time.Now()))
	}
	return clone(&p.Status), nil
}

func (m *mock) wakeAt(p *simulatedPod, uid types.UID, at time.Time) {
	if p.wake != nil {
		p.wake.Stop()
		p.wake = nil
	}
	if !at.IsZero() {
		p.wake = time.AfterFunc(time.Until(at), func() { m.observer.PodChanged(uid) })
	}
}

func (m *mock) Stop(_ context.Context, pod *v1.Pod, _ time.Time) (provider.Status, error) {
	m.mu.Lock()
	defer m.mu.Unlock()
	p := m.pods[pod.UID]
	if p == nil {
		if pod.Status.Phase != v1.PodRunning {
			return provider.Status{Phase: v1.PodFailed}, nil
		}
		p = m.adopt(pod)
	}
	if !p.Finished() {
		m.wakeAt(p, pod.UID, time.Time{})
		p.finish(time.Now())
	}
	return clone(&p.Status), nil
}

func (m *mock) Remove(_ context.Context, uid types.UID) error {
	m.mu.Lock()
	defer m.mu.Unlock()
	if p := m.pods[uid]; p != nil {
		m.addresses.release(uid, p.PodIPs)
		delete(m.pods, uid)
	}
	return nil
}

// adopt starts a pod's simulation from its status, which is empty for a new pod.
func (m *mock) adopt(pod *v1.Pod) *simulatedPod {
	p := &simulatedPod{admittedAt: time.Now(), Status: provider.Status{
		Phase:               pod.Status.Phase,
		InitContainers:      pod.Status.InitContainerStatuses,
		Containers:          pod.Status.ContainerStatuses,
		EphemeralContainers: pod.Status.EphemeralContainerStatuses,
		PodIPs:              m.nodeIPs,
	}}
	// A new pod's start time is this very moment, cut to the second.
	if len(p.Containers) > 0 && pod.Status.StartTime != nil {
		p.admittedAt = pod.Status.StartTime.Time
	}
	if !pod.Spec.HostNetwork {
		p.PodIPs = []string{m.addresses.claim(pod.UID, pod.Status.PodIP)}
	}
	m.pods[pod.UID] = p
	return p
}

func clone(status *provider.Status) provider.Status {
	copied := *status
	copied.PodIPs = slices.Clone(status.PodIPs)
	copied.InitContainers = slices.Clone(status.InitContainers)
	copied.Containers = slices.Clone(status.Containers)
	copied.EphemeralContainers = slices.Clone(status.EphemeralContainers)
	return copied
}
