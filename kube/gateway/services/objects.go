package services

import (
	"cmp"
	"net/netip"
	"slices"
	"strings"
	"unique"

	v1 "k8s.io/api/core/v1"
	networkingv1 "k8s.io/api/networking/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/labels"
	"k8s.io/apimachinery/pkg/types"
	"k8s.io/apimachinery/pkg/util/intstr"
	"k8s.io/client-go/tools/cache"
	"k8s.io/utils/ptr"

	"github.com/vkubelet/vkubelet/kube/gateway"
	"github.com/vkubelet/vkubelet/kube/gateway/policy"
	"github.com/vkubelet/vkubelet/provider"
	"github.com/vkubelet/vkubelet/provider/podspec"
)

// identity stands in for an ObjectMeta, at a quarter of its size. The gateway caches every pod of the cluster.
type identity struct {
	namespace, name string
	uid             types.UID
	version         string
}

func identityOf(object metav1.Object) identity {
	return identity{object.GetNamespace(), object.GetName(), object.GetUID(), object.GetResourceVersion()}
}

// GetObjectMeta is how an informer finds the key and the version.
func (i identity) GetObjectMeta() metav1.Object { return new(i.meta()) }

func (i identity) meta() metav1.ObjectMeta {
	return metav1.ObjectMeta{Namespace: i.namespace, Name: i.name, UID: i.uid, ResourceVersion: i.version}
}

func (i identity) key() cache.ObjectName { return cache.NewObjectName(i.namespace, i.name) }

// labelSet is a labels.Labels of which all replicas share one copy.
type labelSet struct{ text unique.Handle[string] }

func newLabelSet(set labels.Set) labelSet { return labelSet{unique.Make(set.String())} }

func (l labelSet) Lookup(label string) (string, bool) {
	for pair := range strings.SplitSeq(l.text.Value(), ",") {
		if key, value, _ := strings.Cut(pair, "="); key == label {
			return value, true
		}
	}
	return "", false
}

func (l labelSet) Has(label string) bool {
	_, found := l.Lookup(label)
	return found
}

func (l labelSet) Get(label string) string {
	value, _ := l.Lookup(label)
	return value
}

type pod struct {
	identity
	labels labelSet
	ips    []netip.Addr
	ports  []policy.NamedPort
	podState
}

type podState struct {
	node          string
	mirror, ended bool
	// unrouted says that it runs with no address. It is offloaded if its node is also a member.
	unrouted bool
	// ready and terminating are kept for an unrouted pod only, so that those of others cause no work.
	ready, terminating bool
}

func trimPod(whole *v1.Pod) *pod {
	p := &pod{identity: identityOf(whole), labels: newLabelSet(whole.Labels)}
	p.node, p.ended = whole.Spec.NodeName, provider.IsTerminal(whole.Status.Phase)
	// A node can make a mirror pod in any namespace, so one proves nothing.
	_, p.mirror = whole.Annotations[v1.MirrorPodAnnotationKey]
	for _, address := range whole.Status.PodIPs {
		if ip, err := netip.ParseAddr(address.IP); err == nil {
			p.ips = append(p.ips, ip)
		}
	}
	for i := range whole.Spec.Containers {
		p.addPorts(&whole.Spec.Containers[i])
	}
	for i := range whole.Spec.InitContainers {
		if init := &whole.Spec.InitContainers[i]; podspec.IsSidecar(init) {
			p.addPorts(init)
		}
	}
	if whole.Status.Phase == v1.PodRunning && whole.Status.PodIP == "" && !p.mirror {
		p.unrouted, p.terminating = true, whole.DeletionTimestamp != nil
		p.ready = slices.ContainsFunc(whole.Status.Conditions, func(c v1.PodCondition) bool {
			return c.Type == v1.PodReady && c.Status == v1.ConditionTrue
		})
	}
	return p
}

func (p *pod) addPorts(container *v1.Container) {
	for _, port := range container.Ports {
		if port.Name != "" && port.Protocol == v1.ProtocolTCP {
			p.ports = append(p.ports, policy.NamedPort{Name: port.Name, Number: port.ContainerPort})
		}
	}
}

func (p *pod) same(other *pod) bool {
	return p.uid == other.uid && p.labels == other.labels && p.podState == other.podState && slices.Equal(p.ips, other.ips)
}

// targetPort is zero if the pod has no port of the name that the Service gives.
func (p *pod) targetPort(port v1.ServicePort) int32 {
	if port.TargetPort.Type == intstr.Int {
		return port.TargetPort.IntVal
	}
	for _, named := range p.ports {
		if named.Name == port.TargetPort.StrVal {
			return named.Number
		}
	}
	return 0
}

type service struct {
	identity
	labels   labels.Set
	selector labels.ValidatedSetSelector
	// clusterIPs is empty for a headless or an ExternalName Service.
	clusterIPs      []netip.Addr
	tcpPorts        []v1.ServicePort
	otherPorts      []v1.ServicePort
	scope           gateway.Scope
	scopeErr        error
	externalName    bool
	nodeLocal       bool
	prefersNearby   bool
	sessionAffinity bool
	publishNotReady bool
}

func trimService(whole *v1.Service) *service {
	spec := &whole.Spec
	topologyMode := cmp.Or(whole.Annotations[v1.DeprecatedAnnotationTopologyAwareHints], whole.Annotations[v1.AnnotationTopologyMode])
	s := &service{
		identity: identityOf(whole), labels: whole.Labels, selector: spec.Selector,
		externalName:    spec.Type == v1.ServiceTypeExternalName,
		nodeLocal:       ptr.Deref(spec.InternalTrafficPolicy, "") == v1.ServiceInternalTrafficPolicyLocal,
		prefersNearby:   spec.TrafficDistribution != nil || strings.EqualFold(topologyMode, "auto"),
		sessionAffinity: spec.SessionAffinity == v1.ServiceAffinityClientIP,
		publishNotReady: spec.PublishNotReadyAddresses,
	}
	s.scope, s.scopeErr = gateway.ParseScope(whole.Labels[gateway.ExportLabel])
	for _, address := range spec.ClusterIPs {
		if ip, err := netip.ParseAddr(address); err == nil {
			s.clusterIPs = append(s.clusterIPs, ip)
		}
	}
	for _, port := range spec.Ports {
		if port.Protocol == v1.ProtocolTCP {
			s.tcpPorts = append(s.tcpPorts, port)
		} else {
			s.otherPorts = append(s.otherPorts, port)
		}
	}
	return s
}

// selects takes a pod of the Service's namespace.
func (s *service) selects(p *pod) bool { return len(s.selector) > 0 && s.selector.Matches(p.labels) }

type networkPolicy struct {
	identity
	compiled *policy.Policy
}

func trimPolicy(whole *networkingv1.NetworkPolicy) *networkPolicy {
	return &networkPolicy{identityOf(whole), policy.Compile(whole)}
}

type namespace struct {
	identity
	labels labelSet
}

func trimNamespace(whole *v1.Namespace) *namespace {
	return &namespace{identityOf(whole), newLabelSet(whole.Labels)}
}

// sameFamily returns the first of the addresses that is of the other's family.
func sameFamily(ips []netip.Addr, other netip.Addr) (netip.Addr, bool) {
	for _, ip := range ips {
		if ip.Is4() == other.Is4() {
			return ip, true
		}
	}
	return netip.Addr{}, false
}
