package balancer

import (
	"context"
	"errors"
	"fmt"
	"slices"

	v1 "k8s.io/api/core/v1"
	"k8s.io/client-go/kubernetes"

	"github.com/vkubelet/vkubelet/kube/diagnose"
)

// maxNamed bounds the Services that Inspect gives a finding each.
const maxNamed = 10

// Inspect tells who writes the Services of the namespace, or of all, and which of them are in trouble.
func Inspect(ctx context.Context, client kubernetes.Interface, check diagnose.Check, namespace string) []diagnose.Finding {
	members, nodeErr := nodeSource(client).list(ctx)
	services, serviceErr := serviceSource(client).list(ctx)
	if err := errors.Join(nodeErr, serviceErr); err != nil {
		return []diagnose.Finding{check.Warn("cannot read the Nodes and Services: %v", err).Run("kubectl get nodes,services --all-namespaces, with the agent's kubeconfig")}
	}
	return newView(members, services, nil).inspect(check, namespace)
}

func (v view) inspect(check diagnose.Check, namespace string) []diagnose.Finding {
	var total, addressed int
	var troubles []diagnose.Finding
	for _, service := range v.services {
		if !concerns(service) || namespace != "" && service.Namespace != namespace {
			continue
		}
		key, node, condition := keyOf(service), claimOf(service), conditionOf(service)
		hasAddress := len(service.Status.LoadBalancer.Ingress) > 0
		if total++; hasAddress {
			addressed++
		}
		describe := fmt.Sprintf("kubectl describe service --namespace %s %s", key.Namespace, key.Name)
		switch {
		case node != "" && !slices.ContainsFunc(v.members, func(m *member) bool { return m.Name == node && m.remote && m.ready }):
			troubles = append(troubles, check.Warn("Service %s is mirrored by %s, which is not a Ready cluster node with the gate on, so it cannot change or go", key, node).
				Fix("start that agent, or give up the mirror: kubectl annotate service --namespace %s %s %s-", key.Namespace, key.Name, ClaimAnnotation))
		case condition.Type == "":
			troubles = append(troubles, check.Warn("no agent has answered Service %s", key).Run("%s", describe))
		case !hasAddress:
			troubles = append(troubles, check.Warn("Service %s has no address: %s", key, condition.Message).Run("%s", describe))
		case reason(condition.Reason).eventType() == v1.EventTypeWarning:
			troubles = append(troubles, check.Warn("Service %s: %s", key, condition.Message).Run("%s", describe))
		}
	}
	writer := "no Ready node with the gate serves them all yet"
	if name := v.writer(namespace); name != "" {
		writer = name + " writes those that no node mirrors"
	}
	found := []diagnose.Finding{check.OK("%d of %d Services have an address; %s", addressed, total, writer)}
	if len(troubles) > maxNamed {
		troubles = append(troubles[:maxNamed], check.Warn("%d more Services need a look", len(troubles)-maxNamed).Run("kubectl get services --all-namespaces"))
	}
	return append(found, troubles...)
}
