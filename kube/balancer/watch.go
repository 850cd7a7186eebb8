package balancer

import (
	"context"

	v1 "k8s.io/api/core/v1"
	discoveryv1 "k8s.io/api/discovery/v1"
	apierrors "k8s.io/apimachinery/pkg/api/errors"
	"k8s.io/apimachinery/pkg/api/meta"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/runtime"
	"k8s.io/client-go/rest"
	"k8s.io/client-go/tools/cache"

	"github.com/vkubelet/vkubelet/kube"
)

// watchedResource is a resource whose objects arrive as T and are kept as *K.
type watchedResource[T runtime.Object, K any] struct {
	client              rest.Interface
	resource, namespace string
	labels, fields      string
	example             T
	trim                func(T) *K
}

func nodeSource(client Client) watchedResource[*v1.Node, gatedNode] {
	return watchedResource[*v1.Node, gatedNode]{client: client.CoreV1().RESTClient(), resource: "nodes", labels: roleLabel, example: &v1.Node{}, trim: trimNode}
}

func serviceSource(client Client) watchedResource[*v1.Service, v1.Service] {
	return watchedResource[*v1.Service, v1.Service]{client: client.CoreV1().RESTClient(), resource: "services", example: &v1.Service{}, trim: trimService}
}

func sliceSource(client Client) watchedResource[*discoveryv1.EndpointSlice, endpointSlice] {
	return watchedResource[*discoveryv1.EndpointSlice, endpointSlice]{
		client: client.DiscoveryV1().RESTClient(), resource: "endpointslices", labels: "!" + v1.IsHeadlessService, example: &discoveryv1.EndpointSlice{}, trim: trimSlice,
	}
}

func podSource(client Client, node, namespace string) watchedResource[*v1.Pod, localPod] {
	return watchedResource[*v1.Pod, localPod]{
		client: client.CoreV1().RESTClient(), resource: "pods", namespace: namespace, fields: "spec.nodeName=" + node, example: &v1.Pod{}, trim: trimPod,
	}
}

func (s watchedResource[T, K]) listWatch() *cache.ListWatch {
	return cache.NewFilteredListWatchFromClient(s.client, s.resource, s.namespace, func(options *metav1.ListOptions) {
		options.LabelSelector, options.FieldSelector = s.labels, s.fields
		if options.ResourceVersion == "0" {
			options.ResourceVersion = "" // an outdated list could hide a claim, and its mirror would be deleted
		}
	})
}

// list asks the server, not a cache.
func (s watchedResource[T, K]) list(ctx context.Context) (kept []*K, err error) {
	list, err := s.listWatch().ListWithContext(ctx, metav1.ListOptions{})
	if err != nil {
		return nil, err
	}
	err = meta.EachListItem(list, func(object runtime.Object) error {
		kept = append(kept, s.trim(object.(T)))
		return nil
	})
	return kept, err
}

// watch queues a new plan whenever an object that matters is added, deleted or changed.
func (s watchedResource[T, K]) watch(ctx context.Context, c *controller, matters func(*K) bool, same func(before, after *K) bool) *kube.Informer[K] {
	informer := kube.NewInformer(s.listWatch(), s.example, s.trim, func(before, after *K) {
		if before != nil && after != nil && same(before, after) {
			return
		}
		if before != nil && matters(before) || after != nil && matters(after) {
			c.queue.Add(replanKey())
		}
	})
	var refusedAt *string
	// This fails only on an informer that has been started.
	_ = informer.SetWatchErrorHandler(func(_ *cache.Reflector, err error) {
		// An outage is for the Node's controller to report. The version moves only while the watch works.
		if at := informer.LastSyncResourceVersion(); apierrors.IsForbidden(err) && (refusedAt == nil || *refusedAt != at) {
			refusedAt = &at
			c.Log.Warn("the LoadBalancer gate cannot watch a resource; retrying", "resource", s.resource, "error", err)
		}
	})
	c.running.Go(func() { informer.RunWithContext(ctx) })
	return informer
}
