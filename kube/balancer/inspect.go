package balancer

import (
	"context"
	"errors"
	"slices"

	v1 "k8s.io/api/core/v1"
	"k8s.io/apimachinery/pkg/types"
)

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
