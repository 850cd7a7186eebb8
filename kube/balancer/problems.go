package balancer

import (
	"context"
	"errors"
	"fmt"
	"net/netip"
	"slices"

	v1 "k8s.io/api/core/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/labels"
	"k8s.io/apimachinery/pkg/types"

	"github.com/vkubelet/vkubelet/kube"
	"github.com/vkubelet/vkubelet/provider"
)

// warning is a problem that is not in the Service's status, because its writer cannot see it or is gone.
type warning struct {
	service         *v1.Service
	reason          reason
	problem, remedy string
}

// localPod is a pod of the agent's own node. It may read no others.
type localPod struct {
	metav1.ObjectMeta
	// sockets are those that it has on the node.
	sockets []socket
}

func trimPod(pod *v1.Pod) *localPod {
	p := &localPod{ObjectMeta: *kube.Identity(pod)}
	if provider.IsTerminal(pod.Status.Phase) {
		return p
	}
	onHost := pod.Status.PodIP != "" && pod.Status.PodIP == pod.Status.HostIP
	for _, container := range slices.Concat(pod.Spec.InitContainers, pod.Spec.Containers) {
		for _, declared := range container.Ports {
			s := socket{port: port{declared.HostPort, declared.Protocol}}
			if onHost {
				s.port.number = declared.ContainerPort
			}
			if ip, err := netip.ParseAddr(declared.HostIP); err == nil && !ip.IsUnspecified() {
				s.address = ip
			}
			if s.port.number != 0 {
				p.sockets, p.Labels = append(p.sockets, s), pod.Labels
			}
		}
	}
	return p
}

func (p *localPod) same(other *localPod) bool {
	return slices.Equal(p.sockets, other.sockets) && labels.Equals(p.Labels, other.Labels)
}

func (p *localPod) serves(service *v1.Service) bool {
	selector := service.Spec.Selector
	return p.Namespace == service.Namespace && len(selector) > 0 && labels.SelectorFromValidatedSet(selector).Matches(labels.Set(p.Labels))
}

// divertedPods reports the node's pods that lose a port to a Service which does not lead to them.
func (v view) divertedPods(node string, pods []*localPod) (found []warning) {
	i := slices.IndexFunc(v.nodes, func(n *gatedNode) bool { return n.Name == node && !n.remote })
	if i < 0 {
		return nil
	}
	services := map[socket]*v1.Service{}
	for _, address := range v.nodes[i].addresses {
		text := address.String()
		for _, service := range v.services {
			if isOurs(service) && slices.ContainsFunc(service.Status.LoadBalancer.Ingress, func(at v1.LoadBalancerIngress) bool { return at.IP == text }) {
				for _, p := range service.Spec.Ports {
					services[socket{address, portOf(p)}], services[socket{port: portOf(p)}] = service, service
				}
			}
		}
	}
	for _, pod := range pods {
		for _, s := range pod.sockets {
			if service := services[s]; service != nil && !pod.serves(service) {
				found = append(found, warning{
					service, podPortDiverted,
					fmt.Sprintf("takes the traffic for port %s of node %s from pod %s/%s", s.port, node, pod.Namespace, pod.Name),
					"give one of them another port",
				})
			}
		}
	}
	return found
}

// strandedClaims reports the Services whose claiming node is gone, not Ready or has the gate off.
func (v view) strandedClaims() (found []warning) {
	for _, service := range v.services {
		if node := claimOf(service); node != "" && !slices.ContainsFunc(v.nodes, func(n *gatedNode) bool { return n.Name == node && n.remote && n.ready }) {
			held := "change or go"
			if service.DeletionTimestamp != nil {
				held = "finish its deletion"
			}
			found = append(found, warning{
				service, claimStranded,
				fmt.Sprintf("is mirrored by %s, which is not a Ready cluster node with the gate on, so it cannot %s", node, held),
				fmt.Sprintf("start that agent, or give up the mirror: kubectl annotate service --namespace %s %s %s-", service.Namespace, service.Name, ClaimAnnotation),
			})
		}
	}
	return found
}

// warningsFrom returns the warnings that a node's agent should record, under keys that last as long as the problem.
func (v view) warningsFrom(node, only string, pods []*localPod) map[string]warning {
	due := map[string]warning{}
	for _, w := range slices.Concat(v.divertedPods(node, pods), v.strandedClaims()) {
		if namespace := w.service.Namespace; (only == "" || only == namespace) && (w.reason == podPortDiverted || v.writer(namespace) == node) {
			due[string(w.service.UID)+w.problem] = w
		}
	}
	return due
}

// Inspection is how the Services of type LoadBalancer stand.
type Inspection struct {
	// Services counts them, and Addressed those that have an address.
	Services, Addressed int
	// Writer is the node that writes those that no node mirrors, if there is one.
	Writer   string
	Problems []Problem
}

// Problem is something wrong with a Service.
type Problem struct {
	Service types.NamespacedName
	// Message names the Service. Remedy is empty if the Service's events tell more.
	Message, Remedy string
}

// Inspect reads the Services of the namespace, or of all, as the agent of this node sees them.
func Inspect(ctx context.Context, client Client, node, namespace string) (Inspection, error) {
	nodes, nodeErr := nodeSource(client).list(ctx)
	services, serviceErr := serviceSource(client).list(ctx)
	pods, podErr := podSource(client, node, namespace).list(ctx)
	if err := errors.Join(nodeErr, serviceErr, podErr); err != nil {
		return Inspection{}, err
	}
	services = slices.DeleteFunc(services, func(s *v1.Service) bool { return !concerns(s) || namespace != "" && s.Namespace != namespace })
	v := newView(nodes, services, nil)

	found := Inspection{Services: len(services), Writer: v.writer(namespace)}
	for _, w := range slices.Concat(v.strandedClaims(), v.divertedPods(node, pods)) {
		key := keyOf(w.service)
		found.Problems = append(found.Problems, Problem{key, "Service " + key.String() + " " + w.problem, w.remedy})
	}
	for _, service := range v.services {
		key, condition := keyOf(service), conditionOf(service)
		hasAddress := len(service.Status.LoadBalancer.Ingress) > 0
		if hasAddress {
			found.Addressed++
		}
		var message string
		switch {
		case condition.Type == "":
			message = "no agent has answered Service " + key.String()
		case !hasAddress:
			message = "Service " + key.String() + " has no address: " + condition.Message
		case reason(condition.Reason).eventType() == v1.EventTypeWarning:
			message = "Service " + key.String() + ": " + condition.Message
		default:
			continue
		}
		found.Problems = append(found.Problems, Problem{Service: key, Message: message})
	}
	return found, nil
}
