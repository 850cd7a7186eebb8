package remoteapi

import (
	"context"
	"errors"
	"fmt"
	"math"
	"sync"
	"time"

	apierrors "k8s.io/apimachinery/pkg/api/errors"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	utilnet "k8s.io/apimachinery/pkg/util/net"
	"k8s.io/apimachinery/pkg/util/wait"
)

const (
	// PingPeriod is the delay after a ping that succeeded.
	PingPeriod = 3 * time.Second
	// DetectionTime is about how long an outage may last before two pings have failed.
	DetectionTime = PingPeriod + 3*minPingTimeout

	// A ping's timeout is twice the time that the last one took, within these bounds.
	minPingTimeout, maxPingTimeout = 5 * time.Second, 30 * time.Second
	reconnectDelay                 = time.Second
)

var errNoAnswer = errors.New("no answer")

// IsOverload reports whether the error may come from a server that is up, but has too much to do.
func IsOverload(err error) bool {
	return errors.Is(err, errNoAnswer) || utilnet.IsTimeout(err) || apierrors.IsTooManyRequests(err) ||
		apierrors.IsTimeout(err) || apierrors.IsServerTimeout(err) || apierrors.IsServiceUnavailable(err)
}

func overloadBackoff() wait.Backoff {
	return wait.Backoff{Duration: reconnectDelay, Factor: 2, Cap: 15 * time.Second, Steps: math.MaxInt}
}

// overloadDelay takes a step of the back-off, and honours a Retry-After of up to a minute.
func overloadDelay(backoff *wait.Backoff, err error) time.Duration {
	seconds, _ := apierrors.SuggestsClientDelay(err)
	return wait.Jitter(max(backoff.Step(), min(time.Duration(seconds)*time.Second, time.Minute)), 0.2)
}

// heartbeat is what the pings so far have shown.
type heartbeat struct {
	timeout time.Duration
	backoff wait.Backoff

	mu sync.Mutex
	// recovered is nil while pings succeed. Otherwise the next one that does closes it.
	recovered chan struct{}
}

// Ping checks the connection, the credentials and the server's storage, and returns the delay before the
// next ping. Only a request shows that an idle connection has stalled. Calls must not overlap.
func (c *Client) Ping(ctx context.Context) (time.Duration, error) {
	h, began := &c.heartbeat, time.Now()
	timeout := min(max(h.timeout, minPingTimeout), maxPingTimeout)
	ctx, cancel := context.WithTimeout(ctx, timeout)
	defer cancel()
	err := c.Core.RESTClient().Get().Resource("namespaces").Name(metav1.NamespaceDefault).MaxRetries(0).Throttle(nil).Do(ctx).Error()
	h.timeout = 2 * time.Since(began)
	h.setFailing(err != nil)
	if err == nil {
		return PingPeriod, nil
	}
	if ctx.Err() != nil {
		c.CloseConnections()
		err = fmt.Errorf("%w in %s", errNoAnswer, timeout.Round(time.Second))
	}
	if delay := overloadDelay(&h.backoff, err); IsOverload(err) {
		return delay, err
	}
	return reconnectDelay, err
}

func (h *heartbeat) setFailing(failing bool) {
	h.mu.Lock()
	defer h.mu.Unlock()
	switch {
	case failing && h.recovered == nil:
		h.recovered = make(chan struct{})
		h.backoff = overloadBackoff()
	case !failing && h.recovered != nil:
		close(h.recovered)
		h.recovered = nil
	}
}

// recovery is nil if the last ping succeeded.
func (h *heartbeat) recovery() <-chan struct{} {
	h.mu.Lock()
	defer h.mu.Unlock()
	return h.recovered
}

// retryOverload repeats a list or a watch for as long as the server is overloaded, and sends none
// while pings fail. An informer would answer most such errors by listing everything again.
func retryOverload[T any](ctx context.Context, h *heartbeat, request func() (T, error)) (result T, err error) {
	backoff := overloadBackoff()
	delay := wait.DelayFunc(func() time.Duration { return overloadDelay(&backoff, err) })
	cancelled := delay.Until(ctx, true, true, func(ctx context.Context) (bool, error) {
		if recovered := h.recovery(); recovered != nil {
			select {
			case <-ctx.Done():
				return false, ctx.Err()
			case <-recovered:
			}
		}
		result, err = request()
		return err == nil || !IsOverload(err) && h.recovery() == nil, nil
	})
	if cancelled != nil {
		return result, cancelled
	}
	return result, err
}
