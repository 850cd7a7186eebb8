package kube

import (
	"cmp"
	"context"
	"encoding/json"
	"fmt"
	"io"
	"log/slog"
	"net"
	"net/http"
	"net/http/httptrace"
	"net/netip"
	"net/url"
	goruntime "runtime"
	"sync/atomic"
	"time"

	"golang.org/x/sync/semaphore"
	apierrors "k8s.io/apimachinery/pkg/api/errors"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/runtime"
	utilversion "k8s.io/apimachinery/pkg/util/version"
	"k8s.io/apimachinery/pkg/version"
	registrationv1 "k8s.io/client-go/kubernetes/typed/admissionregistration/v1"
	appsv1 "k8s.io/client-go/kubernetes/typed/apps/v1"
	authenticationv1 "k8s.io/client-go/kubernetes/typed/authentication/v1"
	authorizationv1 "k8s.io/client-go/kubernetes/typed/authorization/v1"
	certificatesv1 "k8s.io/client-go/kubernetes/typed/certificates/v1"
	coordinationv1 "k8s.io/client-go/kubernetes/typed/coordination/v1"
	corev1 "k8s.io/client-go/kubernetes/typed/core/v1"
	discoveryv1 "k8s.io/client-go/kubernetes/typed/discovery/v1"
	networkingv1 "k8s.io/client-go/kubernetes/typed/networking/v1"
	storagev1 "k8s.io/client-go/kubernetes/typed/storage/v1"
	"k8s.io/client-go/rest"
	"k8s.io/client-go/util/flowcontrol"
)

const heartbeatTimeout = 10 * time.Second

// ClientOptions tune a Client.
type ClientOptions struct {
	// Version is the agent's, for the user agent.
	Version    string
	QPS, Burst int
	// ManyNodes asks for ManyHeartbeats.
	ManyNodes bool
}

// Client talks protobuf to the API server. client-go pings an HTTP/2 connection
// that has been silent for 30 seconds and drops it 15 seconds later, so no watch
// waits for ever on a dead one.
type Client struct {
	*Groups
	// Heartbeat is for the Node and its Lease. No rate limit makes its requests
	// wait behind those of pods, and each has a time limit, so it cannot watch.
	Heartbeat *Groups
	// ManyHeartbeats is Heartbeat for many Nodes, with a limit on the requests in flight.
	ManyHeartbeats *Groups
	URL            *url.URL
	Credentials    *Credentials
}

// NewClient makes a client. It sends nothing yet.
func NewClient(creds *Credentials, opts ClientOptions) (*Client, error) {
	config := rest.CopyConfig(creds.config)
	config.UserAgent = fmt.Sprintf("vkubelet/%s (%s/%s)", opts.Version, goruntime.GOOS, goruntime.GOARCH)
	config.ContentType = runtime.ContentTypeProtobuf
	config.AcceptContentTypes = runtime.ContentTypeProtobuf + "," + runtime.ContentTypeJSON
	config.QPS, config.Burst = float32(opts.QPS), opts.Burst
	config.WarningHandlerWithContext = rest.WarningLogger{}

	heartbeat := rest.CopyConfig(config)
	heartbeat.QPS, heartbeat.Timeout = -1, heartbeatTimeout

	transport, err := creds.transportFor(config)
	if err != nil {
		return nil, err
	}
	client := Client{Credentials: creds}
	if client.URL, _, err = rest.DefaultServerUrlFor(config); err != nil {
		return nil, err
	}
	if client.Groups, err = newGroups(*config, &http.Client{Transport: transport}); err != nil {
		return nil, err
	}
	if client.Heartbeat, err = newGroups(*heartbeat, &http.Client{Transport: transport, Timeout: heartbeatTimeout}); err != nil {
		return nil, err
	}
	if !opts.ManyNodes {
		return &client, nil
	}
	heartbeat.Timeout = 0
	if client.ManyHeartbeats, err = newGroups(*heartbeat, &http.Client{Transport: newInFlightLimiter(transport)}); err != nil {
		return nil, err
	}
	return &client, nil
}

// Server describes the API server, as first reached.
type Server struct {
	Version *utilversion.Version
	// LocalIP is this host's end of the connection.
	LocalIP netip.Addr
}

