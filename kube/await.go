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

// Await repeats try with back-off until it succeeds, returns a Final error or ctx
// ends. Meanwhile it logs what it waits for, and why.
func Await(ctx context.Context, log *slog.Logger, what string, try func(context.Context) error) error {
	var reason error
	var logged time.Time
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
		}
		select {
		case <-time.After(wait.Jitter(delay, 0.2)):
		case <-ctx.Done():
			if reason == nil {
				reason = errors.New("no answer")
			}
			return fmt.Errorf("%w while waiting for %s: %w", context.Cause(ctx), what, reason)
		}
	}
}
