package httpapi

import (
	"cmp"
	"context"
	"crypto/tls"
	"encoding/json"
	"errors"
	"log/slog"
	"net"
	"net/http"
	"net/http/pprof"
	"slices"
	"strings"

	"github.com/prometheus/client_golang/prometheus"
	"golang.org/x/sync/semaphore"
	authenticationv1 "k8s.io/api/authentication/v1"
	authorizationv1 "k8s.io/api/authorization/v1"
	v1 "k8s.io/api/core/v1"

	"github.com/vkubelet/vkubelet/provider"
)

const (
	// maxStreams bounds the log, exec, attach and port-forward requests that are open at once.
	maxStreams = 1000
	// maxForwarded bounds the connections to pods, of which one port-forward carries any number.
	maxForwarded = 2000
)

// Pods gives the pods of this node, which are shared and not modified.
type Pods interface {
	Pods() []*v1.Pod
	Pod(namespace, name string) (*v1.Pod, bool)
}

// KubeletOptions configures the kubelet API. Metrics, Version, ManyNodes and Gateway are optional.
type KubeletOptions struct {
	NodeName string
	Provider provider.Provider
	Pods     Pods
	Auth     Auth
	// Certificate is asked at each handshake, so that the certificate can change.
	Certificate func(*tls.ClientHelloInfo) (*tls.Certificate, error)
	Health      *Health
	// Config is served at /configz, and must hold no secret.
	Config json.RawMessage
	// Metrics is served at /metrics, beside what is read from the pods and the provider.
	Metrics prometheus.Gatherer
	// Version is the Node's kubeletVersion.
	Version string
	// ManyNodes says that several Nodes share this address.
	ManyNodes bool
	// Gateway has more connections, which are served like the listener's. It fails only once it is closed.
	Gateway net.Listener
	Log     *slog.Logger
}

type kubelet struct {
	KubeletOptions
	streams, forwarded *semaphore.Weighted
	// stopping ends when shutdown begins, and stopped when its grace is over.
	stopping, stopped context.Context
}

// ServeKubelet serves the kubelet API over TLS until ctx ends. It then ends the
// open streams, and returns nil within about a second. It closes the listener.
func ServeKubelet(ctx context.Context, listener net.Listener, opts KubeletOptions) error {
	ctx, cancel := context.WithCancel(ctx)
	defer cancel()
	stopped, stop := context.WithCancel(context.WithoutCancel(ctx))
	defer stop()
	k := &kubelet{
		KubeletOptions: opts, stopping: ctx, stopped: stopped,
		streams: semaphore.NewWeighted(maxStreams), forwarded: semaphore.NewWeighted(maxForwarded),
	}

	server := newServer(ctx, k.authenticated(k.routes()), opts.Log)
	server.TLSConfig = &tls.Config{
		MinVersion:     tls.VersionTLS12,
		ClientAuth:     tls.RequestClientCert, // Auth verifies it
		GetCertificate: opts.Certificate,
	}
	if opts.Gateway != nil {
		go func() { _ = server.ServeTLS(opts.Gateway, "", "") }()
	}
	return serveUntil(ctx, server, func() error { return server.ServeTLS(listener, "", "") }, k.shutdown(server))
}

// shutdown also waits for upgraded connections, which the server's own Shutdown does not.
func (k *kubelet) shutdown(server *http.Server) func(context.Context) error {
	return func(grace context.Context) error {
		return errors.Join(server.Shutdown(grace), k.streams.Acquire(grace, maxStreams))
	}
}

// handler returns an error only if it has written nothing.
type handler func(http.ResponseWriter, *http.Request) error

func (k *kubelet) routes() http.Handler {
	mux := http.NewServeMux()
	route := func(need access, h handler, patterns ...string) {
		for _, pattern := range patterns {
			mux.HandleFunc(pattern, func(w http.ResponseWriter, r *http.Request) {
				err := k.authorize(r, need)
				if err == nil {
					err = h(w, r)
				}
				if err != nil {
					k.refuse(w, r, err)
				}
			})
		}
	}
	get := func(h handler) handler { return allowMethods(h, http.MethodGet) }
	upgrade := func(h handler) handler { return allowMethods(k.counted(h), http.MethodGet, http.MethodPost) }
	// A WebSocket opens with GET, which must not let a reader run commands.
	control := access{verb: "create", subresources: []string{"proxy"}}

	route(control, upgrade(k.exec), "/exec/{namespace}/{pod}/{container}", "/exec/{namespace}/{pod}/{uid}/{container}")
	route(control, upgrade(k.attach), "/attach/{namespace}/{pod}/{container}", "/attach/{namespace}/{pod}/{uid}/{container}")
	route(control, upgrade(k.portForward), "/portForward/{namespace}/{pod}", "/portForward/{namespace}/{pod}/{uid}")
	route(anyOf("proxy"), get(k.counted(k.containerLogs)), "/containerLogs/{namespace}/{pod}/{container}")
	route(anyOf("pods", "proxy"), get(k.pods), "/pods", "/pods/{$}")
	route(anyOf("pods", "proxy"), get(k.runningPods), "/runningpods", "/runningpods/{$}")
	route(anyOf("healthz", "proxy"), get(k.healthz), "/healthz")
	route(anyOf("stats"), get(scraped(k.statsSummary)), "/stats/summary")
	route(anyOf("metrics"), get(scraped(k.metrics())), "/metrics")
	route(anyOf("metrics"), get(scraped(k.probeMetrics)), "/metrics/probes")
	route(anyOf("metrics"), get(scraped(k.healthMetrics)), "/metrics/slis")
	route(anyOf("metrics"), get(scraped(k.resourceMetrics)), "/metrics/resource")
	route(anyOf("metrics"), get(scraped(k.cadvisorMetrics())), "/metrics/cadvisor")
	route(anyOf("configz", "proxy"), get(k.configz), "/configz")
	route(anyOf("proxy"), get(profile), "/debug/pprof/{name...}")

	route(anyOf("stats"), notServed, "/stats", "/stats/")
	route(anyOf("metrics"), notServed, "/metrics/")
	route(anyOf("log"), notServed, "/logs", "/logs/")
	route(anyOf("proxy"), notServed, "/")
	return mux
}

