package balancer

import (
	"fmt"
	"net/netip"
	"slices"

	v1 "k8s.io/api/core/v1"
	"k8s.io/apimachinery/pkg/util/sets"
)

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
