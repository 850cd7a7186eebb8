package balancer

import (
	"cmp"
	"crypto/sha256"
	"encoding/binary"
	"fmt"
	"net/netip"
	"slices"
	"strings"

	v1 "k8s.io/api/core/v1"
	"k8s.io/apimachinery/pkg/util/sets"
)

// portRequest asks for all of a Service's ports at some node addresses. It is granted whole or
// not at all, because kube-proxy diverts every port of a Service at each of its addresses.
type portRequest struct {
	service       *v1.Service
	nodeAddresses []nodeAddress
	// ips are those of nodeAddresses.
	ips sets.Set[string]
	// leftOut says why an address is missing, if one is.
	leftOut string
}

// publishes reports whether the Service's status shows the port at an address that other asks for.
func (r *portRequest) publishes(p port, other *portRequest) bool {
	return slices.ContainsFunc(r.service.Status.LoadBalancer.Ingress, func(at v1.LoadBalancerIngress) bool {
		return other.ips.Has(at.IP) && slices.ContainsFunc(at.Ports, func(shown v1.PortStatus) bool { return port{shown.Port, shown.Protocol} == p })
	})
}

// heldPorts is a digest of the ports and the loadBalancerIP that a Service was granted, or zero.
// It is the only record of them while the Service has no address, as when it is scaled to zero.
//
// It is stored as the condition's observedGeneration, since a Service has no generation to say which
// spec the condition is about. Unlike an annotation, that cannot be forged by the Service's author.
type heldPorts int64

func requestedPorts(service *v1.Service) heldPorts {
	data := []byte(service.Spec.LoadBalancerIP)
	for _, p := range service.Spec.Ports {
		data = fmt.Appendf(data, " %d/%s", p.Port, p.Protocol)
	}
	digest := sha256.Sum256(data)
	// Any JSON reader keeps a number of 52 bits exact.
	return heldPorts(max(binary.BigEndian.Uint64(digest[:])>>12, 1))
}

func grantedPorts(service *v1.Service) heldPorts {
	return heldPorts(conditionOf(service).ObservedGeneration)
}

func describePorts(service *v1.Service) string {
	var ports []string
	for _, p := range service.Spec.Ports {
		ports = append(ports, portOf(p).String())
	}
	if service.Spec.LoadBalancerIP == "" {
		return strings.Join(ports, ", ")
	}
	return strings.Join(ports, ", ") + " at " + service.Spec.LoadBalancerIP
}

// rank puts first the Services that ask for what they hold. Next come those that were not refused
// a port: they have changed since, or waited for a node, or were granted by an agent that stored no digest.
func (r *portRequest) rank() int {
	switch {
	case grantedPorts(r.service) == requestedPorts(r.service):
		return 0
	case slices.Contains([]reason{published, addressLeftOut, noNodes, noEndpoints}, reason(conditionOf(r.service).Reason)):
		return 1
	}
	return 2
}

// resolveConflicts takes requests oldest first, and returns the refused ones with the reason.
// A port stays with the Service that holds it, and otherwise goes to the oldest.
func resolveConflicts(requests []*portRequest) map[*portRequest]string {
	byPort, ranks := map[port][]*portRequest{}, map[*portRequest]int{}
	for _, r := range requests {
		ranks[r] = r.rank()
		for _, p := range r.service.Spec.Ports {
			byPort[portOf(p)] = append(byPort[portOf(p)], r)
		}
	}
	granted, refused := sets.New[*portRequest](), map[*portRequest]string{}
	conflict := func(r *portRequest) string {
		for _, wanted := range r.service.Spec.Ports {
			p := portOf(wanted)
			for _, rival := range byPort[p] {
				if rival == r {
					continue
				}
				// Two statuses can show one port after a race, or a restore from a backup.
				held := rival.publishes(p, r) && (!r.publishes(p, rival) || byAge(rival.service, r.service) < 0)
				if held || granted.Has(rival) && r.ips.Intersection(rival.ips).Len() > 0 {
					return fmt.Sprintf("port %s is in use by Service %s", p, keyOf(rival.service))
				}
			}
		}
		return ""
	}
	for _, r := range slices.SortedStableFunc(slices.Values(requests), func(a, b *portRequest) int { return cmp.Compare(ranks[a], ranks[b]) }) {
		if why := conflict(r); why != "" {
			refused[r] = why
		} else {
			granted.Insert(r)
		}
	}
	return refused
}

