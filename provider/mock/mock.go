// Package mock is a provider that runs nothing: each pod goes through its
// lifecycle at once. It keeps nothing on disk, and after a restart takes up each
// pod from the status that the API server has.
package mock

import (
	"context"
	"maps"
	"runtime"
	"slices"
	"sync"
	"time"

	v1 "k8s.io/api/core/v1"
	"k8s.io/apimachinery/pkg/api/resource"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/types"

	"github.com/vkubelet/vkubelet/provider"
)

type mock struct {
	nodeIP string

	mu        sync.Mutex
	pods      map[types.UID]*provider.Status
	addresses addressPool
}

// Open returns the mock provider.
func Open(_ context.Context, host provider.Host) (provider.Provider, error) {
	return &mock{nodeIP: host.NodeIP, pods: map[types.UID]*provider.Status{}, addresses: addressPool{}}, nil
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

func (*mock) Check(*v1.Pod) error { return nil }

func (m *mock) List(context.Context) ([]types.UID, error) {
	m.mu.Lock()
	defer m.mu.Unlock()
	return slices.Collect(maps.Keys(m.pods)), nil
}

func (m *mock) Sync(_ context.Context, pod *v1.Pod, _ provider.Inputs) (provider.Status, error) {
	m.mu.Lock()
	defer m.mu.Unlock()
	status := m.pods[pod.UID]
	if status == nil {
		status = m.adopt(pod)
	}
	if !status.Finished() {
		now := metav1.Now().Rfc3339Copy()
		start(status, pod, now)
		if policy := pod.Spec.RestartPolicy; policy == v1.RestartPolicyNever || policy == v1.RestartPolicyOnFailure {
			finish(status, now)
		}
	}
	return clone(status), nil
}

func (m *mock) Stop(_ context.Context, pod *v1.Pod, _ time.Time) (provider.Status, error) {
	m.mu.Lock()
	defer m.mu.Unlock()
	status := m.pods[pod.UID]
	if status == nil {
		if pod.Status.Phase != v1.PodRunning {
			return provider.Status{Phase: v1.PodFailed}, nil
		}
		status = m.adopt(pod)
	}
	if !status.Finished() {
		finish(status, metav1.Now().Rfc3339Copy())
	}
	return clone(status), nil
}

func (m *mock) Remove(_ context.Context, uid types.UID) error {
	m.mu.Lock()
	defer m.mu.Unlock()
	if status := m.pods[uid]; status != nil {
		m.addresses.release(uid, status.PodIPs)
		delete(m.pods, uid)
	}
	return nil
}

// adopt starts a pod's record from its status, which is empty for a new pod.
func (m *mock) adopt(pod *v1.Pod) *provider.Status {
	status := &provider.Status{
		Phase:               pod.Status.Phase,
		InitContainers:      pod.Status.InitContainerStatuses,
		Containers:          pod.Status.ContainerStatuses,
		EphemeralContainers: pod.Status.EphemeralContainerStatuses,
		PodIPs:              []string{m.nodeIP},
	}
	if !pod.Spec.HostNetwork {
		status.PodIPs = []string{m.addresses.claim(pod.UID, pod.Status.PodIP)}
	}
	m.pods[pod.UID] = status
	return status
}

func clone(status *provider.Status) provider.Status {
	copied := *status
	copied.PodIPs = slices.Clone(status.PodIPs)
	copied.InitContainers = slices.Clone(status.InitContainers)
	copied.Containers = slices.Clone(status.Containers)
	copied.EphemeralContainers = slices.Clone(status.EphemeralContainers)
	return copied
}
