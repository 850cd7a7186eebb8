package main

import (
	"context"
	"fmt"
	"maps"
	"slices"
	"sync"
	"time"

	v1 "k8s.io/api/core/v1"
	apierrors "k8s.io/apimachinery/pkg/api/errors"
	"k8s.io/apimachinery/pkg/api/meta"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/fields"
	"k8s.io/apimachinery/pkg/watch"
	"k8s.io/client-go/kubernetes"
	"k8s.io/client-go/tools/cache"
	watchtools "k8s.io/client-go/tools/watch"
)

type state string

const (
	ready state = "Ready"
	gone  state = "gone"
)

type milestone struct {
	name  string
	state state
}

// tracker notes when each node, or each pod, first reached a state. It keeps no
// objects, since it shares the machine with what it measures.
type tracker struct {
	changed chan struct{}

	mu      sync.Mutex
	reached map[milestone]time.Time
	lapsed  map[string]struct{}
}

// track follows a resource from now on, and calls fail if it cannot, or a pod fails.
func track(ctx context.Context, client kubernetes.Interface, resource string, fail func(error)) (*tracker, error) {
	source := cache.NewListWatchFromClient(client.CoreV1().RESTClient(), resource, metav1.NamespaceAll, fields.Everything())
	list, err := source.ListWithContext(ctx, metav1.ListOptions{Limit: 1})
	if err != nil {
		return nil, err
	}
	version, err := meta.NewAccessor().ResourceVersion(list)
	if err != nil {
		return nil, err
	}
	watcher, err := watchtools.NewRetryWatcherWithContext(ctx, version, source)
	if err != nil {
		return nil, err
	}
	t := &tracker{changed: make(chan struct{}, 1), reached: map[milestone]time.Time{}, lapsed: map[string]struct{}{}}
	go func() {
		for event := range watcher.ResultChan() {
			if err := t.observe(event); err != nil {
				fail(err)
			}
		}
		fail(fmt.Errorf("the watch on %s ended", resource))
	}()
	return t, nil
}

func (t *tracker) observe(event watch.Event) error {
	deleted := event.Type == watch.Deleted
	switch object := event.Object.(type) {
	case *v1.Node:
		t.note(object.Name, deleted, slices.ContainsFunc(object.Status.Conditions, func(c v1.NodeCondition) bool {
			return c.Type == v1.NodeReady && c.Status == v1.ConditionTrue
		}))
	case *v1.Pod:
		if object.Status.Phase == v1.PodFailed && object.DeletionTimestamp == nil {
			return fmt.Errorf("pod %s failed: %s %s", object.Name, object.Status.Reason, object.Status.Message)
		}
		t.note(object.Name, deleted, slices.ContainsFunc(object.Status.Conditions, func(c v1.PodCondition) bool {
			return c.Type == v1.PodReady && c.Status == v1.ConditionTrue
		}))
	default:
		return fmt.Errorf("watching: %w", apierrors.FromObject(object))
	}
	return nil
}

func (t *tracker) note(name string, deleted, isReady bool) {
	now := time.Now()
	t.mu.Lock()
	defer t.mu.Unlock()
	_, wasReady := t.reached[milestone{name, ready}]
	if wasReady && (deleted || !isReady) {
		t.lapsed[name] = struct{}{}
	}
	switch {
	case deleted:
		t.reached[milestone{name, gone}] = now
	case isReady && !wasReady:
		t.reached[milestone{name, ready}] = now
	default:
		return
	}
	select {
	case t.changed <- struct{}{}:
	default:
	}
}

// await returns when the last of the names reached the state. Calls must not overlap.
func (t *tracker) await(ctx context.Context, names []string, wanted state) (time.Time, error) {
	var last time.Time
	for len(names) > 0 {
		t.mu.Lock()
		at, reached := t.reached[milestone{names[0], wanted}]
		t.mu.Unlock()
		if reached {
			if names = names[1:]; at.After(last) {
				last = at
			}
			continue
		}
		select {
		case <-t.changed:
		case <-ctx.Done():
			return last, fmt.Errorf("waiting for %s to be %s: %w", names[0], wanted, context.Cause(ctx))
		}
	}
	return last, nil
}

// lapses names all that were Ready, and at some later moment were not.
func (t *tracker) lapses() []string {
	t.mu.Lock()
	defer t.mu.Unlock()
	return slices.Sorted(maps.Keys(t.lapsed))
}
