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

// user is who has a socket. service, if set, may have it a second time.
type user struct {
	name    string
	service *v1.Service
}

// takenPorts are those that no Service is given, because every kube-proxy in the
// cluster would divert their traffic to it.
type takenPorts map[socket]user

// takenPorts leaves out the addresses of the hosted Services, which settle shares out.
func (v view) takenPorts(hosted []*v1.Service) takenPorts {
	taken := takenPorts{
		{port: tcp(22)}:                    {name: "SSH"},
		{port: tcp(10250)}:                 {name: "the kubelet API"},
		{port: tcp(10256)}:                 {name: "kube-proxy's health check"},
		{port: tcp(10260)}:                 {name: "the admission webhook"},
		{port: port{4789, v1.ProtocolUDP}}: {name: "VXLAN"},
		{port: port{8472, v1.ProtocolUDP}}: {name: "VXLAN"},
	}
	ours := sets.New(hosted...)
	for _, service := range v.services {
		taken.addService(service, ours.Has(service))
	}
	for _, m := range v.members {
		for _, address := range m.addresses {
			taken[socket{address, tcp(m.kubeletPort)}] = user{name: "the kubelet API"}
		}
	}
	for _, slice := range v.slices[apiService()] {
		for _, at := range slice.listeners {
			taken[socket{at.Addr(), tcp(int32(at.Port()))}] = user{name: "the API server"}
			taken[socket{at.Addr(), tcp(2379)}] = user{name: "etcd"}
			taken[socket{at.Addr(), tcp(2380)}] = user{name: "etcd"}
		}
	}
	return taken
}

func (t takenPorts) addService(service *v1.Service, hosted bool) {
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
			t[socket{address, portOf(p)}] = user{name, service}
		}
		if p.NodePort != 0 {
			t[socket{port: port{p.NodePort, p.Protocol}}] = user{name + ", as a node port", service}
		}
	}
	if number := service.Spec.HealthCheckNodePort; number != 0 {
		t[socket{port: tcp(number)}] = user{name: "the health check of " + name}
	}
}

// obstacle says why the Service cannot have the address, or nothing.
func (t takenPorts) obstacle(service *v1.Service, address netip.Addr) string {
	for _, p := range service.Spec.Ports {
		if u, found := t[socket{port: portOf(p)}]; found && u.service != service {
			return fmt.Sprintf("port %s is kept for %s", portOf(p), u.name)
		}
		if u, found := t[socket{address, portOf(p)}]; found && u.service != service {
			return fmt.Sprintf("port %s of %s is kept for %s", portOf(p), address, u.name)
		}
	}
	return ""
}
