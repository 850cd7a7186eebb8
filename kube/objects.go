package kube

import (
	"context"
	"encoding/json"
	"errors"
	"net/netip"
	"net/url"
	"time"

	v1 "k8s.io/api/core/v1"
	apierrors "k8s.io/apimachinery/pkg/api/errors"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/runtime"
	"k8s.io/apimachinery/pkg/watch"
	"k8s.io/client-go/tools/cache"
)

// Watchable is the typed client of a resource.
type Watchable[List runtime.Object] interface {
	List(context.Context, metav1.ListOptions) (List, error)
	Watch(context.Context, metav1.ListOptions) (watch.Interface, error)
}

// ListWatch feeds an informer with one resource of the client's, narrowed by a field selector.
func ListWatch[List runtime.Object](client CoreClient, resource Watchable[List], selector string) cache.ListerWatcher {
	return cache.ToListWatcherWithWatchListSemantics(&cache.ListWatch{
		ListWithContextFunc: func(ctx context.Context, opts metav1.ListOptions) (runtime.Object, error) {
			opts.FieldSelector = selector
			return resource.List(ctx, opts)
		},
		WatchFuncWithContext: func(ctx context.Context, opts metav1.ListOptions) (watch.Interface, error) {
			opts.FieldSelector = selector
			return resource.Watch(ctx, opts)
		},
	}, client)
}

// Informer caches the objects of one resource, each trimmed to a Kept.
type Informer[Kept any] struct {
	cache.SharedIndexInformer
	handler cache.ResourceEventHandlerRegistration
}

// NewInformer calls changed for one change at a time. Its before is nil for an
// object that was added, and its after for one that was deleted.
func NewInformer[Whole runtime.Object, Kept any](source cache.ListerWatcher, example Whole, trim func(Whole) *Kept, changed func(before, after *Kept)) *Informer[Kept] {
	informer := cache.NewSharedIndexInformer(persistent(source), example, 0, cache.Indexers{})
	// These two calls fail only on an informer that has been started.
	_ = informer.SetTransform(func(object any) (any, error) {
		if whole, ok := object.(Whole); ok {
			return trim(whole), nil
		}
		return object, nil // it is trimmed already
	})
	handler, _ := informer.AddEventHandler(cache.ResourceEventHandlerFuncs{
		AddFunc:    func(object any) { changed(nil, object.(*Kept)) },
		UpdateFunc: func(before, after any) { changed(before.(*Kept), after.(*Kept)) },
		DeleteFunc: func(object any) {
			if missed, ok := object.(cache.DeletedFinalStateUnknown); ok {
				object = missed.Obj
			}
			if last, ok := object.(*Kept); ok {
				changed(last, nil)
			}
		},
	})
	return &Informer[Kept]{informer, handler}
}

// redialPeriod is the longest pause between an informer's tries to reach the API server.
const redialPeriod = 5 * time.Second

// persistent repeats the requests that do not reach the API server. An informer's own back-off, which is
// meant for a server that is overloaded, would leave its cache stale for up to a minute after an outage.
func persistent(source cache.ListerWatcher) cache.ListerWatcher {
	inner := cache.ToListerWatcherWithContext(source)
	return cache.ToListWatcherWithWatchListSemantics(&cache.ListWatch{
		ListWithContextFunc: untilAnswered(inner.ListWithContext),
		WatchFuncWithContext: untilAnswered(func(ctx context.Context, opts metav1.ListOptions) (watch.Interface, error) {
			stream, err := inner.WatchWithContext(ctx, opts)
			// An outage ends with a new list. If etcd was restored meanwhile, a watch from our version would stay silent.
			if isUnanswered(err) && opts.SendInitialEvents == nil {
				return nil, apierrors.NewResourceExpired(err.Error())
			}
			return stream, err
		}),
	}, source)
}

func isUnanswered(err error) bool {
	_, unanswered := errors.AsType[*url.Error](err)
	return unanswered
}

func untilAnswered[T any](request func(context.Context, metav1.ListOptions) (T, error)) func(context.Context, metav1.ListOptions) (T, error) {
	return func(ctx context.Context, opts metav1.ListOptions) (T, error) {
		for backoff := Backoff(time.Second, redialPeriod); ; {
			result, err := request(ctx, opts)
			if !isUnanswered(err) || !Sleep(ctx, backoff.Step()) {
				return result, err
			}
		}
	}
}

// HasSynced reports whether changed has been called for every object of the first list.
func (i *Informer[Kept]) HasSynced() bool { return i.handler.HasSynced() }

// HasSyncedChecker is HasSynced for cache.WaitFor.
func (i *Informer[Kept]) HasSyncedChecker() cache.DoneChecker { return i.handler.HasSyncedChecker() }

// List returns the cached objects, which must not be modified.
func (i *Informer[Kept]) List() (objects []*Kept) {
	for _, object := range i.GetStore().List() {
		objects = append(objects, object.(*Kept))
	}
	return objects
}

// Get returns one of List.
func (i *Informer[Kept]) Get(namespace, name string) (*Kept, bool) {
	object, _, _ := i.GetStore().GetByKey(cache.NewObjectName(namespace, name).String()) // a store gives no errors
	kept, found := object.(*Kept)
	return kept, found
}

// Identity keeps what a cache needs to tell objects and their versions apart.
func Identity[Object metav1.Object](object Object) *metav1.ObjectMeta {
	return &metav1.ObjectMeta{Namespace: object.GetNamespace(), Name: object.GetName(), ResourceVersion: object.GetResourceVersion()}
}

// GuardedPatch encodes two copies of an object for diff. The patch that results names the
// resource version, so the server applies it only to the copy that it was made from.
func GuardedPatch(from, to runtime.Object, diff func(from, to []byte) ([]byte, error)) ([]byte, error) {
	from = from.DeepCopyObject()
	from.(metav1.Object).SetResourceVersion("")
	before, beforeErr := json.Marshal(from)
	after, afterErr := json.Marshal(to)
	if err := errors.Join(beforeErr, afterErr); err != nil {
		return nil, err
	}
	return diff(before, after)
}

// LenientPatch has an older API server drop the fields that it does not know without a warning for each.
func LenientPatch() metav1.PatchOptions {
	return metav1.PatchOptions{FieldValidation: metav1.FieldValidationIgnore}
}

// FamilyOf returns an address's family, as Services name it.
func FamilyOf(ip netip.Addr) v1.IPFamily {
	if ip.Is4() {
		return v1.IPv4Protocol
	}
	return v1.IPv6Protocol
}
