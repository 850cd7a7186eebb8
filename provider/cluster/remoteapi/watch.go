package remoteapi

import (
	"cmp"
	"context"
	"sync"

	apierrors "k8s.io/apimachinery/pkg/api/errors"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/labels"
	"k8s.io/apimachinery/pkg/runtime"
	"k8s.io/apimachinery/pkg/watch"
	"k8s.io/client-go/rest"
	"k8s.io/client-go/tools/cache"
)

// Change is what happened to a watched object.
type Change uint8

// An object is Listed if it was there when the watch began, and Written if it was created or updated later.
const (
	Listed Change = iota
	Written
	Deleted
)

// Watch describes an informer for objects that arrive as T and are cached as K.
type Watch[T runtime.Object, K metav1.Object] struct {
	// Group is the client of the API group, and nil for the core one.
	Group               rest.Interface
	Resource, Namespace string
	Labels              labels.Set
	Fields              string
	Example             T
	// Trim gets objects without their managed fields. It may be nil if K is T.
	Trim func(T) K
	// Equal, if set, suppresses OnChange for updates that change nothing of interest.
	Equal func(before, after K) bool
	// OnChange is never called after the watch's context has ended.
	OnChange func(K, Change)
	// OnFailure gets the errors that a retry is unlikely to cure.
	OnFailure func(error)
}

// Start runs the informer until ctx ends. It holds the lock while it calls OnChange.
func (w Watch[T, K]) Start(ctx context.Context, c *Client, lock sync.Locker) *Cache[K] {
	direct := cache.NewFilteredListWatchFromClient(cmp.Or(w.Group, c.Core.RESTClient()), w.Resource, w.Namespace, func(options *metav1.ListOptions) {
		options.LabelSelector, options.FieldSelector = w.Labels.String(), w.Fields
		if options.ResourceVersion == "0" {
			options.ResourceVersion = "" // an outdated list could hide a pod that runs
		}
	})
	informer := cache.NewSharedInformer(&cache.ListWatch{
		ListWithContextFunc: func(ctx context.Context, options metav1.ListOptions) (runtime.Object, error) {
			return retryOverload(ctx, &c.heartbeat, func() (runtime.Object, error) { return direct.ListWithContext(ctx, options) })
		},
		WatchFuncWithContext: func(ctx context.Context, options metav1.ListOptions) (watch.Interface, error) {
			return retryOverload(ctx, &c.heartbeat, func() (watch.Interface, error) { return direct.WatchWithContext(ctx, options) })
		},
	}, w.Example, 0)
	notify := func(object any, change Change) {
		if last, missed := object.(cache.DeletedFinalStateUnknown); missed {
			object = last.Obj
		}
		lock.Lock()
		defer lock.Unlock()
		if trimmed, ok := object.(K); ok && ctx.Err() == nil {
			w.OnChange(trimmed, change)
		}
	}
	// These three fail only on an informer that has been started.
	_ = informer.SetTransform(func(object any) (any, error) {
		if meta, ok := object.(metav1.Object); ok && meta.GetManagedFields() != nil {
			meta.SetManagedFields(nil)
		}
		if whole, ok := object.(T); ok && w.Trim != nil {
			return w.Trim(whole), nil
		}
		return object, nil
	})
	_ = informer.SetWatchErrorHandlerWithContext(func(_ context.Context, _ *cache.Reflector, err error) {
		if !informer.HasSynced() || apierrors.IsForbidden(err) || apierrors.IsUnauthorized(err) {
			w.OnFailure(err)
		}
	})
	registration, _ := informer.AddEventHandler(cache.ResourceEventHandlerDetailedFuncs{
		AddFunc: func(object any, initial bool) {
			if initial {
				notify(object, Listed)
			} else {
				notify(object, Written)
			}
		},
		UpdateFunc: func(older, newer any) {
			before, after := older.(K), newer.(K)
			if before.GetResourceVersion() != after.GetResourceVersion() && (w.Equal == nil || !w.Equal(before, after)) {
				notify(after, Written)
			}
		},
		DeleteFunc: func(object any) { notify(object, Deleted) },
	})
	go informer.RunWithContext(ctx)
	return &Cache[K]{Store: informer.GetStore(), Synced: registration.HasSyncedChecker()}
}

// Cache holds the objects of a Watch.
type Cache[K metav1.Object] struct {
	Store  cache.Store
	Synced cache.DoneChecker
}

// Get returns nil for an object that is not in the cache.
func (c *Cache[K]) Get(namespace, name string) K {
	object, _, _ := c.Store.GetByKey(cache.NewObjectName(namespace, name).String()) // an informer's store gives no errors
	found, _ := object.(K)
	return found
}

// List returns the objects in no particular order.
func (c *Cache[K]) List() (objects []K) {
	for _, object := range c.Store.List() {
		objects = append(objects, object.(K))
	}
	return objects
}

// Identity returns the metadata that every Trim must keep.
func Identity(object metav1.Object) metav1.ObjectMeta {
	return metav1.ObjectMeta{Namespace: object.GetNamespace(), Name: object.GetName(), UID: object.GetUID(), ResourceVersion: object.GetResourceVersion()}
}
