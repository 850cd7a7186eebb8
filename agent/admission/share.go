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

// share is what one pod takes of its node.
type share struct {
	// requests come in the order in which the kubelet looks for a shortage.
	requests []request
	bindings []binding
	leaving  bool
}

type request struct {
	name   v1.ResourceName
	amount int64
}

type port struct {
	protocol v1.Protocol
	number   int32
}

type binding struct {
	port port
	ip   string
}

func (b binding) clashesWith(ip string) bool { return b.ip == ip || b.ip == anyIP || ip == anyIP }

func shareOf(pod *v1.Pod) share {
	s := share{requests: []request{{v1.ResourcePods, 1}}}
	for name, quantity := range podresource.PodRequests(pod, podresource.PodResourcesOptions{}) {
		if amount := count(name, quantity); amount > 0 {
			s.requests = append(s.requests, request{name, amount})
		}
	}
	slices.SortFunc(s.requests, func(a, b request) int {
		return cmp.Or(cmp.Compare(urgency(b.name), urgency(a.name)), cmp.Compare(a.name, b.name))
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

func (s *share) amount(name v1.ResourceName) int64 {
	if i := slices.IndexFunc(s.requests, func(r request) bool { return r.name == name }); i >= 0 {
		return s.requests[i].amount
	}
	return 0
}

func (s *share) bind(ports []v1.ContainerPort) {
	for _, p := range ports {
		if p.HostPort > 0 {
			s.bindings = append(s.bindings, binding{port{cmp.Or(p.Protocol, v1.ProtocolTCP), p.HostPort}, cmp.Or(p.HostIP, anyIP)})
		}
	}
}

func urgency(name v1.ResourceName) int {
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
