package balancer

import (
	"context"
	"errors"
	"fmt"
	"slices"

	v1 "k8s.io/api/core/v1"

	"github.com/vkubelet/vkubelet/kube/diagnose"
)

// maxNamed bounds the problems that Inspect gives a finding each.
const maxNamed = 10

// Inspect tells who writes the Services of the namespace, or of all, and which of them have a problem.
func Inspect(ctx context.Context, client Client, check diagnose.Check, node, namespace string) []diagnose.Finding {
	nodes, nodeErr := nodeSource(client).list(ctx)
	services, serviceErr := serviceSource(client).list(ctx)
	pods, podErr := podSource(client, node, namespace).list(ctx)
	if err := errors.Join(nodeErr, serviceErr, podErr); err != nil {
		return []diagnose.Finding{check.Warn("cannot read the Nodes, Services and pods: %v", err).Run("kubectl get nodes,services --all-namespaces, with the agent's kubeconfig")}
	}
	services = slices.DeleteFunc(services, func(s *v1.Service) bool { return !concerns(s) || namespace != "" && s.Namespace != namespace })
	v := newView(nodes, services, nil)

	var addressed int
	var problems []diagnose.Finding
	for _, w := range slices.Concat(v.strandedClaims(), v.divertedPods(node, pods)) {
		problems = append(problems, check.Warn("Service %s %s", keyOf(w.service), w.problem).Fix("%s", w.remedy))
	}
	for _, service := range v.services {
		key, condition := keyOf(service), conditionOf(service)
		hasAddress := len(service.Status.LoadBalancer.Ingress) > 0
		if hasAddress {
			addressed++
		}
		describe := fmt.Sprintf("kubectl describe service --namespace %s %s", key.Namespace, key.Name)
		switch {
		case condition.Type == "":
			problems = append(problems, check.Warn("no agent has answered Service %s", key).Run("%s", describe))
		case !hasAddress:
			problems = append(problems, check.Warn("Service %s has no address: %s", key, condition.Message).Run("%s", describe))
		case reason(condition.Reason).eventType() == v1.EventTypeWarning:
			problems = append(problems, check.Warn("Service %s: %s", key, condition.Message).Run("%s", describe))
		}
	}
	writer := "no Ready node with the gate serves them all yet"
	if name := v.writer(namespace); name != "" {
		writer = name + " writes those that no node mirrors"
	}
	found := []diagnose.Finding{check.OK("%d of %d Services have an address; %s", addressed, len(services), writer)}
	if len(problems) > maxNamed {
		problems = append(problems[:maxNamed], check.Warn("%d more troubles are left out", len(problems)-maxNamed).Run("kubectl get services --all-namespaces"))
	}
	return append(found, problems...)
}

// InspectHost tells what keeps this host from serving.
func InspectHost(check diagnose.Check) []diagnose.Finding {
	if !hostUsesIPVS() {
		return nil
	}
	return []diagnose.Finding{check.Fail("this host has the link %s, so kube-proxy is in IPVS mode, in which publishing a node's address cuts the other nodes off from it", ipvsLink).
		Fix("turn the gate off, or change kube-proxy's mode to nftables or iptables and then run: ip link delete %s", ipvsLink)}
}
