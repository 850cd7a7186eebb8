package harness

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
	"k8s.io/client-go/kubernetes"
	"k8s.io/client-go/tools/cache"

	"github.com/vkubelet/vkubelet/e2e/expect"
)

type object interface {
	runtime.Object
	metav1.Object
}

// History holds every version of some objects that a watch has seen, so that a test
// misses no passing state and can check the order of changes afterwards.
type History[T object] struct {
	mu       sync.Mutex
	versions []Version[T]
	grown    chan struct{}
}

type Version[T object] struct {
	Object T
	Gone   bool
}

// Record watches a resource of the core group until the test ends. selector is one of fields.
func Record[T object](t *testing.T, client kubernetes.Interface, kind T, resource, namespace, selector string) *History[T] {
	t.Helper()
	h := &History[T]{grown: make(chan struct{})}
	_, informer := cache.NewInformerWithOptions(cache.InformerOptions{
		ListerWatcher: cache.NewListWatchFromClient(
			client.CoreV1().RESTClient(), resource, namespace, fields.ParseSelectorOrDie(selector)),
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
	wait, done := context.WithTimeout(ctx, expect.Patience)
	defer done()
	if !cache.WaitForCacheSync(wait.Done(), informer.HasSynced) {
		t.Fatalf("cannot watch %s", resource)
	}
	return h
}

func (h *History[T]) add(obj any, gone bool) {
	if unseen, ok := obj.(cache.DeletedFinalStateUnknown); ok {
		obj = unseen.Obj
	}
	h.mu.Lock()
	defer h.mu.Unlock()
	h.versions = append(h.versions, Version[T]{obj.(T), gone})
	close(h.grown)
	h.grown = make(chan struct{})
}

func (h *History[T]) snapshot() ([]Version[T], <-chan struct{}) {
	h.mu.Lock()
	defer h.mu.Unlock()
	return slices.Clip(h.versions), h.grown
}

// All returns every version so far, oldest first.
func (h *History[T]) All() []Version[T] {
	versions, _ := h.snapshot()
	return versions
}

// Of returns the versions of one object, oldest first.
func (h *History[T]) Of(uid types.UID) []T {
	var objects []T
	for _, v := range h.All() {
		if v.Object.GetUID() == uid {
			objects = append(objects, v.Object)
		}
	}
	return objects
}

// Latest returns the last version of each object.
func (h *History[T]) Latest() []Version[T] { return lastOfEach(h.All()) }

func lastOfEach[T object](versions []Version[T]) []Version[T] {
	var last []Version[T]
	index := map[types.UID]int{}
	for _, v := range versions {
		if i, seen := index[v.Object.GetUID()]; seen {
			last[i] = v
		} else {
			index[v.Object.GetUID()] = len(last)
			last = append(last, v)
		}
	}
	return last
}

// Await returns the first version, current or yet to come, that meets the condition.
func (h *History[T]) Await(t *testing.T, what string, condition func(Version[T]) bool) T {
	t.Helper()
	timeout := time.After(expect.Patience)
	versions, grown := h.snapshot()
	for candidates := lastOfEach(versions); ; {
		if i := slices.IndexFunc(candidates, condition); i >= 0 {
			return candidates[i].Object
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
