package cluster

import (
	"errors"
	"fmt"
	"maps"
	"slices"
	"strings"

	v1 "k8s.io/api/core/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/types"
)

// serviceName begins with a letter, as a Service's name must.
func serviceName(home string) string {
	return hashedName("lb-"+home, "service", home)
}

// homeService returns the Service that a remote one mirrors. A copy has the marks too, but not the name.
func (o owner) homeService(remote metav1.Object) (types.NamespacedName, bool) {
	notes := remote.GetAnnotations()
	home := types.NamespacedName{Namespace: notes[namespaceKey], Name: notes[nameKey]}
	return home, o.owns(remote) && remote.GetNamespace() == o.namespace(home.Namespace) && remote.GetName() == serviceName(home.Name)
}

// serviceAnnotationCrosses lets through what load balancers read, such as the wish for an
// internal one. Others ask a cluster for DNS names and tunnels that are not the home Service's to have.
func serviceAnnotationCrosses(key string) bool {
	domain, _, _ := strings.Cut(key, "/")
	return !strings.HasPrefix(key, ownPrefix) && (strings.Contains(key, "load-balancer") || strings.Contains(key, "loadbalancer") ||
		slices.Contains([]string{
			"service.beta.kubernetes.io", "service.kubernetes.io", "cloud.google.com", "networking.gke.io",
			"metallb.io", "metallb.universe.tf", "lbipam.cilium.io", "kube-vip.io",
		}, domain))
}

func checkSelector(home *v1.Service) error {
	if len(home.Spec.Selector) == 0 {
		return errors.New("spec.selector is empty, and endpoints that are kept by hand do not reach the remote cluster")
	}
	for _, key := range slices.Sorted(maps.Keys(home.Spec.Selector)) {
		if strings.HasPrefix(key, ownPrefix) {
			return fmt.Errorf("spec.selector has the label %s, which remote pods are not given", key)
		}
	}
	return nil
}

// remoteService returns the mirror as it should be. It keeps what the remote cluster has
// allocated or added to the current one, which is nil if there is none. Only a new one takes the class.
func (o owner) remoteService(home, current *v1.Service, class string) *v1.Service {
	remote, wish := current.DeepCopy(), home.Spec.DeepCopy()
	if remote == nil {
		remote = &v1.Service{ObjectMeta: o.meta(home.Namespace, home.Name, serviceName(home.Name))}
	}
	setServiceAnnotations(remote, home)

	spec := &remote.Spec
	if spec.Type != v1.ServiceTypeLoadBalancer && class != "" {
		spec.LoadBalancerClass = &class
	}
	spec.Type, spec.ExternalName, spec.ExternalIPs = v1.ServiceTypeLoadBalancer, "", nil
	spec.Selector = o.mark()
	maps.Copy(spec.Selector, wish.Selector)
	for i, port := range wish.Ports {
		wish.Ports[i].NodePort = 0
		if j := slices.IndexFunc(spec.Ports, func(p v1.ServicePort) bool { return p.Port == port.Port && p.Protocol == port.Protocol }); j >= 0 {
			wish.Ports[i].NodePort = spec.Ports[j].NodePort
		}
	}
	spec.Ports, spec.AllocateLoadBalancerNodePorts = wish.Ports, wish.AllocateLoadBalancerNodePorts
	spec.ExternalTrafficPolicy, spec.InternalTrafficPolicy = wish.ExternalTrafficPolicy, wish.InternalTrafficPolicy
	spec.SessionAffinity, spec.SessionAffinityConfig = wish.SessionAffinity, wish.SessionAffinityConfig
	spec.LoadBalancerIP, spec.LoadBalancerSourceRanges = wish.LoadBalancerIP, wish.LoadBalancerSourceRanges
	// The families themselves are as a rule the home cluster's defaults, which the remote one may lack.
	spec.IPFamilyPolicy, spec.PublishNotReadyAddresses = wish.IPFamilyPolicy, wish.PublishNotReadyAddresses
	return remote
}

// setServiceAnnotations notes which keys came from home, so that they can be told from the remote cluster's own.
func setServiceAnnotations(remote, home *v1.Service) {
	for key := range strings.FieldsSeq(remote.Annotations[appliedKey]) {
		if serviceAnnotationCrosses(key) {
			delete(remote.Annotations, key)
		}
	}
	var crossed []string
	for key, value := range home.Annotations {
		if serviceAnnotationCrosses(key) {
			remote.Annotations[key], crossed = value, append(crossed, key)
		}
	}
	slices.Sort(crossed)
	remote.Annotations[appliedKey] = strings.Join(crossed, " ")
}
