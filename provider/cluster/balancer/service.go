package balancer

import (
	"errors"
	"fmt"
	"maps"
	"slices"
	"strings"

	v1 "k8s.io/api/core/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/types"

	"github.com/vkubelet/vkubelet/provider/cluster/remoteapi"
)

// serviceName begins with a letter, as a Service's name must.
func serviceName(home string) string {
	return remoteapi.HashedName("lb-"+home, "service", home)
}

// homeService returns the Service that a remote one mirrors. A copy has the marks too, but not the name.
func homeService(owner remoteapi.Owner, remote metav1.Object) (types.NamespacedName, bool) {
	annotations := remote.GetAnnotations()
	home := types.NamespacedName{Namespace: annotations[remoteapi.NamespaceKey], Name: annotations[remoteapi.NameKey]}
	return home, owner.Owns(remote) && remote.GetNamespace() == owner.Namespace(home.Namespace) && remote.GetName() == serviceName(home.Name)
}

// serviceAnnotationCrosses lets through what load balancers read, such as the request for an
// internal one. Others ask a cluster for DNS names and tunnels that are not the home Service's to have.
func serviceAnnotationCrosses(key string) bool {
	domain, _, _ := strings.Cut(key, "/")
	return !strings.HasPrefix(key, remoteapi.KeyPrefix) && (strings.Contains(key, "load-balancer") || strings.Contains(key, "loadbalancer") ||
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
		if strings.HasPrefix(key, remoteapi.KeyPrefix) {
			return fmt.Errorf("spec.selector has the label %s, which remote pods are not given", key)
		}
	}
	return nil
}

// remoteService returns the mirror as it should be. It keeps what the remote cluster has
// allocated or added to the current one, which is nil if there is none. Only a new one takes the class.
func remoteService(owner remoteapi.Owner, home, current *v1.Service, class string) *v1.Service {
	remote, desired := current.DeepCopy(), home.Spec.DeepCopy()
	if remote == nil {
		remote = &v1.Service{ObjectMeta: owner.ObjectMeta(home.Namespace, home.Name, serviceName(home.Name))}
	}
	setServiceAnnotations(remote, home)

	spec := &remote.Spec
	if spec.Type != v1.ServiceTypeLoadBalancer && class != "" {
		spec.LoadBalancerClass = &class
	}
	spec.Type, spec.ExternalName, spec.ExternalIPs = v1.ServiceTypeLoadBalancer, "", nil
	spec.Selector = owner.Labels()
	maps.Copy(spec.Selector, desired.Selector)
	for i, port := range desired.Ports {
		desired.Ports[i].NodePort = 0
		if j := slices.IndexFunc(spec.Ports, func(p v1.ServicePort) bool { return p.Port == port.Port && p.Protocol == port.Protocol }); j >= 0 {
			desired.Ports[i].NodePort = spec.Ports[j].NodePort
		}
	}
	spec.Ports, spec.AllocateLoadBalancerNodePorts = desired.Ports, desired.AllocateLoadBalancerNodePorts
	spec.ExternalTrafficPolicy, spec.InternalTrafficPolicy = desired.ExternalTrafficPolicy, desired.InternalTrafficPolicy
	spec.SessionAffinity, spec.SessionAffinityConfig = desired.SessionAffinity, desired.SessionAffinityConfig
	spec.LoadBalancerIP, spec.LoadBalancerSourceRanges = desired.LoadBalancerIP, desired.LoadBalancerSourceRanges
	// The families themselves are as a rule the home cluster's defaults, which the remote one may lack.
	spec.IPFamilyPolicy, spec.PublishNotReadyAddresses = desired.IPFamilyPolicy, desired.PublishNotReadyAddresses
	return remote
}

// setServiceAnnotations notes which keys came from home, so that they can be told from the remote cluster's own.
func setServiceAnnotations(remote, home *v1.Service) {
	for key := range strings.FieldsSeq(remote.Annotations[remoteapi.AppliedKey]) {
		if serviceAnnotationCrosses(key) {
			delete(remote.Annotations, key)
		}
	}
	var crossed []string
	for key, value := range home.Annotations {
		if serviceAnnotationCrosses(key) {
			remote.Annotations[key] = value
			crossed = append(crossed, key)
		}
	}
	slices.Sort(crossed)
	remote.Annotations[remoteapi.AppliedKey] = strings.Join(crossed, " ")
}
