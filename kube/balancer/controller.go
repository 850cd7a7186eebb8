package balancer

import (
	"context"
	"errors"
	"log/slog"
	"maps"
	"slices"
	"sync"
	"sync/atomic"
	"time"

	v1 "k8s.io/api/core/v1"
	"k8s.io/apimachinery/pkg/api/equality"
	apierrors "k8s.io/apimachinery/pkg/api/errors"
	"k8s.io/apimachinery/pkg/types"
	"k8s.io/apimachinery/pkg/util/sets"
	"k8s.io/apimachinery/pkg/util/strategicpatch"
	discoveryv1client "k8s.io/client-go/kubernetes/typed/discovery/v1"
	"k8s.io/client-go/tools/cache"
	"k8s.io/client-go/util/workqueue"

	"github.com/vkubelet/vkubelet/kube"
	"github.com/vkubelet/vkubelet/provider"
)

const (
	workers               = 4
	requestTimeout        = 30 * time.Second
	firstRetry, lastRetry = 50 * time.Millisecond, 15 * time.Second
	// Each plan is followed by a pause of pauseFactor times its duration, so that a large
	// and busy cluster costs each agent only part of one core.
	pauseFactor, longestPause = 9, 3 * time.Second
)

// Client has the API groups that the gate uses.
type Client interface {
	kube.CoreClient
	DiscoveryV1() discoveryv1client.DiscoveryV1Interface
}

// Options is what Run needs.
type Options struct {
	Client Client
	// Node is the agent's own, which has the NodeLabels. Namespace is the only one served, or empty for all.
	Node, Namespace string
	// Backend is nil on a host.
	Backend provider.Balancer
	Event   func(service *v1.Service, eventType, reason, message string)
	Log     *slog.Logger
}

type controller struct {
	Options
	running  sync.WaitGroup
	queue    workqueue.TypedRateLimitingInterface[types.NamespacedName]
	nodes    *kube.Informer[gatedNode]
	services *kube.Informer[v1.Service]
	slices   *kube.Informer[endpointSlice]
	pods     *kube.Informer[localPod]
	// due holds this agent's steps, and is nil until the first plan.
	due atomic.Pointer[plan]
	// failing holds the keys whose failure has been logged.
	failing sync.Map
	// warned holds the last plan's warnings.
	warned sets.Set[string]
}

func newQueue() workqueue.TypedRateLimitingInterface[types.NamespacedName] {
	return workqueue.NewTypedRateLimitingQueue(workqueue.NewTypedItemExponentialFailureRateLimiter[types.NamespacedName](firstRetry, lastRetry))
}

// Run serves Services until ctx ends, and retries all that fails.
func Run(ctx context.Context, opts Options) {
	c := &controller{Options: opts, queue: newQueue()}
	defer c.running.Wait()
	defer c.queue.ShutDown()

	c.nodes = nodeSource(c.Client).watch(ctx, c, func(*gatedNode) bool { return true }, (*gatedNode).same)
	c.services = serviceSource(c.Client).watch(ctx, c,
		func(s *v1.Service) bool { return concerns(s) || len(s.Spec.Ports) > 0 },
		func(before, after *v1.Service) bool { return before.ResourceVersion == after.ResourceVersion })
	c.slices = sliceSource(c.Client).watch(ctx, c, func(s *endpointSlice) bool {
		service, found := c.services.Get(s.service.Namespace, s.service.Name)
		return found && isOurs(service) || s.service == apiService()
	}, (*endpointSlice).same)
	if c.Backend == nil {
		c.pods = podSource(c.Client, c.Node, c.Namespace).watch(ctx, c, func(p *localPod) bool { return len(p.sockets) > 0 }, (*localPod).same)
	}
	if !cache.WaitFor(ctx, "", c.nodes.HasSyncedChecker(), c.services.HasSyncedChecker(), c.slices.HasSyncedChecker()) {
		return
	}
	c.queue.Add(replanKey())
	if c.Backend != nil {
		c.Backend.WatchMirrors(c)
	}
	for range workers {
		c.running.Go(func() { c.runWorker(ctx) })
	}
	<-ctx.Done()
}

func (c *controller) runWorker(ctx context.Context) {
	for {
		key, quit := c.queue.Get()
		if quit || ctx.Err() != nil {
			return
		}
		if err := c.sync(ctx, key); err == nil {
			c.queue.Forget(key)
			c.failing.Delete(key)
		} else if ctx.Err() == nil {
			c.queue.AddRateLimited(key)
			c.logFailure(key, err)
		}
		c.queue.Done(key)
	}
}

func (c *controller) logFailure(key types.NamespacedName, err error) {
	if errors.Is(err, provider.ErrAgain) || errors.Is(err, provider.ErrUnreachable) {
		return
	}
	if _, logged := c.failing.Swap(key, nil); logged {
		return
	}
	if key == replanKey() {
		c.Log.Warn("the LoadBalancer gate cannot list nodes; retrying", "error", err)
	} else {
		c.Log.Warn("cannot serve a LoadBalancer Service; retrying", "service", key.String(), "error", err)
	}
}

