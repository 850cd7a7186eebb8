package balancer

import (
	"cmp"
	"net/netip"
	"slices"

	v1 "k8s.io/api/core/v1"
	discoveryv1 "k8s.io/api/discovery/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/types"
	"k8s.io/utils/ptr"
)

// view is the cluster as the decisions see it.
type view struct {
	// nodes are in order of name, and services oldest first.
	nodes    []*gatedNode
	services []*v1.Service
	slices   map[types.NamespacedName][]*endpointSlice
	// ipvs says that this host's kube-proxy is in that mode. No other agent knows it.
	ipvs bool
}

// newView sorts its arguments in place.
func newView(nodes []*gatedNode, services []*v1.Service, endpointSlices []*endpointSlice) view {
	v := view{nodes: sortNodes(nodes), services: services, slices: map[types.NamespacedName][]*endpointSlice{}}
	slices.SortFunc(services, byAge)
	for _, slice := range endpointSlices {
		v.slices[slice.service] = append(v.slices[slice.service], slice)
	}
	return v
}

func sortNodes(nodes []*gatedNode) []*gatedNode {
	slices.SortFunc(nodes, func(a, b *gatedNode) int { return cmp.Compare(a.Name, b.Name) })
	return nodes
}

func byAge(a, b *v1.Service) int {
	return cmp.Or(a.CreationTimestamp.Compare(b.CreationTimestamp.Time), cmp.Compare(a.Namespace, b.Namespace), cmp.Compare(a.Name, b.Name))
}

func identityOf(object metav1.Object) metav1.ObjectMeta {
	return metav1.ObjectMeta{Namespace: object.GetNamespace(), Name: object.GetName(), ResourceVersion: object.GetResourceVersion()}
}

// gatedNode is a Node whose agent has the gate on.
type gatedNode struct {
	metav1.ObjectMeta
	remote, ready, excluded bool
	// onlyNamespace is the one that it serves, or empty for all.
	onlyNamespace string
	addresses     []netip.Addr
	kubeletPort   int32
}

func trimNode(node *v1.Node) *gatedNode {
	_, excluded := node.Labels[v1.LabelNodeExcludeBalancers]
	n := &gatedNode{
		ObjectMeta: identityOf(node), remote: node.Labels[roleLabel] == remoteRole, excluded: excluded,
		onlyNamespace: node.Labels[namespaceLabel], kubeletPort: node.Status.DaemonEndpoints.KubeletEndpoint.Port,
		ready: slices.ContainsFunc(node.Status.Conditions, func(c v1.NodeCondition) bool {
			return c.Type == v1.NodeReady && c.Status == v1.ConditionTrue
		}),
	}
	for _, address := range node.Status.Addresses {
		if ip, err := netip.ParseAddr(address.Address); err == nil && address.Type == v1.NodeInternalIP {
			n.addresses = append(n.addresses, ip)
		}
	}
	return n
}

func (n *gatedNode) same(other *gatedNode) bool {
	return n.Name == other.Name && n.remote == other.remote && n.ready == other.ready && n.excluded == other.excluded &&
		n.onlyNamespace == other.onlyNamespace && n.kubeletPort == other.kubeletPort && slices.Equal(n.addresses, other.addresses)
}

func (n *gatedNode) serves(namespace string) bool {
	return n.onlyNamespace == "" || n.onlyNamespace == namespace
}

type endpointSlice struct {
	metav1.ObjectMeta
	service   types.NamespacedName
	family    v1.IPFamily
	endpoints []endpoint
	// listeners are kept for the API server only.
	listeners []netip.AddrPort
}

type endpoint struct {
	node string
	// draining says that it terminates, but still answers.
	ready, draining bool
}

func apiService() types.NamespacedName {
	return types.NamespacedName{Namespace: metav1.NamespaceDefault, Name: "kubernetes"}
}

func trimSlice(whole *discoveryv1.EndpointSlice) *endpointSlice {
	s := &endpointSlice{
		ObjectMeta: identityOf(whole), family: v1.IPFamily(whole.AddressType),
		service: types.NamespacedName{Namespace: whole.Namespace, Name: whole.Labels[discoveryv1.LabelServiceName]},
	}
	for _, e := range whole.Endpoints {
		if e.NodeName != nil {
			s.endpoints = append(s.endpoints, endpoint{
				node: *e.NodeName, ready: ptr.Deref(e.Conditions.Ready, true),
				draining: ptr.Deref(e.Conditions.Serving, true) && ptr.Deref(e.Conditions.Terminating, false),
			})
		}
		if s.service != apiService() {
			continue
		}
		for _, ip := range parseAddresses(e.Addresses) {
			for _, p := range whole.Ports {
				s.listeners = append(s.listeners, netip.AddrPortFrom(ip, uint16(ptr.Deref(p.Port, 0))))
			}
		}
	}
	return s
}

func (s *endpointSlice) same(other *endpointSlice) bool {
	return s.service == other.service && slices.Equal(s.endpoints, other.endpoints) && slices.Equal(s.listeners, other.listeners)
}

// trimService keeps only the ports that a Service of another class may have on a node.
func trimService(service *v1.Service) *v1.Service {
	if concerns(service) {
		service.ManagedFields = nil // nothing else is trimmed, because patches are made from this copy
		return service
	}
	trimmed := &v1.Service{ObjectMeta: identityOf(service)}
	if spec := service.Spec; spec.Type != v1.ServiceTypeClusterIP || len(spec.ExternalIPs) > 0 {
		trimmed.Spec = v1.ServiceSpec{Ports: spec.Ports, ExternalIPs: spec.ExternalIPs, HealthCheckNodePort: spec.HealthCheckNodePort}
		trimmed.Status.LoadBalancer = service.Status.LoadBalancer
	}
	return trimmed
}

func parseAddresses(texts []string) (addresses []netip.Addr) {
	for _, text := range texts {
		if ip, err := netip.ParseAddr(text); err == nil {
			addresses = append(addresses, ip)
		}
	}
	return addresses
}

func familyOf(ip netip.Addr) v1.IPFamily {
	if ip.Is4() {
		return v1.IPv4Protocol
	}
	return v1.IPv6Protocol
}
