package admission

import (
	"cmp"
	"math"
	"slices"
	"strings"

	v1 "k8s.io/api/core/v1"
	"k8s.io/apimachinery/pkg/api/resource"
	podresource "k8s.io/component-helpers/resource"

	"github.com/vkubelet/vkubelet/provider/podspec"
)

const anyIP = "0.0.0.0"

// usage is the resources and host ports that one pod reserves on its node.
type usage struct {
	// requests come in the order in which the kubelet looks for a shortage.
	requests []resourceRequest
	bindings []hostPortBinding
	leaving  bool
}

type resourceRequest struct {
	name   v1.ResourceName
	amount int64
}

type hostPort struct {
	protocol v1.Protocol
	number   int32
}

type hostPortBinding struct {
	port hostPort
	ip   string
}

func (b hostPortBinding) clashesWith(ip string) bool {
	return b.ip == ip || b.ip == anyIP || ip == anyIP
}

func usageOf(pod *v1.Pod) usage {
	s := usage{requests: []resourceRequest{{v1.ResourcePods, 1}}}
	for name, quantity := range podresource.PodRequests(pod, podresource.PodResourcesOptions{}) {
		if amount := count(name, quantity); amount > 0 {
			s.requests = append(s.requests, resourceRequest{name, amount})
		}
	}
	slices.SortFunc(s.requests, func(a, b resourceRequest) int {
		return cmp.Or(cmp.Compare(checkOrder(b.name), checkOrder(a.name)), cmp.Compare(a.name, b.name))
	})
	for i := range pod.Spec.InitContainers {
		if init := &pod.Spec.InitContainers[i]; podspec.IsSidecar(init) {
			s.bind(init.Ports)
		}
	}
	for i := range pod.Spec.Containers {
		s.bind(pod.Spec.Containers[i].Ports)
	}
	return s
}

func (s *usage) amount(name v1.ResourceName) int64 {
	if i := slices.IndexFunc(s.requests, func(r resourceRequest) bool { return r.name == name }); i >= 0 {
		return s.requests[i].amount
	}
	return 0
}

func (s *usage) bind(ports []v1.ContainerPort) {
	for _, p := range ports {
		if p.HostPort > 0 {
			s.bindings = append(s.bindings, hostPortBinding{hostPort{cmp.Or(p.Protocol, v1.ProtocolTCP), p.HostPort}, cmp.Or(p.HostIP, anyIP)})
		}
	}
}

func checkOrder(name v1.ResourceName) int {
	return slices.Index([]v1.ResourceName{v1.ResourceEphemeralStorage, v1.ResourceMemory, v1.ResourceCPU, v1.ResourcePods}, name)
}

// count is in millicores for CPU, and in whole units for the rest. It saturates,
// so that an absurd request cannot wrap round into one that fits.
func count(name v1.ResourceName, quantity resource.Quantity) int64 {
	var scale resource.Scale
	if name == v1.ResourceCPU {
		scale = resource.Milli
	}
	if quantity.Cmp(*resource.NewScaledQuantity(math.MaxInt64, scale)) >= 0 {
		return math.MaxInt64
	}
	return quantity.ScaledValue(scale)
}

func isExtended(name v1.ResourceName) bool {
	return strings.Contains(string(name), "/") && !strings.Contains(string(name), v1.ResourceDefaultNamespacePrefix)
}