func allowMethods(h handler, methods ...string) handler {
	return func(w http.ResponseWriter, r *http.Request) error {
		if !slices.Contains(methods, r.Method) {
			w.Header().Set("Allow", strings.Join(methods, ", "))
			return refusef(http.StatusMethodNotAllowed, "method %s is not allowed here", r.Method)
		}
		return h(w, r)
	}
}

func (k *kubelet) counted(h handler) handler {
	return func(w http.ResponseWriter, r *http.Request) error {
		if !k.streams.TryAcquire(1) {
			return refusef(http.StatusTooManyRequests, "this node serves at most %d streams at once", maxStreams)
		}
		defer k.streams.Release(1)
		return h(w, r)
	}
}

func (k *kubelet) healthz(w http.ResponseWriter, r *http.Request) error {
	checksHandler("healthz", k.Health.Live)(w, r)
	return nil
}

func notServed(_ http.ResponseWriter, r *http.Request) error {
	return refusef(http.StatusNotFound, "this node does not serve %q", r.URL.Path)
}

func (k *kubelet) configz(w http.ResponseWriter, _ *http.Request) error {
	return writeJSON(w, &k.Config)
}

func profile(w http.ResponseWriter, r *http.Request) error {
	switch r.PathValue("name") {
	case "profile":
		pprof.Profile(w, r)
	case "trace":
		pprof.Trace(w, r)
	case "symbol":
		pprof.Symbol(w, r)
	default:
		pprof.Index(w, r)
	}
	return nil
}

// Auth decides who a client of the kubelet API is, and what it may do. Its calls have a time limit.
type Auth interface {
	// Authenticate returns nil for an unknown client, and removes any token from the request.
	Authenticate(*http.Request) (*authenticationv1.UserInfo, error)
	Authorize(context.Context, *authenticationv1.UserInfo, authorizationv1.ResourceAttributes) (allowed bool, err error)
}

// access is the permission on this Node that a route needs.
type access struct {
	// verb follows the HTTP method if empty.
	verb string
	// subresources are tried in order, and one is enough.
	subresources []string
}

func anyOf(subresources ...string) access { return access{subresources: subresources} }

type userKey struct{}

func (k *kubelet) authenticated(next http.Handler) http.Handler {
	return http.HandlerFunc(func(w http.ResponseWriter, r *http.Request) {
		user, err := k.Auth.Authenticate(r)
		if err != nil {
			k.Log.WarnContext(r.Context(), "kubelet API client not authenticated", "address", r.RemoteAddr, "error", err)
		}
		if err != nil || user == nil {
			k.refuse(w, r, refusef(http.StatusUnauthorized, "Unauthorized"))
			return
		}
		next.ServeHTTP(w, r.WithContext(context.WithValue(r.Context(), userKey{}, user)))
	})
}

func (k *kubelet) authorize(r *http.Request, need access) error {
	user := r.Context().Value(userKey{}).(*authenticationv1.UserInfo)
	verb := cmp.Or(need.verb, verbOf(r.Method))
	for _, subresource := range need.subresources {
		allowed, err := k.Auth.Authorize(r.Context(), user, authorizationv1.ResourceAttributes{
			Verb: verb, Version: "v1", Resource: "nodes", Subresource: subresource, Name: k.NodeName,
		})
		if err != nil {
			k.logFailure(r, err)
			return refusef(http.StatusInternalServerError, "Authorization error (user=%s, verb=%s, resource=nodes, subresource=%s)", user.Username, verb, subresource)
		}
		if allowed {
			return nil
		}
	}
	return refusef(http.StatusForbidden, "Forbidden (user=%s, verb=%s, resource=nodes, subresource(s)=%v)", user.Username, verb, need.subresources)
}

func verbOf(method string) string {
	return map[string]string{
		http.MethodGet: "get", http.MethodPost: "create", http.MethodPut: "update", http.MethodPatch: "patch", http.MethodDelete: "delete",
	}[method]
}
