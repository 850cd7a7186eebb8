// Package podresources serves the kubelet's pod-resources API, from which exporters
// such as dcgm-exporter learn which container has which device.
package podresources

import (
	"cmp"
	"context"
	"maps"
	"slices"

	"golang.org/x/time/rate"
	"google.golang.org/grpc"
	"google.golang.org/grpc/codes"
	"google.golang.org/grpc/status"
	v1 "k8s.io/api/core/v1"
	"k8s.io/apimachinery/pkg/types"
	api "k8s.io/kubelet/pkg/apis/podresources/v1"

	"github.com/vkubelet/vkubelet/provider/container/devices"
	"github.com/vkubelet/vkubelet/provider/container/plugins"
	"github.com/vkubelet/vkubelet/provider/podspec"
)

// The kubelet's limits, for all clients together.
const callsPerSecond, burst = 100, 10

// Devices is the part of a devices.Manager that the API shows.
type Devices interface {
	Allocatable() map[v1.ResourceName][]devices.Device
	Assigned(pod types.UID, container string) map[v1.ResourceName][]devices.Device
}

// Serve answers until ctx ends. pods returns those that have not finished.
func Serve(ctx context.Context, dir *plugins.Dir, pods func() []*v1.Pod, from Devices) error {
	lister := &server{pods: pods, devices: from, limiter: rate.NewLimiter(callsPerSecond, burst)}
	// Older exporters, NVIDIA's and AMD's among them, call v1alpha1. On the wire its List is a subset of v1's.
	alpha := api.PodResourcesLister_ServiceDesc
	alpha.ServiceName = "v1alpha1.PodResourcesLister"
	return dir.Serve(ctx, "pod-resources/kubelet.sock", nil, func(s *grpc.Server) {
		api.RegisterPodResourcesListerServer(s, lister)
		s.RegisterService(&alpha, lister)
	})
}

// server reports no CPUs or memory, like a kubelet whose managers of them have the policy none.
type server struct {
	api.UnimplementedPodResourcesListerServer
	pods    func() []*v1.Pod
	devices Devices
	limiter *rate.Limiter
}

func (s *server) admit() error {
	if !s.limiter.Allow() {
		return status.Error(codes.ResourceExhausted, "rejected by rate limit")
	}
	return nil
}

// currentPods has the newest pod of each name. One that was deleted by force may still be stopping,
// and Multus, which knows a pod by its name, would wire that one's device into its successor.
func (s *server) currentPods() []*v1.Pod {
	byName := func(a, b *v1.Pod) int {
		return cmp.Or(cmp.Compare(a.Namespace, b.Namespace), cmp.Compare(a.Name, b.Name))
	}
	pods := slices.SortedFunc(slices.Values(s.pods()), func(a, b *v1.Pod) int {
		return cmp.Or(byName(a, b), b.CreationTimestamp.Compare(a.CreationTimestamp.Time))
	})
	return slices.CompactFunc(pods, func(a, b *v1.Pod) bool { return byName(a, b) == 0 })
}

func (s *server) List(context.Context, *api.ListPodResourcesRequest) (*api.ListPodResourcesResponse, error) {
	if err := s.admit(); err != nil {
		return nil, err
	}
	response := &api.ListPodResourcesResponse{}
	for _, pod := range s.currentPods() {
		response.PodResources = append(response.PodResources, s.describe(pod))
	}
	return response, nil
}

func (s *server) Get(_ context.Context, request *api.GetPodResourcesRequest) (*api.GetPodResourcesResponse, error) {
	if err := s.admit(); err != nil {
		return nil, err
	}
	for _, pod := range s.currentPods() {
		if pod.Namespace == request.PodNamespace && pod.Name == request.PodName {
			return &api.GetPodResourcesResponse{PodResources: s.describe(pod)}, nil
		}
	}
	return nil, status.Errorf(codes.Unknown, "pod %s in namespace %s not found", request.PodName, request.PodNamespace)
}

func (s *server) GetAllocatableResources(context.Context, *api.AllocatableResourcesRequest) (*api.AllocatableResourcesResponse, error) {
	if err := s.admit(); err != nil {
		return nil, err
	}
	return &api.AllocatableResourcesResponse{Devices: entries(s.devices.Allocatable())}, nil
}

// describe leaves out the init containers that end, as their devices pass to the others.
func (s *server) describe(pod *v1.Pod) *api.PodResources {
	described := &api.PodResources{Namespace: pod.Namespace, Name: pod.Name}
	add := func(name string) {
		described.Containers = append(described.Containers, &api.ContainerResources{Name: name, Devices: entries(s.devices.Assigned(pod.UID, name))})
	}
	for i := range pod.Spec.InitContainers {
		if init := &pod.Spec.InitContainers[i]; podspec.IsSidecar(init) {
			add(init.Name)
		}
	}
	for i := range pod.Spec.Containers {
		add(pod.Spec.Containers[i].Name)
	}
	return described
}

// entries has the kubelet's shape: one for each device and NUMA node.
func entries(byResource map[v1.ResourceName][]devices.Device) (list []*api.ContainerDevices) {
	for _, name := range slices.Sorted(maps.Keys(byResource)) {
		for _, device := range byResource[name] {
			add := func(topology *api.TopologyInfo) {
				list = append(list, &api.ContainerDevices{ResourceName: string(name), DeviceIds: []string{device.ID}, Topology: topology})
			}
			if len(device.NUMANodes) == 0 {
				add(nil)
			}
			for _, node := range device.NUMANodes {
				add(&api.TopologyInfo{Nodes: []*api.NUMANode{{ID: node}}})
			}
		}
	}
	return list
}
