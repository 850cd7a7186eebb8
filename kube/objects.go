package kube

import (
	"context"
	"encoding/json"
	"errors"
	"net/netip"

	v1 "k8s.io/api/core/v1"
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

// Trim makes an informer's transform. An object of another type, such as one that is trimmed already, passes unchanged.
func Trim[Whole, Kept any](trim func(Whole) Kept) cache.TransformFunc {
	return func(object any) (any, error) {
		if whole, ok := object.(Whole); ok {
			return trim(whole), nil
		}
		return object, nil
	}
}

// Cached lists an informer's objects.
func Cached[T any](store cache.Store) (objects []T) {
	for _, object := range store.List() {
		objects = append(objects, object.(T))
	}
	return objects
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

// HostIPs are what a pod shows of its host: the node's first address of each family,
// internal ones before external.
func HostIPs(node *v1.Node) []string {
	var ips []string
	haveFamily := map[bool]bool{}
	for _, kind := range []v1.NodeAddressType{v1.NodeInternalIP, v1.NodeExternalIP} {
		for _, address := range node.Status.Addresses {
			ip, err := netip.ParseAddr(address.Address)
			if address.Type == kind && err == nil && !haveFamily[ip.Is4()] {
				haveFamily[ip.Is4()] = true
				ips = append(ips, ip.String())
			}
		}
	}
	return ips
}
