// Package mock is a provider that runs nothing: each pod goes through its lifecycle
// at once, or as its annotations say. It keeps nothing on disk, and after a restart
// adopts each pod from the status that the API server has.
package mock

import (
	"context"
	"encoding/binary"
	"errors"
	"hash/crc32"
	"maps"
	"net/netip"
	"runtime"
	"slices"
	"sync"
	"time"

	v1 "k8s.io/api/core/v1"
	"k8s.io/apimachinery/pkg/api/resource"
	"k8s.io/apimachinery/pkg/types"

	"github.com/vkubelet/vkubelet/provider"
)

// Kind declares the mock provider.
func Kind() provider.Kind {
	return provider.Kind{
		Name:         "mock",
		Summary:      "runs nothing and reports each pod's lifecycle, for tests of the control plane",
		Capabilities: provider.Capabilities{Simulated: true, NoQueue: true, ManyNodes: true},
		Settings:     func() provider.Settings { return new(settings) },
		TrimPod:      Trim,
	}
}

// settings is empty, because the mock is configured by each pod's annotations.
type settings struct{}

func (*settings) Open(ctx context.Context, host provider.Host) (provider.Provider, error) {
	return Open(ctx, host)
}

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
	// wake is the timer for the script's next step, or nil if there is none.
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
	// A new pod keeps the current time, which is more precise than status.startTime.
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

// Pod addresses come from 240.0.0.0/5, which is reserved: traffic that a Service
// sends to a mock pod reaches no real host.
const network, hostMask uint32 = 240 << 24, 1<<27 - 1

// addressPool maps the addresses in use to their pods.
type addressPool map[string]types.UID

// claim keeps the address that a pod has, or picks one. The search starts at the UID's hash, which
// makes a clash unlikely with other nodes' pods and with pods that have yet to be adopted.
func (p addressPool) claim(uid types.UID, ip string) string {
	for host := crc32.ChecksumIEEE([]byte(uid)); ip == ""; host++ {
		var octets [4]byte
		binary.BigEndian.PutUint32(octets[:], network|host&hostMask)
		if candidate := netip.AddrFrom4(octets).String(); p[candidate] == "" {
			ip = candidate
		}
	}
	p[ip] = uid
	return ip
}

func (p addressPool) release(uid types.UID, ips []string) {
	for _, ip := range ips {
		if p[ip] == uid {
			delete(p, ip)
		}
	}
}
