package agent

import (
	"context"
	"log/slog"
	"slices"
	"sync/atomic"
	"time"

	v1 "k8s.io/api/core/v1"
	"k8s.io/apimachinery/pkg/types"
	"k8s.io/apimachinery/pkg/util/sets"

	"github.com/vkubelet/vkubelet/agent/pods"
	"github.com/vkubelet/vkubelet/kube"
	"github.com/vkubelet/vkubelet/provider"
)

// steadyContact is how long the API server must stay for a pod that is still down to have another cause.
const steadyContact = time.Minute

// lastKnownStore is the part of an offline.Store that says which pods may come back.
type lastKnownStore interface {
	Pods() []*v1.Pod
	WhyHeld(*v1.Pod) error
}

// fallbackInputs are the cluster's inputs, unless the API server stays long enough for the Node to register
// but not for the pods to come back. Those that are still down then get their last known inputs until it returns.
type fallbackInputs struct {
	cluster, lastKnown pods.Inputs
	store              lastKnownStore
	provider           provider.Provider
	// away is contact.away, and changed asks for a Sync.
	away    func() bool
	changed func(types.UID)
	log     *slog.Logger

	// resumed has the pods that get lastKnown. It is nil unless the API server is away.
	resumed atomic.Pointer[sets.Set[types.UID]]
}

// For implements pods.Inputs.
func (f *fallbackInputs) For(pod *v1.Pod) provider.Inputs {
	in := f.cluster.For(pod) // This also records the pod.
	if resumed := f.resumed.Load(); resumed != nil && resumed.Has(pod.UID) {
		return f.lastKnown.For(pod)
	}
	return in
}

// Release implements pods.Inputs.
func (f *fallbackInputs) Release(uid types.UID) {
	f.cluster.Release(uid)
	f.lastKnown.Release(uid)
}

// podsDown returns the provider's pods that have a container yet to start.
func (f *fallbackInputs) podsDown() sets.Set[types.UID] {
	down := sets.New[types.UID]()
	for _, known := range provider.KnownPods(f.provider) {
		notRunning := func(c v1.ContainerStatus) bool { return c.State.Running == nil }
		if isUnfinished(known) && slices.ContainsFunc(known.Status.Containers, notRunning) {
			down.Insert(known.Pod.UID)
		}
	}
	return down
}

// run returns once the pods that were down at the registration have come back and have the cluster's inputs.
func (f *fallbackInputs) run(ctx context.Context, down sets.Set[types.UID]) {
	for contactSince := time.Now(); len(down) > 0 && time.Since(contactSince) < steadyContact && kube.Sleep(ctx, contactPeriod); {
		if down = down.Intersection(f.podsDown()); len(down) > 0 && f.away() {
			f.resumeUntilContact(ctx, down)
			contactSince = time.Now()
		}
	}
}

// resumeUntilContact runs those of the pods that may come back on their last known inputs, until the API server returns.
func (f *fallbackInputs) resumeUntilContact(ctx context.Context, down sets.Set[types.UID]) {
	resumed := sets.New[types.UID]()
	for _, pod := range f.store.Pods() {
		if down.Has(pod.UID) && f.store.WhyHeld(pod) == nil {
			resumed.Insert(pod.UID)
		}
	}
	f.log.Warn("going on without the API server", "resumedPods", len(resumed))
	switchTo := func(set *sets.Set[types.UID]) {
		f.resumed.Store(set)
		for uid := range resumed {
			f.changed(uid)
		}
	}
	switchTo(&resumed)
	for f.away() {
		if !kube.Sleep(ctx, contactPeriod) {
			return
		}
	}
	switchTo(nil)
}
