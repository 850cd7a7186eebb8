package leader

import (
	"context"
	"fmt"
	"time"

	apierrors "k8s.io/apimachinery/pkg/api/errors"
	"k8s.io/client-go/tools/leaderelection/resourcelock"
)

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
	switch {
	case err != nil:
	case l.deadline != nil:
		l.deadline.Reset(time.Until(until))
	default:
		l.election.leading.Store(true)
		l.deadline = time.AfterFunc(time.Until(until), func() { _ = l.expire() })
		l.election.opts.Log.Info("leading", "lease", l.Describe(), "identity", l.Identity())
		l.won()
	}
	return err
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
