package balancer

import (
	"cmp"
	"context"
	"net/netip"
	"slices"

	v1 "k8s.io/api/core/v1"
	discoveryv1 "k8s.io/api/discovery/v1"
	apierrors "k8s.io/apimachinery/pkg/api/errors"
	"k8s.io/apimachinery/pkg/api/meta"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/runtime"
	"k8s.io/apimachinery/pkg/types"
	"k8s.io/client-go/rest"
	"k8s.io/client-go/tools/cache"
	"k8s.io/utils/ptr"

	"github.com/vkubelet/vkubelet/kube"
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
		ObjectMeta: *kube.Identity(node), remote: node.Labels[roleLabel] == remoteRole, excluded: excluded,
		onlyNamespace: node.Labels[namespaceLabel], kubeletPort: kube.HostKubeletPort(node),
		ready: slices.ContainsFunc(node.Status.Conditions, func(c v1.NodeCondition) bool {
			return c.Type == v1.NodeReady && c.Status == v1.ConditionTrue
		}),
	}
	for _, address := range kube.HostAddresses(node) {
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
		ObjectMeta: *kube.Identity(whole), family: v1.IPFamily(whole.AddressType),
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
	trimmed := &v1.Service{ObjectMeta: *kube.Identity(service)}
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

// watchedResource is a resource whose objects arrive as T and are kept as *K.
type watchedResource[T runtime.Object, K any] struct {
	client              rest.Interface
	resource, namespace string
	labels, fields      string
	example             T
	trim                func(T) *K
}

func nodeSource(client Client) watchedResource[*v1.Node, gatedNode] {
	return watchedResource[*v1.Node, gatedNode]{client: client.CoreV1().RESTClient(), resource: "nodes", labels: roleLabel, example: &v1.Node{}, trim: trimNode}
}

func serviceSource(client Client) watchedResource[*v1.Service, v1.Service] {
	return watchedResource[*v1.Service, v1.Service]{client: client.CoreV1().RESTClient(), resource: "services", example: &v1.Service{}, trim: trimService}
}

func sliceSource(client Client) watchedResource[*discoveryv1.EndpointSlice, endpointSlice] {
	return watchedResource[*discoveryv1.EndpointSlice, endpointSlice]{
		client: client.DiscoveryV1().RESTClient(), resource: "endpointslices", labels: "!" + v1.IsHeadlessService, example: &discoveryv1.EndpointSlice{}, trim: trimSlice,
	}
}

func podSource(client Client, node, namespace string) watchedResource[*v1.Pod, localPod] {
	return watchedResource[*v1.Pod, localPod]{
		client: client.CoreV1().RESTClient(), resource: "pods", namespace: namespace, fields: "spec.nodeName=" + node, example: &v1.Pod{}, trim: trimPod,
	}
}

func (s watchedResource[T, K]) listWatch() *cache.ListWatch {
	return cache.NewFilteredListWatchFromClient(s.client, s.resource, s.namespace, func(options *metav1.ListOptions) {
		options.LabelSelector, options.FieldSelector = s.labels, s.fields
		if options.ResourceVersion == "0" {
			options.ResourceVersion = "" // an outdated list could hide a claim, and its mirror would be deleted
		}
	})
}

// list asks the server, not a cache.
func (s watchedResource[T, K]) list(ctx context.Context) (kept []*K, err error) {
	list, err := s.listWatch().ListWithContext(ctx, metav1.ListOptions{})
	if err != nil {
		return nil, err
	}
	err = meta.EachListItem(list, func(object runtime.Object) error {
		kept = append(kept, s.trim(object.(T)))
		return nil
	})
	return kept, err
}

// watch queues a new plan whenever an object that matters is added, deleted or changed.
func (s watchedResource[T, K]) watch(ctx context.Context, c *controller, matters func(*K) bool, same func(before, after *K) bool) *kube.Informer[K] {
	informer := kube.NewInformer(s.listWatch(), s.example, s.trim, func(before, after *K) {
		if before != nil && after != nil && same(before, after) {
			return
		}
		if before != nil && matters(before) || after != nil && matters(after) {
			c.queue.Add(replanKey())
		}
	})
	var refusedAt *string
	// This fails only on an informer that has been started.
	_ = informer.SetWatchErrorHandler(func(_ *cache.Reflector, err error) {
		// An outage is for the Node's controller to report. The version moves only while the watch works.
		if at := informer.LastSyncResourceVersion(); apierrors.IsForbidden(err) && (refusedAt == nil || *refusedAt != at) {
			refusedAt = &at
			c.Log.Warn("the LoadBalancer gate cannot watch a resource; retrying", "resource", s.resource, "error", err)
		}
	})
	c.running.Go(func() { informer.RunWithContext(ctx) })
	return informer
}