func (c *controller) sync(ctx context.Context, key types.NamespacedName) error {
	ctx, cancel := context.WithTimeout(ctx, requestTimeout)
	defer cancel()
	if key == replanKey() {
		return c.replan(ctx)
	}
	due := c.due.Load()
	if due == nil {
		return provider.ErrAgain
	}
	s, found := (*due)[key]
	switch {
	case !found:
		return c.removeUnclaimedMirror(ctx, key)
	case s.action == claim:
		return c.write(ctx, s.service, s.result())
	case !s.needsBackend():
		if err := c.write(ctx, s.service, s.result()); err != nil {
			return err
		}
		return c.removeUnclaimedMirror(ctx, key)
	case c.Backend == nil:
		return nil // the node had another provider when it made the claim
	case s.action == mirror:
		return c.mirror(ctx, s.service)
	}
	return c.release(ctx, s.service)
}

// write ignores a conflict, since the watch then brings the newer Service. Only the write
// that changes the condition records an event, so no event is recorded twice.
func (c *controller) write(ctx context.Context, before, after *v1.Service) error {
	if equality.Semantic.DeepEqual(before, after) {
		return nil
	}
	patch, err := conditionalPatch(before, after)
	if err != nil {
		return err
	}
	// A Service's status subresource takes finalizers and annotations too.
	_, err = c.Client.CoreV1().Services(before.Namespace).Patch(ctx, before.Name, types.StrategicMergePatchType, patch, kube.LenientPatch(), "status")
	if apierrors.IsConflict(err) || apierrors.IsNotFound(err) && !apierrors.IsUnexpectedServerError(err) {
		return nil
	} else if err != nil {
		return err
	}
	if was, is := conditionOf(before), conditionOf(after); is.Reason != "" && is.Message != was.Message {
		c.Event(after, reason(is.Reason).eventType(), is.Reason, is.Message)
	}
	return nil
}

func conditionalPatch(before, after *v1.Service) ([]byte, error) {
	return kube.GuardedPatch(before, after, func(from, to []byte) ([]byte, error) {
		return strategicpatch.CreateTwoWayMergePatch(from, to, &v1.Service{})
	})
}

// replanKey is the queue's key for making a new plan. One Service's addresses can depend on any other.
func replanKey() types.NamespacedName { return types.NamespacedName{} }

// replan queues the steps that are new, and records events for the warnings that are new.
func (c *controller) replan(ctx context.Context) error {
	began := time.Now()
	v := newView(c.nodes.List(), c.services.List(), c.slices.List())
	v.ipvs = c.Backend == nil && HostUsesIPVS()
	due := v.plan().dueFrom(c.Node, c.Namespace)
	var pods []*localPod
	if c.Backend == nil {
		pods = c.pods.List()
	}
	warnings := v.warningsFrom(c.Node, c.Namespace, pods)
	pause := min(pauseFactor*time.Since(began), longestPause)
	defer kube.Sleep(ctx, pause)

	var before plan
	if last := c.due.Load(); last != nil {
		before = *last
	}
	newWarnings := maps.Clone(warnings)
	maps.DeleteFunc(newWarnings, func(id string, _ warning) bool { return c.warned.Has(id) })
	dependsOnNodes := len(newWarnings) > 0
	for key, s := range due {
		dependsOnNodes = dependsOnNodes || !s.needsBackend() && !s.same(before[key])
	}
	if dependsOnNodes {
		if err := c.confirmNodes(ctx, v.nodes); err != nil {
			return err
		}
	}
	c.due.Store(&due)
	c.enqueue(before, due)
	c.warned = sets.KeySet(warnings)
	for _, w := range newWarnings {
		c.Event(w.service, v1.EventTypeWarning, string(w.reason), "the Service "+w.problem+"; "+w.remedy)
	}
	return nil
}

// confirmNodes asks the server, because an agent whose watch of Nodes lags could take
// itself for the writer, and undo the real one's work.
func (c *controller) confirmNodes(ctx context.Context, watched []*gatedNode) error {
	nodes, err := nodeSource(c.Client).list(ctx)
	if err == nil && !slices.EqualFunc(watched, sortNodes(nodes), (*gatedNode).same) {
		return provider.ErrAgain
	}
	return err
}

func (c *controller) enqueue(before, due plan) {
	for key, s := range due {
		switch last := before[key]; {
		case s.same(last):
		case s.needsBackend() && s.sameDesiredState(last):
			// This is usually the result of our own write, which must not cut a failure's back-off short.
			c.queue.AddRateLimited(key)
		default:
			c.queue.Add(key)
		}
	}
	for key, s := range before {
		if _, kept := due[key]; !kept && s.action != publish {
			c.queue.Add(key) // it may have left a mirror
		}
	}
}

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
