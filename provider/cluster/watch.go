package cluster

import (
	"context"

	apierrors "k8s.io/apimachinery/pkg/api/errors"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/runtime"
	"k8s.io/apimachinery/pkg/watch"
	"k8s.io/client-go/tools/cache"
)

// change is what became of a watched object.
type change uint8

const (
	listed change = iota // it was there when the watch began
	written
	deleted
)

// watchOf describes a watch of objects that arrive as T and are kept as K.
type watchOf[T runtime.Object, K metav1.Object] struct {
	resource, namespace string
	labels, fields      string
	example             T
	trim                func(T) K
	// same, if set, hides the updates that change nothing of note.
	same func(before, after K) bool
	// handle runs under the provider's lock, and never after the watch's context has ended.
	handle func(K, change)
	// broken hears of an error that waiting is unlikely to cure.
	broken func(error)
}

func (w watchOf[T, K]) start(ctx context.Context, c *cluster) (cache.Store, cache.DoneChecker) {
	source := cache.NewFilteredListWatchFromClient(c.client.CoreV1().RESTClient(), w.resource, w.namespace, func(options *metav1.ListOptions) {
		options.LabelSelector, options.FieldSelector = w.labels, w.fields
		if options.ResourceVersion == "0" {
			options.ResourceVersion = "" // an outdated list could hide a pod that runs
		}
	})
	patient := &cache.ListWatch{
		ListWithContextFunc: func(ctx context.Context, options metav1.ListOptions) (runtime.Object, error) {
			return outlast(ctx, c.heartbeat, func() (runtime.Object, error) { return source.ListWithContext(ctx, options) })
		},
		WatchFuncWithContext: func(ctx context.Context, options metav1.ListOptions) (watch.Interface, error) {
			return outlast(ctx, c.heartbeat, func() (watch.Interface, error) { return source.WatchWithContext(ctx, options) })
		},
	}
	informer := cache.NewSharedInformer(patient, w.example, 0)
	tell := func(object any, what change) {
		if last, missed := object.(cache.DeletedFinalStateUnknown); missed {
			object = last.Obj
		}
		c.mu.Lock()
		defer c.mu.Unlock()
		if kept, ok := object.(K); ok && ctx.Err() == nil {
			w.handle(kept, what)
		}
	}
	// These three fail only on an informer that has been started.
	_ = informer.SetTransform(func(object any) (any, error) {
		if whole, ok := object.(T); ok {
			return w.trim(whole), nil
		}
		return object, nil
	})
	_ = informer.SetWatchErrorHandlerWithContext(func(_ context.Context, _ *cache.Reflector, err error) {
		if !informer.HasSynced() || apierrors.IsForbidden(err) || apierrors.IsUnauthorized(err) {
			w.broken(err)
		}
	})
	registration, _ := informer.AddEventHandler(cache.ResourceEventHandlerDetailedFuncs{
		AddFunc: func(object any, initial bool) {
			if initial {
				tell(object, listed)
			} else {
				tell(object, written)
			}
		},
		UpdateFunc: func(older, newer any) {
			before, after := older.(K), newer.(K)
			if before.GetResourceVersion() != after.GetResourceVersion() && (w.same == nil || !w.same(before, after)) {
				tell(after, written)
			}
		},
		DeleteFunc: func(object any) { tell(object, deleted) },
	})
	go informer.RunWithContext(ctx)
	return informer.GetStore(), registration.HasSyncedChecker()
}

func withoutManagedFields[T metav1.Object](object T) T {
	object.SetManagedFields(nil)
	return object
}

// identityOf is the least that a watch must keep of an object.
func identityOf(object metav1.Object) metav1.ObjectMeta {
	return metav1.ObjectMeta{Namespace: object.GetNamespace(), Name: object.GetName(), UID: object.GetUID(), ResourceVersion: object.GetResourceVersion()}
}
