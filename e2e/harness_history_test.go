package e2e

import (
	"context"
	"slices"
	"sync"
	"testing"
	"time"

	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/fields"
	"k8s.io/apimachinery/pkg/runtime"
	"k8s.io/apimachinery/pkg/types"
	"k8s.io/client-go/tools/cache"
)

type object interface {
	runtime.Object
	metav1.Object
}

// history holds every version of some objects that a watch has seen, so that a test
// misses no passing state and can check the order of changes afterwards.
type history[T object] struct {
	mu       sync.Mutex
	versions []version[T]
	grown    chan struct{}
}

type version[T object] struct {
	object T
	gone   bool
}

func record[T object](t *testing.T, kind T, resource, namespace, selector string) *history[T] {
	t.Helper()
	h := &history[T]{grown: make(chan struct{})}
	_, informer := cache.NewInformerWithOptions(cache.InformerOptions{
		ListerWatcher: cache.NewListWatchFromClient(
			suite.cluster.Client.CoreV1().RESTClient(), resource, namespace, fields.ParseSelectorOrDie(selector)),
		ObjectType: kind,
		Handler: cache.ResourceEventHandlerFuncs{
			AddFunc:    func(obj any) { h.add(obj, false) },
			UpdateFunc: func(_, obj any) { h.add(obj, false) },
			DeleteFunc: func(obj any) { h.add(obj, true) },
		},
	})
	// The test's own context ends before its clean-up, which still needs the history.
	ctx, cancel := context.WithCancel(context.Background())
	t.Cleanup(cancel)
	go informer.RunWithContext(ctx)
	wait, done := context.WithTimeout(ctx, patience)
	defer done()
	if !cache.WaitForCacheSync(wait.Done(), informer.HasSynced) {
		t.Fatalf("cannot watch %s", resource)
	}
	return h
}

func (h *history[T]) add(obj any, gone bool) {
	if unseen, ok := obj.(cache.DeletedFinalStateUnknown); ok {
		obj = unseen.Obj
	}
	h.mu.Lock()
	defer h.mu.Unlock()
	h.versions = append(h.versions, version[T]{obj.(T), gone})
	close(h.grown)
	h.grown = make(chan struct{})
}

func (h *history[T]) snapshot() ([]version[T], <-chan struct{}) {
	h.mu.Lock()
	defer h.mu.Unlock()
	return slices.Clip(h.versions), h.grown
}

func (h *history[T]) all() []version[T] {
	versions, _ := h.snapshot()
	return versions
}

// of returns the versions of one object, oldest first.
func (h *history[T]) of(uid types.UID) []T {
	var objects []T
	for _, v := range h.all() {
		if v.object.GetUID() == uid {
			objects = append(objects, v.object)
		}
	}
	return objects
}

// latest returns the last version of each object.
func (h *history[T]) latest() []version[T] { return lastOfEach(h.all()) }

func lastOfEach[T object](versions []version[T]) []version[T] {
	var last []version[T]
	index := map[types.UID]int{}
	for _, v := range versions {
		if i, seen := index[v.object.GetUID()]; seen {
			last[i] = v
		} else {
			index[v.object.GetUID()] = len(last)
			last = append(last, v)
		}
	}
	return last
}

// await returns the first version, current or yet to come, that meets the condition.
func (h *history[T]) await(t *testing.T, what string, condition func(version[T]) bool) T {
	t.Helper()
	timeout := time.After(patience)
	versions, grown := h.snapshot()
	for candidates := lastOfEach(versions); ; {
		if i := slices.IndexFunc(candidates, condition); i >= 0 {
			return candidates[i].object
		}
		select {
		case <-grown:
		case <-timeout:
			t.Fatalf("gave up waiting for %s", what)
		}
		seen := len(versions)
		versions, grown = h.snapshot()
		candidates = versions[seen:]
	}
}
