package admission

import (
	"cmp"
	"errors"
	"fmt"
	"math"
	"slices"
	"strings"
	"sync"

	v1 "k8s.io/api/core/v1"
	"k8s.io/apimachinery/pkg/api/resource"
	"k8s.io/apimachinery/pkg/types"
	podresource "k8s.io/component-helpers/resource"

	"github.com/vkubelet/vkubelet/provider"
	"github.com/vkubelet/vkubelet/provider/podspec"
)

// ErrNotYet says that a pod does not fit, but may once the leaving pods have stopped.
var ErrNotYet = errors.New("waiting for leaving pods to stop")

const shortagePrefix = "OutOf"

// IsShortage reports whether the rejection is for lack of a resource.
func IsShortage(rejection *provider.Rejection) bool {
	return strings.HasPrefix(rejection.Reason, shortagePrefix)
}

// Ledger keeps running totals of what one node's pods hold, so that admitting a
// pod costs the same however many there are. It is safe for concurrent use.
type Ledger struct {
	mu     sync.Mutex
	usages map[types.UID]usage
	used   map[v1.ResourceName]int64
	// bound holds the addresses on which each host port is taken.
	bound   map[hostPort][]string
	leaving int
}

// NewLedger returns the ledger of an empty node.
func NewLedger() *Ledger {
	return &Ledger{usages: map[types.UID]usage{}, used: map[v1.ResourceName]int64{}, bound: map[hostPort][]string{}}
}

// Admit reserves the pod's requests and host ports, or returns a
// rejection or ErrNotYet. A pod that is admitted stays so.
func (l *Ledger) Admit(pod *v1.Pod, allocatable v1.ResourceList) error {
	wanted := usageOf(pod)
	l.mu.Lock()
	defer l.mu.Unlock()
	if _, held := l.usages[pod.UID]; held {
		return nil
	}
	if rejection := l.fit(wanted, allocatable); rejection != nil {
		if l.leaving > 0 {
			return ErrNotYet
		}
		return rejection
	}
	l.add(pod.UID, wanted)
	return nil
}

// Reserve counts the pod's usage whether it fits or not, in place of any earlier one.
func (l *Ledger) Reserve(pod *v1.Pod) {
	held := usageOf(pod)
	l.mu.Lock()
	defer l.mu.Unlock()
	held.leaving = l.usages[pod.UID].leaving
	l.remove(pod.UID)
	l.add(pod.UID, held)
}

// ReservePorts is Reserve for the pod's host ports alone.
func (l *Ledger) ReservePorts(pod *v1.Pod) {
	held := usage{bindings: usageOf(pod).bindings}
	l.mu.Lock()
	defer l.mu.Unlock()
	l.remove(pod.UID)
	l.add(pod.UID, held)
}

// Resize reserves what the pod now requests. If that does not fit, the
// pod keeps what it has, and the rejection's reason is Infeasible or Deferred.
// Only what grows must fit, so that a pod can shrink on an overfull node.
func (l *Ledger) Resize(pod *v1.Pod, allocatable v1.ResourceList) *provider.Rejection {
	wanted := usageOf(pod)
	l.mu.Lock()
	defer l.mu.Unlock()
	held := l.usages[pod.UID]
	var growth usage
	for _, request := range wanted.requests {
		if request.amount <= held.amount(request.name) {
			continue
		}
		if capacity := count(request.name, allocatable[request.name]); request.amount > capacity {
			return &provider.Rejection{
				Reason:  v1.PodReasonInfeasible,
				Message: fmt.Sprintf("Node didn't have enough capacity: %s, requested: %d, capacity: %d", request.name, request.amount, capacity),
			}
		}
		growth.requests = append(growth.requests, request)
	}

	l.remove(pod.UID)
	if shortage := l.fit(growth, allocatable); shortage != nil {
		l.add(pod.UID, held)
		return &provider.Rejection{Reason: v1.PodReasonDeferred, Message: shortage.Message}
	}
	wanted.leaving = held.leaving
	l.add(pod.UID, wanted)
	return nil
}

// MarkLeaving notes that the scheduler no longer counts the pod, which still runs.
// New pods that do not fit then wait for it to stop, instead of failing.
func (l *Ledger) MarkLeaving(uid types.UID) {
	l.mu.Lock()
	defer l.mu.Unlock()
	if held, found := l.usages[uid]; found && !held.leaving {
		held.leaving = true
		l.usages[uid] = held
		l.leaving++
	}
}

// Release frees what the pod reserved, and reports whether there was anything.
func (l *Ledger) Release(uid types.UID) bool {
	l.mu.Lock()
	defer l.mu.Unlock()
	return l.remove(uid)
}

func (l *Ledger) fit(wanted usage, allocatable v1.ResourceList) *provider.Rejection {
	for _, request := range wanted.requests {
		quantity, advertised := allocatable[request.name]
		if !advertised && isExtended(request.name) {
			// The cluster, not the node, accounts for such a resource.
			continue
		}
		capacity, used := count(request.name, quantity), l.used[request.name]
		if request.amount > capacity-used {
			return &provider.Rejection{
				Reason: shortagePrefix + string(request.name),
				Message: fmt.Sprintf("Node didn't have enough resource: %s, requested: %d, used: %d, capacity: %d",
					request.name, request.amount, used, capacity),
			}
		}
	}
	for _, binding := range wanted.bindings {
		if slices.ContainsFunc(l.bound[binding.port], binding.clashesWith) {
			return predicateFailed("NodePorts", "node(s) didn't have free ports for the requested pod ports")
		}
	}
	return nil
}

func (l *Ledger) add(uid types.UID, held usage) {
	l.usages[uid] = held
	for _, request := range held.requests {
		l.used[request.name] += request.amount
	}
	for _, binding := range held.bindings {
		l.bound[binding.port] = append(l.bound[binding.port], binding.ip)
	}
	if held.leaving {
		l.leaving++
	}
}

func (l *Ledger) remove(uid types.UID) bool {
	held, found := l.usages[uid]
	delete(l.usages, uid)
	for _, request := range held.requests {
		l.used[request.name] -= request.amount
	}
	for _, binding := range held.bindings {
		ips := l.bound[binding.port]
		if i := slices.Index(ips, binding.ip); len(ips) > 1 {
			l.bound[binding.port] = slices.Delete(ips, i, i+1)
		} else {
			delete(l.bound, binding.port)
		}
	}
	if held.leaving {
		l.leaving--
	}
	return found
}

const anyIP = "0.0.0.0"

// usage is the resources and host ports that one pod reserves on its node.
type usage struct {
	// requests come in the order in which the kubelet looks for a shortage.
	requests []resourceRequest
	bindings []hostPortBinding
	leaving  bool
	// critical and qos say which pods are preempted.
	critical bool
	qos      v1.PodQOSClass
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
	s := usage{requests: []resourceRequest{{v1.ResourcePods, 1}}, critical: podspec.IsCritical(pod), qos: pod.Status.QOSClass}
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
