package node

import (
	"context"
	"sync"
	"time"

	coordinationv1 "k8s.io/api/coordination/v1"
	v1 "k8s.io/api/core/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/types"
	"k8s.io/component-helpers/apimachinery/lease"
	"k8s.io/utils/clock"
)

// leaseRunner renews the Lease of one Node object at a time.
type leaseRunner struct {
	owner   types.UID
	cancel  context.CancelFunc
	running sync.WaitGroup
}

// follow starts afresh when the Node was registered anew, so that the Lease has
// its new owner at once rather than being collected with the old one.
func (r *leaseRunner) follow(ctx context.Context, opts Options, owner types.UID, failed func()) {
	if owner == r.owner {
		return
	}
	r.stop()
	ctx, r.cancel = context.WithCancel(ctx)
	r.owner = owner

	setOwner := func(l *coordinationv1.Lease) error {
		l.Spec.HolderIdentity = &opts.Name
		l.OwnerReferences = []metav1.OwnerReference{{APIVersion: "v1", Kind: "Node", Name: opts.Name, UID: owner}}
		return nil
	}
	controller := lease.NewController(clock.RealClock{}, opts.Client, opts.Name, int32(leaseDuration/time.Second),
		failed, heartbeatPeriod, opts.Name, v1.NamespaceNodeLease, setOwner)
	r.running.Go(func() { controller.Run(ctx) })
}

func (r *leaseRunner) stop() {
	if r.cancel != nil {
		r.cancel()
	}
	r.running.Wait()
}
