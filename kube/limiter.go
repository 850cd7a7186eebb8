package kube

import (
	"context"
	"fmt"
	"io"
	"net/http"
	"time"

	"golang.org/x/sync/semaphore"
)

const (
	// maxInFlight keeps the heartbeats of many nodes within one connection's streams.
	maxInFlight = 32
	// queueTimeout leaves a request time to return before its heartbeat counts as stuck.
	queueTimeout = time.Minute
)

// inFlightLimiter sends requests in order, a few at a time. A request's time limit starts
// when it is sent. Otherwise a slow server would make every queued request time out.
type inFlightLimiter struct {
	next  http.RoundTripper
	slots *semaphore.Weighted
}

func newInFlightLimiter(next http.RoundTripper) inFlightLimiter {
	return inFlightLimiter{next, semaphore.NewWeighted(maxInFlight)}
}

func (l inFlightLimiter) WrappedRoundTripper() http.RoundTripper { return l.next }

func (l inFlightLimiter) RoundTrip(request *http.Request) (*http.Response, error) {
	queueing, leave := context.WithTimeout(request.Context(), queueTimeout)
	defer leave()
	if err := l.slots.Acquire(queueing, 1); err != nil {
		return nil, fmt.Errorf("waiting behind other nodes' requests: %w", err)
	}
	defer l.slots.Release(1)

	ctx, cancel := context.WithTimeout(request.Context(), heartbeatTimeout)
	response, err := l.next.RoundTrip(request.WithContext(ctx))
	if err != nil {
		cancel()
		return nil, err
	}
	response.Body = cancelOnClose{response.Body, cancel}
	return response, nil
}

type cancelOnClose struct {
	io.ReadCloser
	cancel context.CancelFunc
}

func (c cancelOnClose) Close() error {
	defer c.cancel()
	return c.ReadCloser.Close()
}
