package node

import (
	"context"

	v1 "k8s.io/api/core/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/fields"
	"k8s.io/client-go/kubernetes"
	"k8s.io/client-go/tools/cache"
)

// Watch follows one Node by name, which is all that a node's credentials allow.
type Watch struct {
	informer cache.Controller
}

// NewWatch hands each version of the Node to observe, and nil when it is deleted.
func NewWatch(client kubernetes.Interface, name string, observe func(*v1.Node)) *Watch {
	changed := func(object any) {
		if node, ok := object.(*v1.Node); ok {
			observe(node)
		}
	}
	_, informer := cache.NewInformerWithOptions(cache.InformerOptions{
		ListerWatcher: cache.NewListWatchFromClient(client.CoreV1().RESTClient(), "nodes", metav1.NamespaceAll,
			fields.OneTermEqualSelector(metav1.ObjectNameField, name)),
		ObjectType: &v1.Node{},
		Handler: cache.ResourceEventHandlerFuncs{
			AddFunc:    changed,
			UpdateFunc: func(_, object any) { changed(object) },
			DeleteFunc: func(any) { observe(nil) },
		},
	})
	return &Watch{informer}
}

// Run watches until ctx ends.
func (w *Watch) Run(ctx context.Context) { w.informer.RunWithContext(ctx) }

// HasSynced reports whether the Node, if it exists, has been observed.
func (w *Watch) HasSynced() bool { return w.informer.HasSynced() }
