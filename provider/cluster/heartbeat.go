package cluster

import (
	"context"
	"errors"
	"fmt"
	"sync"
	"time"

	apierrors "k8s.io/apimachinery/pkg/api/errors"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	utilnet "k8s.io/apimachinery/pkg/util/net"
	"k8s.io/apimachinery/pkg/util/wait"
)

const (
	heartbeatPeriod = 3 * time.Second
	// A ping's timeout follows the time that the server has been taking, within these bounds.
	leastPingTimeout, mostPingTimeout = 5 * time.Second, 30 * time.Second
	reconnectPause                    = time.Second
	// mostOverloadPause is the longest that we choose to leave an overloaded server alone.
	mostOverloadPause = 15 * time.Second
)

var errNoAnswer = errors.New("no answer")

// isOverload reports whether the error may come from a server that is there, but has too much to do.
func isOverload(err error) bool {
	return errors.Is(err, errNoAnswer) || utilnet.IsTimeout(err) || apierrors.IsTooManyRequests(err) ||
		apierrors.IsTimeout(err) || apierrors.IsServerTimeout(err) || apierrors.IsServiceUnavailable(err)
}

// overloadPause is the wait after a number of requests in a row have met overload, the last with err.
func overloadPause(misses int, err error) time.Duration {
	asked, _ := apierrors.SuggestsClientDelay(err)
	doubled := min(reconnectPause<<min(misses-1, 10), mostOverloadPause)
	return wait.Jitter(max(doubled, min(time.Duration(asked)*time.Second, time.Minute)), 0.2)
}

// sleep returns false if the context ended first.
func sleep(ctx context.Context, length time.Duration) bool {
	select {
	case <-ctx.Done():
		return false
	case <-time.After(length):
		return true
	}
}

// heartbeat pings the remote cluster, as only a request shows that a quiet connection has stalled.
// One goroutine at a time may ping.
type heartbeat struct {
	client  *client
	timeout time.Duration
	// misses counts the pings that have failed in a row.
	misses int

	mu sync.Mutex
	// answered is nil while pings pass, and else is closed by the next that does.
	answered chan struct{}
}

// ping needs the credentials and the remote cluster's storage to work, too. It returns the pause before the next.
func (h *heartbeat) ping(ctx context.Context) (time.Duration, error) {
	began, timeout := time.Now(), min(max(h.timeout, leastPingTimeout), mostPingTimeout)
	limited, cancel := context.WithTimeout(ctx, timeout)
	defer cancel()
	err := h.client.CoreV1().RESTClient().Get().Resource("namespaces").Name(metav1.NamespaceDefault).MaxRetries(0).Throttle(nil).Do(limited).Error()
	h.timeout = 2 * time.Since(began)
	h.record(err)
	if err != nil && limited.Err() != nil {
		h.client.hangUp()
		err = fmt.Errorf("%w in %s", errNoAnswer, timeout.Round(time.Second))
	}
	switch {
	case err == nil:
		return heartbeatPeriod, nil
	case isOverload(err):
		return overloadPause(h.misses, err), err
	}
	return reconnectPause, err
}

func (h *heartbeat) record(err error) {
	h.mu.Lock()
	defer h.mu.Unlock()
	if err != nil {
		if h.misses++; h.answered == nil {
			h.answered = make(chan struct{})
		}
	} else if h.answered != nil {
		close(h.answered)
		h.misses, h.answered = 0, nil
	}
}

// nextAnswer is nil if the last ping passed.
func (h *heartbeat) nextAnswer() <-chan struct{} {
	h.mu.Lock()
	defer h.mu.Unlock()
	return h.answered
}

// outlast repeats a list or a watch for as long as it meets overload, and sends none while
// pings fail. An informer would answer most such errors by listing everything again.
func outlast[T any](ctx context.Context, h *heartbeat, request func() (T, error)) (result T, err error) {
	for misses := 1; ; misses++ {
		if answered := h.nextAnswer(); answered != nil {
			select {
			case <-ctx.Done():
				return result, ctx.Err()
			case <-answered:
			}
		}
		result, err = request()
		if err == nil || !isOverload(err) && h.nextAnswer() == nil || !sleep(ctx, overloadPause(misses, err)) {
			return result, err
		}
	}
}
