package remoteapi

import (
	"context"
	"net/http"
	"sync"
	"time"

	"golang.org/x/time/rate"
)

const (
	minQPS, maxQPS rate.Limit = 2, 500
	// slowAnswer is the time from which an answer is taken as a sign of overload.
	slowAnswer = 5 * time.Second
)

// throttle is the client's flowcontrol.RateLimiter. Each sign of overload halves the rate
// for all requests, and each other answer adds one request a second.
type throttle struct {
	mu      sync.Mutex
	limiter *rate.Limiter
}

func newThrottle() *throttle { return &throttle{limiter: rate.NewLimiter(maxQPS, 2*int(maxQPS))} }

func (t *throttle) Wait(ctx context.Context) error { return t.limiter.Wait(ctx) }
func (t *throttle) Accept()                        { time.Sleep(t.limiter.Reserve().Delay()) }
func (t *throttle) TryAccept() bool                { return t.limiter.Allow() }
func (t *throttle) QPS() float32                   { return float32(t.limiter.Limit()) }
func (t *throttle) Stop()                          {}

func (t *throttle) adjust(overloaded bool) {
	t.mu.Lock()
	defer t.mu.Unlock()
	limit := min(t.limiter.Limit()+1, maxQPS)
	if overloaded {
		limit = max(t.limiter.Limit()/2, minQPS)
	}
	t.limiter.SetLimit(limit)
	t.limiter.SetBurst(2 * int(limit))
}

// observe wraps a transport, so that every answer adjusts the rate.
func (t *throttle) observe(next http.RoundTripper) http.RoundTripper {
	return observedTransport{next, t}
}

type observedTransport struct {
	next     http.RoundTripper
	throttle *throttle
}

func (o observedTransport) RoundTrip(request *http.Request) (*http.Response, error) {
	began := time.Now()
	response, err := o.next.RoundTrip(request)
	if slow := time.Since(began) >= slowAnswer; slow || err == nil {
		o.throttle.adjust(slow || response.StatusCode == http.StatusTooManyRequests)
	}
	return response, err
}

// WrappedRoundTripper lets client-go find the transport's TLS settings and dialer.
func (o observedTransport) WrappedRoundTripper() http.RoundTripper { return o.next }
