// Package remoteapi holds what the cluster provider's pods, load balancers and relay share: the
// client of the remote API server, its watches and rights, and the ownership labels.
//
// The client has a rate limiter of its own, because client-go's cannot change their rate.
package remoteapi

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"math"
	"net"
	"net/http"
	"sync"
	"time"

	"golang.org/x/time/rate"
	apierrors "k8s.io/apimachinery/pkg/api/errors"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/runtime"
	utilnet "k8s.io/apimachinery/pkg/util/net"
	"k8s.io/apimachinery/pkg/util/wait"
	appsclient "k8s.io/client-go/kubernetes/typed/apps/v1"
	authenticationclient "k8s.io/client-go/kubernetes/typed/authentication/v1"
	authorizationclient "k8s.io/client-go/kubernetes/typed/authorization/v1"
	coreclient "k8s.io/client-go/kubernetes/typed/core/v1"
	rbacclient "k8s.io/client-go/kubernetes/typed/rbac/v1"
	"k8s.io/client-go/rest"
	"k8s.io/client-go/util/connrotation"
)

// Client talks to the remote cluster. Requests take their timeouts from their
// contexts, because a timeout for the whole client would cut watches and logs short.
type Client struct {
	Core   coreclient.CoreV1Interface
	Apps   appsclient.AppsV1Interface
	Config *rest.Config

	rbac           rbacclient.RbacV1Interface
	authentication authenticationclient.AuthenticationV1Interface
	authorization  authorizationclient.AuthorizationV1Interface
	dialer         *connrotation.Dialer
	heartbeat      heartbeat
}

// NewClient returns a client without contacting the server.
func NewClient(config *rest.Config) (*Client, error) {
	if config == nil {
		return nil, errors.New("no remote cluster is given: set VKUBELET_REMOTE_KUBECONFIG")
	}
	config = rest.CopyConfig(config)
	config.UserAgent = cmp.Or(config.UserAgent, rest.DefaultKubernetesUserAgent())
	config.ContentType = runtime.ContentTypeProtobuf
	config.AcceptContentTypes = runtime.ContentTypeProtobuf + "," + runtime.ContentTypeJSON
	config.WarningHandlerWithContext = rest.NoWarnings{}
	config.Timeout = 0
	throttle := &throttle{limiter: rate.NewLimiter(maxQPS, 2*int(maxQPS))}
	config.RateLimiter = throttle
	config.Wrap(func(next http.RoundTripper) http.RoundTripper { return observedTransport{next, throttle} })
	if config.Dial == nil {
		config.Dial = (&net.Dialer{Timeout: 10 * time.Second}).DialContext
	}
	c := &Client{Config: config, dialer: connrotation.NewDialer(config.Dial)}
	config.Dial = c.dialer.DialContext

	httpClient, err := rest.HTTPClientFor(config)
	if err == nil {
		var errs [5]error
		c.Core, errs[0] = coreclient.NewForConfigAndClient(config, httpClient)
		c.rbac, errs[1] = rbacclient.NewForConfigAndClient(config, httpClient)
		c.authentication, errs[2] = authenticationclient.NewForConfigAndClient(config, httpClient)
		c.authorization, errs[3] = authorizationclient.NewForConfigAndClient(config, httpClient)
		c.Apps, errs[4] = appsclient.NewForConfigAndClient(config, httpClient)
		err = cmp.Or(errs[:]...)
	}
	if err != nil {
		return nil, fmt.Errorf("cannot use VKUBELET_REMOTE_KUBECONFIG: %w", err)
	}
	return c, nil
}

// CloseConnections makes the next request dial again.
func (c *Client) CloseConnections() { c.dialer.CloseAll() }

// IgnoreAbsent returns nil if the API server itself answered 404. A proxy that has lost its backend may answer 404 too.
func IgnoreAbsent(err error) error {
	if apierrors.IsNotFound(err) && !apierrors.IsUnexpectedServerError(err) {
		return nil
	}
	return err
}

// Bind returns a context that also ends with the connection's, and after the timeout unless that is zero.
func Bind(ctx, connection context.Context, timeout time.Duration) (context.Context, context.CancelFunc) {
	ctx, cancel := context.WithCancelCause(ctx)
	detach := context.AfterFunc(connection, func() { cancel(context.Cause(connection)) })
	stopTimer := func() {}
	if timeout > 0 {
		ctx, stopTimer = context.WithTimeout(ctx, timeout)
	}
	return ctx, func() { detach(); stopTimer(); cancel(nil) }
}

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

// observedTransport adjusts the throttle after each response.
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

// heartbeat is the state that Ping keeps between calls.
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