// WaitForServer returns once the API server answers and lets the agent read the
// named Node, or when ctx ends.
func (c *Client) WaitForServer(ctx context.Context, nodeName string, log *slog.Logger) (Server, error) {
	var server Server
	err := Await(ctx, log, "the API server at "+c.URL.String(), func(ctx context.Context) (err error) {
		if server, err = c.readVersion(ctx); err == nil {
			_, err = c.Heartbeat.CoreV1().Nodes().Get(ctx, nodeName, metav1.GetOptions{})
			if apierrors.IsNotFound(err) {
				return nil
			}
		}
		switch {
		case apierrors.IsUnauthorized(err):
			return fmt.Errorf("it does not accept the agent's credentials: %w", err)
		case apierrors.IsForbidden(err):
			return fmt.Errorf("the credentials must be those of system:node:%s, or have its rights: %w", nodeName, err)
		}
		return err
	})
	return server, err
}

func (c *Client) readVersion(ctx context.Context) (Server, error) {
	var local atomic.Pointer[net.TCPAddr]
	ctx = httptrace.WithClientTrace(ctx, &httptrace.ClientTrace{GotConn: func(info httptrace.GotConnInfo) {
		if addr, ok := info.Conn.LocalAddr().(*net.TCPAddr); ok {
			local.Store(addr)
		}
	}})
	body, err := c.Heartbeat.CoreV1().RESTClient().Get().AbsPath("/version").
		SetHeader("Accept", runtime.ContentTypeJSON).MaxRetries(0).Do(ctx).Raw()
	if err != nil {
		return Server{}, err
	}
	var info version.Info
	if err := json.Unmarshal(body, &info); err != nil {
		return Server{}, fmt.Errorf("its /version is not that of Kubernetes: %w", err)
	}
	semantic, err := utilversion.ParseSemantic(info.GitVersion)
	if err != nil {
		return Server{}, fmt.Errorf("its /version is not that of Kubernetes: %w", err)
	}
	return Server{Version: semantic, LocalIP: local.Load().AddrPort().Addr().Unmap().WithZone("")}, nil
}

// Groups has the typed clients of the API groups that the agent uses. They share one rate limit.
type Groups struct {
	registration   registrationv1.AdmissionregistrationV1Interface
	apps           appsv1.AppsV1Interface
	authentication authenticationv1.AuthenticationV1Interface
	authorization  authorizationv1.AuthorizationV1Interface
	certificates   certificatesv1.CertificatesV1Interface
	coordination   coordinationv1.CoordinationV1Interface
	core           corev1.CoreV1Interface
	discovery      discoveryv1.DiscoveryV1Interface
	networking     networkingv1.NetworkingV1Interface
	storage        storagev1.StorageV1Interface
}

func newGroups(config rest.Config, client *http.Client) (*Groups, error) {
	if config.QPS > 0 {
		config.RateLimiter = flowcontrol.NewTokenBucketRateLimiter(config.QPS, config.Burst)
	}
	var g Groups
	var errs [10]error
	g.registration, errs[0] = registrationv1.NewForConfigAndClient(&config, client)
	g.apps, errs[1] = appsv1.NewForConfigAndClient(&config, client)
	g.authentication, errs[2] = authenticationv1.NewForConfigAndClient(&config, client)
	g.authorization, errs[3] = authorizationv1.NewForConfigAndClient(&config, client)
	g.certificates, errs[4] = certificatesv1.NewForConfigAndClient(&config, client)
	g.coordination, errs[5] = coordinationv1.NewForConfigAndClient(&config, client)
	g.core, errs[6] = corev1.NewForConfigAndClient(&config, client)
	g.discovery, errs[7] = discoveryv1.NewForConfigAndClient(&config, client)
	g.networking, errs[8] = networkingv1.NewForConfigAndClient(&config, client)
	g.storage, errs[9] = storagev1.NewForConfigAndClient(&config, client)
	return &g, cmp.Or(errs[:]...)
}

func (g *Groups) AdmissionregistrationV1() registrationv1.AdmissionregistrationV1Interface {
	return g.registration
}

func (g *Groups) AppsV1() appsv1.AppsV1Interface { return g.apps }
func (g *Groups) AuthenticationV1() authenticationv1.AuthenticationV1Interface {
	return g.authentication
}
func (g *Groups) AuthorizationV1() authorizationv1.AuthorizationV1Interface { return g.authorization }
func (g *Groups) CertificatesV1() certificatesv1.CertificatesV1Interface    { return g.certificates }
func (g *Groups) CoordinationV1() coordinationv1.CoordinationV1Interface    { return g.coordination }
func (g *Groups) CoreV1() corev1.CoreV1Interface                            { return g.core }
func (g *Groups) DiscoveryV1() discoveryv1.DiscoveryV1Interface             { return g.discovery }
func (g *Groups) NetworkingV1() networkingv1.NetworkingV1Interface          { return g.networking }
func (g *Groups) StorageV1() storagev1.StorageV1Interface                   { return g.storage }

// CoreClient is for a user of the core group alone.
type CoreClient interface {
	CoreV1() corev1.CoreV1Interface
}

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
