// Package leader picks one of several agents through a Lease.
package leader

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"log/slog"
	"os"
	"sync/atomic"
	"time"

	"github.com/go-logr/logr"
	apierrors "k8s.io/apimachinery/pkg/api/errors"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/util/uuid"
	coordinationv1client "k8s.io/client-go/kubernetes/typed/coordination/v1"
	"k8s.io/client-go/tools/leaderelection"
	"k8s.io/client-go/tools/leaderelection/resourcelock"
	"k8s.io/klog/v2"
)

// releaseTimeout keeps an absent API server from delaying the exit. The Lease then runs out by itself.
const releaseTimeout = time.Second

// ErrLost says that this agent led, and may no longer.
var ErrLost = errors.New("this agent has lost the lead")

// Timings pace an election.
type Timings struct {
	// LeaseDuration is how long the others wait for a silent leader.
	LeaseDuration time.Duration
	// RenewDeadline is how long a leader goes on without a renewal.
	RenewDeadline time.Duration
	// RetryPeriod is the pause between a leader's renewals, and between the others' reads.
	RetryPeriod time.Duration
}

// Options configure an Election.
type Options struct {
	// Client's requests must have a time limit.
	Client          coordinationv1client.LeasesGetter
	Namespace, Name string
	Timings
	// Identity, if set, lets a restarted process resume its lead at once. No two that run may share one.
	Identity string
	// UntilReplaced keeps a leader that cannot renew the Lease in the lead, until it sees another holder.
	// It is for work that is better done twice for a moment than not at all while the API server is away.
	UntilReplaced bool
	Log           *slog.Logger
}

// Election is one agent's part in the election for one Lease.
type Election struct {
	opts     Options
	identity string
	leading  atomic.Bool
	// safeUntil is the RenewDeadline after the last renewal, or nil before the first.
	safeUntil atomic.Pointer[time.Time]
	// lastError is the outcome of the last try, or errNotRead before the first.
	lastError atomic.Pointer[error]
}

var errNotRead = errors.New("the Lease has not been read yet")

// New gives the agent, by default, an identity that no other run has, even on this host.
func New(opts Options) *Election {
	host, _ := os.Hostname() // only for people to read
	e := &Election{opts: opts, identity: cmp.Or(opts.Identity, host+"_"+string(uuid.NewUUID()))}
	e.lastError.Store(&errNotRead)
	return e
}

// Run contends until ctx ends, and then returns nil. It calls won, which must not
// block, on gaining the lead, and returns ErrLost as soon as that is in doubt.
func (e *Election) Run(ctx context.Context, won func()) error {
	term, end := context.WithCancelCause(ctx)
	defer end(nil)
	lock := &watchedLock{Interface: e.lock(), election: e, won: won, lost: end}
	defer lock.stop()
	elector, err := leaderelection.NewLeaderElector(leaderelection.LeaderElectionConfig{
		Lock:          lock,
		LeaseDuration: e.opts.LeaseDuration, RenewDeadline: e.opts.RenewDeadline, RetryPeriod: e.opts.RetryPeriod,
		Callbacks: leaderelection.LeaderCallbacks{OnStartedLeading: func(context.Context) {}, OnStoppedLeading: func() {}},
	})
	if err != nil {
		return err
	}
	// The lock reports each change once, where the elector would log every failed try.
	elector.Run(klog.NewContext(term, logr.Discard()))
	for e.opts.UntilReplaced && term.Err() == nil {
		elector.Run(klog.NewContext(term, logr.Discard()))
	}
	switch {
	case ctx.Err() != nil:
		return nil
	case term.Err() != nil:
		return context.Cause(term)
	}
	return lock.expire()
}

// Release lets another agent take over at once. Call it after Run, once this agent has stopped acting.
func (e *Election) Release() {
	if !e.leading.Swap(false) {
		return
	}
	ctx, cancel := context.WithTimeout(context.Background(), releaseTimeout)
	defer cancel()
	lock := e.lock()
	var err error
	// A renewal that was cut short may still land, and cost one conflict.
	for range 2 {
		var record *resourcelock.LeaderElectionRecord
		if record, _, err = lock.Get(ctx); err != nil || record.HolderIdentity != e.identity {
			break
		}
		record.HolderIdentity = ""
		if err = lock.Update(ctx, *record); err == nil {
			break
		}
	}
	if err != nil {
		e.opts.Log.Warn("cannot release the Lease, so the others wait for it to run out", "lease", lock.Describe(), "error", err)
	}
}