type port struct {
	number   int32
	protocol v1.Protocol
}

func portOf(p v1.ServicePort) port { return port{p.Port, p.Protocol} }
func tcp(number int32) port        { return port{number, v1.ProtocolTCP} }
func (p port) String() string      { return fmt.Sprintf("%d/%s", p.number, p.protocol) }

// socket without an address is a port on every node.
type socket struct {
	address netip.Addr
	port    port
}

// portUser is what listens on a socket. If that is a Service, it may ask for the socket itself.
type portUser struct {
	name    string
	service *v1.Service
}

// reservedPorts are those that no Service is given, because every kube-proxy in the
// cluster would divert their traffic to it.
type reservedPorts map[socket]portUser

// reservedPorts leaves out the addresses of the hosted Services, for which resolveConflicts decides.
func (v view) reservedPorts(hosted []*v1.Service) reservedPorts {
	reserved := reservedPorts{
		{port: tcp(22)}:                    {name: "SSH"},
		{port: tcp(10250)}:                 {name: "the kubelet API"},
		{port: tcp(10256)}:                 {name: "kube-proxy's health check"},
		{port: tcp(10260)}:                 {name: "the admission webhook"},
		{port: port{4789, v1.ProtocolUDP}}: {name: "VXLAN"},
		{port: port{8472, v1.ProtocolUDP}}: {name: "VXLAN"},
	}
	ours := sets.New(hosted...)
	for _, service := range v.services {
		reserved.addService(service, ours.Has(service))
	}
	for _, n := range v.nodes {
		for _, address := range n.addresses {
			reserved[socket{address, tcp(n.kubeletPort)}] = portUser{name: "the kubelet API"}
		}
	}
	for _, slice := range v.slices[apiService()] {
		for _, at := range slice.listeners {
			reserved[socket{at.Addr(), tcp(int32(at.Port()))}] = portUser{name: "the API server"}
			reserved[socket{at.Addr(), tcp(2379)}] = portUser{name: "etcd"}
			reserved[socket{at.Addr(), tcp(2380)}] = portUser{name: "etcd"}
		}
	}
	return reserved
}

func (r reservedPorts) addService(service *v1.Service, hosted bool) {
	if len(service.Spec.Ports) == 0 {
		return
	}
	texts := slices.Clone(service.Spec.ExternalIPs)
	if !hosted {
		for _, ingress := range service.Status.LoadBalancer.Ingress {
			texts = append(texts, ingress.IP)
		}
	}
	addresses, name := parseAddresses(texts), "Service "+keyOf(service).String()
	for _, p := range service.Spec.Ports {
		for _, address := range addresses {
			r[socket{address, portOf(p)}] = portUser{name, service}
		}
		if p.NodePort != 0 {
			r[socket{port: port{p.NodePort, p.Protocol}}] = portUser{name + ", as a node port", service}
		}
	}
	if number := service.Spec.HealthCheckNodePort; number != 0 {
		r[socket{port: tcp(number)}] = portUser{name: "the health check of " + name}
	}
}

// conflict says why the Service cannot have the address, or nothing.
func (r reservedPorts) conflict(service *v1.Service, address netip.Addr) string {
	for _, p := range service.Spec.Ports {
		if u, found := r[socket{port: portOf(p)}]; found && u.service != service {
			return fmt.Sprintf("port %s is kept for %s", portOf(p), u.name)
		}
		if u, found := r[socket{address, portOf(p)}]; found && u.service != service {
			return fmt.Sprintf("port %s of %s is kept for %s", portOf(p), address, u.name)
		}
	}
	return ""
}
