package balancer

import (
	"context"
	"errors"

	v1 "k8s.io/api/core/v1"
	"k8s.io/apimachinery/pkg/types"

	"github.com/vkubelet/vkubelet/provider"
)

// MirrorChanged implements provider.MirrorObserver.
func (c *controller) MirrorChanged(service types.NamespacedName) { c.queue.Add(service) }

// MirrorsChanged implements provider.MirrorObserver.
func (c *controller) MirrorsChanged() {
	if due := c.due.Load(); due != nil {
		for key := range *due {
			c.queue.Add(key)
		}
	}
}

// MirrorWarning implements provider.MirrorObserver.
func (c *controller) MirrorWarning(key types.NamespacedName, reason, message string) {
	if service, found := c.services.Get(key.Namespace, key.Name); found && claimOf(service) == c.Node {
		c.Event(service, v1.EventTypeWarning, reason, message)
	}
}

func (c *controller) mirror(ctx context.Context, service *v1.Service) error {
	remote, err := c.Backend.Mirror(ctx, service)
	if status, known := mirrorStatus(service, remote, err); known {
		if err := c.write(ctx, service, withStatus(service, status)); err != nil {
			return err
		}
	}
	return err
}

// mirrorStatus keeps the last known addresses when the backend gives none: its load balancer needs no API server.
func mirrorStatus(service *v1.Service, remote *v1.LoadBalancerStatus, err error) (status serviceStatus, known bool) {
	node, ingress := claimOf(service), service.Status.LoadBalancer.Ingress
	if remote != nil {
		ingress = remote.DeepCopy().Ingress
		for i := range ingress {
			// With ipMode VIP this cluster's kube-proxy would take the address's traffic, for pods that it may not reach.
			if ingress[i].IP != "" {
				ingress[i].IPMode = new(v1.LoadBalancerIPModeProxy)
			}
		}
	}
	switch {
	case errors.Is(err, provider.ErrAgain), errors.Is(err, provider.ErrUnreachable) && len(ingress) > 0:
		return serviceStatus{}, false
	case err != nil:
		return backendErrorStatus(node, ingress, err), true
	case len(ingress) == 0:
		return awaitingAddress(node), true
	}
	return serviceStatus{ingress: ingress, reason: mirrored, message: "published at the load balancer in the remote cluster of node " + node}, true
}

func backendErrorStatus(node string, ingress []v1.LoadBalancerIngress, err error) serviceStatus {
	if errors.Is(err, provider.ErrUnreachable) {
		// The error's own text varies from try to try, and each change would be a write.
		return serviceStatus{ingress: ingress, reason: remoteUnreachable, message: "node " + node + " cannot reach its remote cluster"}
	}
	return serviceStatus{ingress: ingress, reason: remoteError, message: err.Error()}
}

func (c *controller) release(ctx context.Context, service *v1.Service) error {
	gone, err := c.Backend.Unmirror(ctx, keyOf(service))
	if gone {
		return c.write(ctx, service, cleanedUp(service))
	}
	if !isOurs(service) || errors.Is(err, provider.ErrAgain) {
		return err
	}
	status := serviceStatus{reason: unmirroring, message: "waiting for the remote cluster of node " + c.Node + " to remove its load balancer"}
	if err != nil {
		status = backendErrorStatus(c.Node, service.Status.LoadBalancer.Ingress, err)
	}
	if err := c.write(ctx, service, withStatus(service, status)); err != nil {
		return err
	}
	return err
}

// removeUnclaimedMirror removes the mirror, if there is one, of a Service that this node has no claim on.
func (c *controller) removeUnclaimedMirror(ctx context.Context, key types.NamespacedName) error {
	if c.Backend == nil {
		return nil
	}
	_, err := c.Backend.Unmirror(ctx, key)
	return err
}