// Leading reports whether this agent has the lead.
func (e *Election) Leading() bool { return e.leading.Load() }

// Confirm returns nil if no other has taken over. With UntilReplaced, call it before each write: a process
// that was paused or cut off would undo its successor's work. It asks the API server only if a renewal is overdue.
func (e *Election) Confirm(ctx context.Context) error {
	if until := e.safeUntil.Load(); until != nil && time.Now().Before(*until) {
		return nil
	}
	record, _, err := e.lock().Get(ctx)
	if err == nil && record.HolderIdentity != e.identity {
		return ErrLost
	}
	return err
}

// Check returns nil if the last request about the Lease went through.
func (e *Election) Check() error { return *e.lastError.Load() }

func (e *Election) lock() resourcelock.Interface {
	return &resourcelock.LeaseLock{
		LeaseMeta:  metav1.ObjectMeta{Namespace: e.opts.Namespace, Name: e.opts.Name},
		Client:     e.opts.Client,
		LockConfig: resourcelock.ResourceLockConfig{Identity: e.identity},
	}
}

func (e *Election) recordResult(err error) {
	if err != nil {
		err = fmt.Errorf("cannot use the Lease %s/%s: %w", e.opts.Namespace, e.opts.Name, err)
	}
	if before := *e.lastError.Swap(&err); err != nil && (before == nil || errors.Is(before, errNotRead)) {
		e.opts.Log.Warn("the election is held up", "error", err)
	}
}

// watchedLock ends the leadership sooner than client-go's elector would. That goes on for a
// whole RenewDeadline after it has seen a successor, or after the process was paused.
// Only the elector's goroutine calls it.
type watchedLock struct {
	resourcelock.Interface
	election *Election
	won      func()
	lost     func(error)

	// deadline counts from when the last successful renewal was sent. It is nil until this agent leads.
	deadline *time.Timer
	holder   string
}

func (l *watchedLock) Get(ctx context.Context) (*resourcelock.LeaderElectionRecord, []byte, error) {
	record, raw, err := l.Interface.Get(ctx)
	if err != nil {
		if !apierrors.IsNotFound(err) && ctx.Err() == nil {
			l.election.recordResult(err)
		}
		return record, raw, err
	}
	holder := record.HolderIdentity
	switch {
	case holder == l.Identity():
	case l.deadline != nil:
		err = l.lose(fmt.Errorf("%w: the Lease %s is now held by %q", ErrLost, l.Describe(), holder))
	case holder != "":
		l.election.recordResult(nil)
		if holder != l.holder {
			l.election.opts.Log.Info("standing by", "lease", l.Describe(), "leader", holder)
		}
	}
	l.holder = holder
	return record, raw, err
}

func (l *watchedLock) Create(ctx context.Context, record resourcelock.LeaderElectionRecord) error {
	return l.write(ctx, record, l.Interface.Create)
}

func (l *watchedLock) Update(ctx context.Context, record resourcelock.LeaderElectionRecord) error {
	return l.write(ctx, record, l.Interface.Update)
}

func (l *watchedLock) write(ctx context.Context, record resourcelock.LeaderElectionRecord,
	send func(context.Context, resourcelock.LeaderElectionRecord) error) error {
	until := time.Now().Add(l.election.opts.RenewDeadline)
	err := send(ctx, record)
	if ctx.Err() != nil || apierrors.IsConflict(err) || apierrors.IsAlreadyExists(err) {
		return err
	}
	l.election.recordResult(err)
	if err != nil {
		return err
	}
	l.election.safeUntil.Store(&until)
	switch {
	case l.deadline != nil:
		l.deadline.Reset(time.Until(until))
	default:
		l.election.leading.Store(true)
		l.deadline = time.AfterFunc(time.Until(until), func() {
			if !l.election.opts.UntilReplaced {
				_ = l.expire()
			}
		})
		l.election.opts.Log.Info("leading", "lease", l.Describe(), "identity", l.Identity())
		l.won()
	}
	return nil
}

func (l *watchedLock) expire() error {
	opts := l.election.opts
	return l.lose(fmt.Errorf("%w: the Lease %s/%s was not renewed for %s", ErrLost, opts.Namespace, opts.Name, opts.RenewDeadline))
}

func (l *watchedLock) lose(cause error) error {
	l.election.leading.Store(false)
	l.lost(cause)
	return cause
}

func (l *watchedLock) stop() {
	if l.deadline != nil {
		l.deadline.Stop()
	}
}
