package kube

import (
	"context"
	"errors"
	"fmt"
	"log/slog"
	"math"
	"time"

	"k8s.io/apimachinery/pkg/util/wait"
)

const (
	firstRetry = 50 * time.Millisecond
	// lastRetry is short, because a node should recover as soon as its API server does.
	lastRetry = 2 * time.Second
	// remindEvery spaces the log lines of one long wait.
	remindEvery = 15 * time.Second
)

type finalError struct{ error }

// Final marks an error that Await returns at once, because no retry can fix it.
func Final(err error) error { return finalError{err} }

type waitListenerKey struct{}

// WithWaitListener has each Await under the context report what it waits for
// and why. A nil reason means that the wait is over.
func WithWaitListener(ctx context.Context, listen func(what string, reason error)) context.Context {
	return context.WithValue(ctx, waitListenerKey{}, listen)
}

// Await repeats try with back-off until it succeeds, returns a Final error or ctx
// ends. Meanwhile it logs what it waits for, and why.
func Await(ctx context.Context, log *slog.Logger, what string, try func(context.Context) error) error {
	var reason error
	var logged time.Time
	notify := func(reason error) {
		if listen, ok := ctx.Value(waitListenerKey{}).(func(string, error)); ok && !logged.IsZero() {
			listen(what, reason)
		}
	}
	defer notify(nil)
	for backoff := Backoff(firstRetry, lastRetry); ; {
		err := try(ctx)
		if err == nil {
			if !logged.IsZero() {
				log.Info("no longer waiting", "for", what)
			}
			return nil
		}
		if final, ok := errors.AsType[finalError](err); ok {
			return final.error
		}
		if ctx.Err() == nil {
			reason = err
			if time.Since(logged) >= remindEvery {
				log.Warn("waiting", "for", what, "error", err)
				logged = time.Now()
			}
			notify(err)
		}
		if !Sleep(ctx, backoff.Step()) {
			if reason == nil {
				reason = errors.New("no answer")
			}
			return fmt.Errorf("%w while waiting for %s: %w", context.Cause(ctx), what, reason)
		}
	}
}

// Sleep reports whether the time passed before ctx ended.
func Sleep(ctx context.Context, d time.Duration) bool {
	select {
	case <-time.After(d):
		return true
	case <-ctx.Done():
		return false
	}
}

// Backoff doubles from first to longest, with jitter, and then stays there.
func Backoff(first, longest time.Duration) wait.Backoff {
	return wait.Backoff{Duration: first, Factor: 2, Jitter: 0.2, Cap: longest, Steps: math.MaxInt}
}

// Signal wakes a loop. Notifications that arrive before it wakes count as one.
type Signal chan struct{}

// NewSignal returns a Signal that has not been notified.
func NewSignal() Signal { return make(Signal, 1) }

// Notify never blocks.
func (s Signal) Notify() {
	select {
	case s <- struct{}{}:
	default:
	}
}
