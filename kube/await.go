package kube

import (
	"context"
	"errors"
	"fmt"
	"log/slog"
	"time"

	"k8s.io/apimachinery/pkg/util/wait"
)

const (
	firstRetry = 50 * time.Millisecond
	// lastRetry is short, because a node should be back as soon as its server is.
	lastRetry = 2 * time.Second
	// remindEvery spaces the log lines of one long wait.
	remindEvery = 15 * time.Second
)

type finalError struct{ error }

// Final marks an error that Await returns at once, because no retry can cure it.
func Final(err error) error { return finalError{err} }

type waitListenerKey struct{}

// WithWaitListener has each Await under the context tell what it waits for and
// why, and with a nil reason that it waits no longer.
func WithWaitListener(ctx context.Context, listen func(what string, reason error)) context.Context {
	return context.WithValue(ctx, waitListenerKey{}, listen)
}

// Await repeats try with back-off until it succeeds, returns a Final error or ctx
// ends. Meanwhile it logs what it waits for, and why.
func Await(ctx context.Context, log *slog.Logger, what string, try func(context.Context) error) error {
	var reason error
	var logged time.Time
	tell := func(reason error) {
		if listen, ok := ctx.Value(waitListenerKey{}).(func(string, error)); ok && !logged.IsZero() {
			listen(what, reason)
		}
	}
	defer tell(nil)
	for delay := firstRetry; ; delay = min(2*delay, lastRetry) {
		err := try(ctx)
		if err == nil {
			if !logged.IsZero() {
				log.Info("no longer waiting for " + what)
			}
			return nil
		}
		if final, ok := errors.AsType[finalError](err); ok {
			return final.error
		}
		if ctx.Err() == nil {
			reason = err
			if time.Since(logged) >= remindEvery {
				log.Warn("waiting for "+what, "reason", err)
				logged = time.Now()
			}
			tell(err)
		}
		if !Sleep(ctx, wait.Jitter(delay, 0.2)) {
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
