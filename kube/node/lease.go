package node

import (
	"context"
	"errors"
	"fmt"
	"sync"
	"sync/atomic"
	"time"

	coordinationv1 "k8s.io/api/coordination/v1"
	v1 "k8s.io/api/core/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/types"
	"k8s.io/client-go/kubernetes"
	leases "k8s.io/client-go/kubernetes/typed/coordination/v1"
	"k8s.io/component-helpers/apimachinery/lease"
	"k8s.io/utils/clock"
)

// leaseRunner renews the Lease of one Node object at a time.
type leaseRunner struct {
	progress *progress
	owner    types.UID
	cancel   context.CancelFunc
	running  sync.WaitGroup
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
	client := leaseClientset{group: timedGroup{opts.Client.CoordinationV1(), r.progress}}
	controller := lease.NewController(clock.RealClock{}, client, opts.Name, int32(leaseDuration/time.Second),
		failed, heartbeatPeriod, opts.Name, v1.NamespaceNodeLease, setOwner)
	stamp(&r.progress.leaseTried)
	r.running.Go(func() { controller.Run(ctx) })
}

func (r *leaseRunner) stop() {
	if r.cancel != nil {
		r.cancel()
	}
	r.running.Wait()
}

// leaseClientset is for the lease controller, which asks for a whole clientset and uses only
// this group. The embedded interface is nil.
type leaseClientset struct {
	kubernetes.Interface
	group timedGroup
}

func (c leaseClientset) CoordinationV1() leases.CoordinationV1Interface { return c.group }

// timedGroup and timedLeases record when requests return, which the lease controller does not report.
type timedGroup struct {
	leases.CoordinationV1Interface
	progress *progress
}

func (g timedGroup) Leases(namespace string) leases.LeaseInterface {
	return timedLeases{g.CoordinationV1Interface.Leases(namespace), g.progress}
}

type timedLeases struct {
	leases.LeaseInterface
	progress *progress
}

func (l timedLeases) Get(ctx context.Context, name string, opts metav1.GetOptions) (*coordinationv1.Lease, error) {
	defer stamp(&l.progress.leaseTried)
	return l.LeaseInterface.Get(ctx, name, opts)
}

func (l timedLeases) Create(ctx context.Context, lease *coordinationv1.Lease, opts metav1.CreateOptions) (*coordinationv1.Lease, error) {
	return l.renewed(l.LeaseInterface.Create(ctx, lease, opts))
}

func (l timedLeases) Update(ctx context.Context, lease *coordinationv1.Lease, opts metav1.UpdateOptions) (*coordinationv1.Lease, error) {
	return l.renewed(l.LeaseInterface.Update(ctx, lease, opts))
}

func (l timedLeases) renewed(lease *coordinationv1.Lease, err error) (*coordinationv1.Lease, error) {
	stamp(&l.progress.leaseTried)
	if err == nil {
		stamp(&l.progress.lastHeartbeat)
	}
	return lease, err
}

// stuckTimeout is far above the time limit of any request, and the longest pause between two.
const stuckTimeout = 90 * time.Second

// progress distinguishes a heartbeat loop that is stuck from one that merely cannot
// reach the API server. A nil time means that nothing is expected.
type progress struct {
	// stepBegan is set while the loop is inside a call.
	stepBegan atomic.Pointer[time.Time]
	// leaseTried is when the last request for the Lease returned, with or without an error.
	leaseTried atomic.Pointer[time.Time]
	// lastHeartbeat is when the API server last took a heartbeat.
	lastHeartbeat atomic.Pointer[time.Time]
}

func stamp(at *atomic.Pointer[time.Time]) { at.Store(new(time.Now())) }

func age(at *atomic.Pointer[time.Time]) time.Duration {
	if then := at.Load(); then != nil {
		return time.Since(*then)
	}
	return 0
}

// step records that the loop is inside a call, until the returned function is called.
func (p *progress) step() func() {
	stamp(&p.stepBegan)
	return func() { p.stepBegan.Store(nil) }
}

// CheckLive returns an error if the heartbeat is stuck, and none if the API server is only unreachable.
func (c *Controller) CheckLive() error {
	if waited := age(&c.progress.stepBegan); waited > stuckTimeout {
		return fmt.Errorf("an update of the Node has taken %s", waited.Round(time.Second))
	}
	if waited := age(&c.progress.leaseTried); waited > stuckTimeout {
		return fmt.Errorf("no renewal of the Lease was tried for %s", waited.Round(time.Second))
	}
	return nil
}

// CheckReach returns nil if heartbeats reach the API server.
func (c *Controller) CheckReach() error {
	if c.disconnected.Load() || age(&c.progress.lastHeartbeat) > leaseDuration {
		return errors.New("heartbeats do not reach the API server")
	}
	return nil
}
