// Package balancer serves the Services of type LoadBalancer that have vkubelet's class.
//
// Every agent watches the same Nodes, Services and EndpointSlices, and derives from
// them alone who writes each Service and what. There is no election and no other state.
package balancer

import (
	"slices"

	v1 "k8s.io/api/core/v1"
	"k8s.io/apimachinery/pkg/api/meta"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/types"
	"k8s.io/utils/ptr"
)

const (
	// Class is the loadBalancerClass that is served.
	Class = "virtual-kubelet.io/vkubelet"
	// ClaimAnnotation names the node that mirrors a Service.
	ClaimAnnotation = "virtual-kubelet.io/load-balancer-node"

	finalizer     = "virtual-kubelet.io/load-balancer"
	conditionType = "virtual-kubelet.io/LoadBalancer"

	roleLabel            = "virtual-kubelet.io/load-balancer"
	hostRole, remoteRole = "host", "remote"
	namespaceLabel       = "virtual-kubelet.io/load-balancer-namespace"
)

// reason is the reason of a Service's condition, and of the event that reports a change of it.
type reason string

const (
	published   reason = "Published"
	noEndpoints reason = "NoEndpoints"
	mirrored    reason = "Mirrored"
	mirroring   reason = "Mirroring"
	unmirroring reason = "Unmirroring"

	noNodes           reason = "NoNodes"
	portInUse         reason = "PortInUse"
	addressLeftOut    reason = "AddressLeftOut"
	unknownAddress    reason = "UnknownAddress"
	ipvsMode          reason = "IPVSMode"
	remoteError       reason = "RemoteError"
	remoteUnreachable reason = "RemoteUnreachable"

	// These are of events only.
	podPortDiverted reason = "PodPortDiverted"
	claimStranded   reason = "ClaimStranded"
)

func (r reason) eventType() string {
	if slices.Contains([]reason{published, noEndpoints, mirrored, mirroring, unmirroring}, r) {
		return v1.EventTypeNormal
	}
	return v1.EventTypeWarning
}

// NodeLabels are how an agent tells the others that it takes part. remote says that
// it mirrors Services, and a namespace that it serves no other.
func NodeLabels(remote bool, namespace string) map[string]string {
	labels := map[string]string{roleLabel: hostRole}
	if remote {
		labels[roleLabel] = remoteRole
	}
	if namespace != "" {
		labels[namespaceLabel] = namespace
	}
	return labels
}

func keyOf(service *v1.Service) types.NamespacedName {
	return types.NamespacedName{Namespace: service.Namespace, Name: service.Name}
}

func isOurs(service *v1.Service) bool {
	return service.Spec.Type == v1.ServiceTypeLoadBalancer && ptr.Deref(service.Spec.LoadBalancerClass, "") == Class
}

// concerns is also true of a Service that is no longer ours, until our condition and finalizer are removed.
func concerns(service *v1.Service) bool {
	return isOurs(service) || slices.Contains(service.Finalizers, finalizer) || conditionOf(service).Type != ""
}

// claimOf returns the node that may have a mirror of the Service, or nothing.
func claimOf(service *v1.Service) string {
	if !slices.Contains(service.Finalizers, finalizer) {
		return ""
	}
	return service.Annotations[ClaimAnnotation]
}

func conditionOf(service *v1.Service) metav1.Condition {
	return ptr.Deref(meta.FindStatusCondition(service.Status.Conditions, conditionType), metav1.Condition{})
}

// serviceStatus is what a Service's status is to say.
type serviceStatus struct {
	ingress []v1.LoadBalancerIngress
	reason  reason
	message string
	held    heldPorts
}

func withStatus(service *v1.Service, status serviceStatus) *v1.Service {
	service = service.DeepCopy()
	service.Status.LoadBalancer.Ingress = status.ingress
	condition := metav1.Condition{Type: conditionType, Status: metav1.ConditionFalse, Reason: string(status.reason), Message: status.message, ObservedGeneration: int64(status.held)}
	if len(status.ingress) > 0 {
		condition.Status = metav1.ConditionTrue
	}
	meta.SetStatusCondition(&service.Status.Conditions, condition)
	return service
}

func withClaim(service *v1.Service, node string) *v1.Service {
	service = withStatus(service, awaitingAddress(node))
	metav1.SetMetaDataAnnotation(&service.ObjectMeta, ClaimAnnotation, node)
	if !slices.Contains(service.Finalizers, finalizer) {
		service.Finalizers = append(service.Finalizers, finalizer)
	}
	return service
}

func awaitingAddress(node string) serviceStatus {
	return serviceStatus{reason: mirroring, message: "waiting for an address from the remote cluster of node " + node}
}

// dropFinalizer changes its argument, which must be a copy.
func dropFinalizer(service *v1.Service) *v1.Service {
	service.Finalizers = slices.DeleteFunc(service.Finalizers, func(name string) bool { return name == finalizer })
	return service
}

func cleanedUp(service *v1.Service) *v1.Service {
	service = dropFinalizer(service.DeepCopy())
	delete(service.Annotations, ClaimAnnotation)
	meta.RemoveStatusCondition(&service.Status.Conditions, conditionType)
	if isOurs(service) {
		service.Status.LoadBalancer.Ingress = nil
	}
	return service
}
