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
	// turnsAtOnce keeps the heartbeats of many nodes within one connection's streams.
	turnsAtOnce = 32
	// longestQueue leaves a request time to return before its heartbeat counts as stuck.
	longestQueue = time.Minute
)

// turns sends requests in order, a few at a time. A request's time limit starts with
// its turn: otherwise, behind a slow server, each would be sent only to be cut short.
type turns struct {
	next  http.RoundTripper
	slots *semaphore.Weighted
}

func newTurns(next http.RoundTripper) turns { return turns{next, semaphore.NewWeighted(turnsAtOnce)} }

func (t turns) WrappedRoundTripper() http.RoundTripper { return t.next }

func (t turns) RoundTrip(request *http.Request) (*http.Response, error) {
	queueing, leave := context.WithTimeout(request.Context(), longestQueue)
	defer leave()
	if err := t.slots.Acquire(queueing, 1); err != nil {
		return nil, fmt.Errorf("waiting behind other nodes' requests: %w", err)
	}
	defer t.slots.Release(1)

	ctx, cancel := context.WithTimeout(request.Context(), heartbeatTimeout)
	response, err := t.next.RoundTrip(request.WithContext(ctx))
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
