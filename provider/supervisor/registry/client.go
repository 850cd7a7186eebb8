package registry

import (
	"context"
	"crypto/tls"
	"crypto/x509"
	"errors"
	"fmt"
	"io"
	"net"
	"net/http"
	"net/netip"
	"net/url"
	"path"
	"regexp"
	"slices"
	"strconv"
	"strings"
	"sync"
	"syscall"
	"time"

	"github.com/google/go-containerregistry/pkg/authn"
	ggcrname "github.com/google/go-containerregistry/pkg/name"
	ggcrv1 "github.com/google/go-containerregistry/pkg/v1"
	"github.com/google/go-containerregistry/pkg/v1/remote"
	"github.com/google/go-containerregistry/pkg/v1/remote/transport"
	"k8s.io/apimachinery/pkg/util/wait"

	"github.com/vkubelet/vkubelet/provider/setting"
)

const (
	stallTimeout   = time.Minute
	connectTimeout = 10 * time.Second
	resumePause    = 500 * time.Millisecond
	// ParallelLayers is the most layers of one image that a store downloads at once.
	ParallelLayers = 4
)

var errStalled = errors.New("the registry sent nothing")

// Client knows where images come from and how to get there. Its fields may be changed before its first use.
type Client struct {
	// Platforms are those that the node runs, best first.
	Platforms []ggcrv1.Platform
	// StallTimeout is how long a registry may send nothing.
	StallTimeout time.Duration
	// ResumePause is the first pause between requests that bring nothing new of a blob.
	ResumePause time.Duration

	dockerConfig string
	mirrors      []setting.Mirror
	plainHTTP    []string
	// transport is made on first use: the system's CAs take memory.
	transport func() *http.Transport
}

// NewClient makes no request.
func NewClient(options Options) (*Client, error) {
	if len(options.CAs) > 0 && !x509.NewCertPool().AppendCertsFromPEM(options.CAs) {
		return nil, errors.New("the registry CAs hold no PEM certificate")
	}
	r := &Client{
		dockerConfig: string(options.DockerConfig), mirrors: options.Mirrors, plainHTTP: slices.Clone(options.PlainHTTP),
		Platforms: HostPlatforms(), StallTimeout: stallTimeout, ResumePause: resumePause,
		transport: sync.OnceValue(func() *http.Transport { return newTransport(options.CAs) }),
	}
	for _, mirror := range options.Mirrors {
		if mirror.URL.Scheme == "http" {
			r.plainHTTP = append(r.plainHTTP, mirror.URL.Host)
		}
	}
	return r, nil
}

func newTransport(cas []byte) *http.Transport {
	roots, err := x509.SystemCertPool()
	if err != nil { // a host with no CAs of its own can still trust those given
		roots = x509.NewCertPool()
	}
	roots.AppendCertsFromPEM(cas)
	// HTTP/1 gives each layer a connection of its own, and drops one that has stalled.
	return &http.Transport{
		Proxy:               http.ProxyFromEnvironment,
		DialContext:         (&net.Dialer{Timeout: connectTimeout}).DialContext,
		TLSClientConfig:     &tls.Config{RootCAs: roots},
		TLSHandshakeTimeout: connectTimeout,
		IdleConnTimeout:     30 * time.Second,
		MaxIdleConnsPerHost: ParallelLayers,
		DisableCompression:  true,
	}
}

func (r *Client) allowsPlainHTTP(host string) bool {
	name := (&url.URL{Host: host}).Hostname()
	return name == "localhost" || net.ParseIP(name).IsLoopback() || slices.ContainsFunc(r.plainHTTP, func(listed string) bool {
		return strings.EqualFold(strings.TrimSuffix(listed, ":80"), strings.TrimSuffix(host, ":80"))
	})
}

// endpoint is one place to get an image from, with the pod's credentials for that place.
type endpoint struct {
	host, path string
	// repository is what credentials are matched against.
	repository string
	mirror     *setting.Mirror
	keyring
}

func (r *Client) sources(name Name, ring keyring) []endpoint {
	var sources []endpoint
	for _, mirror := range r.mirrors {
		if canonicalHost(mirror.Registry) != canonicalHost(name.registry) {
			continue
		}
		full := strings.TrimPrefix(path.Join("/", mirror.URL.Path)+"/", "/v2/")
		from := endpoint{host: mirror.URL.Host, path: path.Join("/", full, name.path)[1:], mirror: &mirror}
		from.repository = from.host + "/" + from.path
		from.credentials = ring.lookUp(from.repository)
		sources = append(sources, from)
	}
	origin := endpoint{host: name.registry, path: name.path, repository: name.Repository()}
	origin.keyring = keyring{ring.lookUp(origin.repository), ring.problems}
	if origin.host == dockerHub {
		origin.host = "registry-1.docker.io"
	}
	return append(sources, origin)
}

const (
	maxRedirects = 10
	// registryAlias stands for the registry's host in the URL of its token service.
	// go-containerregistry refuses a private address there unless the port is the registry's too.
	registryAlias = "registry.invalid"
)

// repository is one endpoint, opened with one credential.
type repository struct {
	name ggcrname.Repository
	// puller gets manifests. It cannot resume a download, so client gets blobs.
	puller        *remote.Puller
	client        *http.Client
	resumeBackoff wait.Backoff
}

func (r *Client) connect(ctx context.Context, from endpoint, c credential) (*repository, error) {
	var naming []ggcrname.Option
	if r.allowsPlainHTTP(from.host) {
		naming = append(naming, ggcrname.Insecure)
	}
	registry, err := ggcrname.NewRegistry(from.host, naming...)
	if err != nil {
		return nil, err
	}
	auth := authn.Anonymous
	if c.auth != (authn.AuthConfig{}) {
		auth = authn.FromConfig(c.auth)
	}
	name := registry.Repo(from.path)
	retrying := transport.NewRetry(pullTransport{r, from},
		transport.WithRetryBackoff(transport.Backoff{Duration: time.Second, Factor: 3, Jitter: 0.1, Steps: 3}),
		transport.WithRetryPredicate(isTransient),
		transport.WithRetryStatusCodes(http.StatusRequestTimeout, http.StatusTooManyRequests, http.StatusInternalServerError,
			http.StatusBadGateway, http.StatusServiceUnavailable, http.StatusGatewayTimeout))
	authorized, err := transport.NewWithContext(ctx, registry, auth, transport.NewUserAgent(retrying, "vkubelet"), []string{name.Scope(transport.PullScope)})
	if err != nil {
		return nil, err
	}
	puller, err := remote.NewPuller(remote.WithTransport(authorized))
	client := &http.Client{Transport: authorized, CheckRedirect: checkRedirect}
	resume := wait.Backoff{Duration: r.ResumePause, Factor: 2, Steps: MaxEmptyTries}
	return &repository{name: name, puller: puller, client: client, resumeBackoff: resume}, err
}

// isTransient reports whether the same request is worth a retry.
func isTransient(err error) bool {
	if _, isStatus := errors.AsType[*transport.Error](err); isStatus {
		return true // only the statuses to retry come as errors
	}
	if lookUp, ok := errors.AsType[*net.DNSError](err); ok {
		return lookUp.Temporary()
	}
	return errors.Is(err, io.EOF) || errors.Is(err, io.ErrUnexpectedEOF) || errors.Is(err, net.ErrClosed) ||
		errors.Is(err, syscall.ECONNRESET) || errors.Is(err, syscall.EPIPE)
}

// checkRedirect keeps a registry from sending the agent to a private address other than its own.
func checkRedirect(next *http.Request, via []*http.Request) error {
	if len(via) >= maxRedirects {
		return fmt.Errorf("stopped after %d redirects", maxRedirects)
	}
	if host := next.URL.Hostname(); host != via[0].URL.Hostname() && mayBePrivateAddress(host) {
		return fmt.Errorf("the redirect to the private address %s is refused", host)
	}
	return nil
}

func mayBePrivateAddress(host string) bool {
	if address, err := netip.ParseAddr(host); err == nil {
		address = address.Unmap()
		return address.IsPrivate() || !address.IsGlobalUnicast()
	}
	// Some resolvers and proxies take spellings such as 127.1 for addresses.
	_, err := strconv.ParseUint(host[strings.LastIndex(host, ".")+1:], 0, 64)
	return err == nil
}

// pullTransport carries every request of a pull, redirects and token requests included.
type pullTransport struct {
	client *Client
	from   endpoint
}

func (r pullTransport) RoundTrip(request *http.Request) (*http.Response, error) {
	ctx, cancel := context.WithCancelCause(request.Context())
	request = request.Clone(ctx)
	u, listedAs := request.URL, request.URL.Host
	if u.Hostname() == registryAlias {
		u.Host = strings.TrimSuffix(net.JoinHostPort(r.hostname(), u.Port()), ":")
		request.Host, listedAs = u.Host, r.from.host
	}
	if mirror := r.from.mirror; mirror != nil && u.Host == mirror.URL.Host {
		u.Scheme = mirror.URL.Scheme
		// A mirror of several registries learns from ns which one is meant.
		if u.RawQuery == "" && request.Response == nil && (strings.Contains(u.Path, "/manifests/") || strings.Contains(u.Path, "/blobs/")) {
			u.RawQuery = url.Values{"ns": {canonicalHost(mirror.Registry)}}.Encode()
		}
	}
	// go-containerregistry by itself would allow it for any private address.
	if u.Scheme != "https" && !r.client.allowsPlainHTTP(listedAs) && !r.client.allowsPlainHTTP(u.Host) {
		cancel(nil)
		return nil, fmt.Errorf("%s is not listed as a plain HTTP registry", u.Host)
	}
	stall := r.client.StallTimeout
	timer := time.AfterFunc(stall, func() { cancel(fmt.Errorf("%w for %v", errStalled, stall)) })
	response, err := r.client.transport().RoundTrip(request)
	timer.Stop()
	if err != nil {
		cancel(nil)
		return nil, err
	}
	if u.Host == r.from.host {
		r.aliasRealms(response.Header.Values("WWW-Authenticate"))
	}
	response.Body = &watchedBody{response.Body, timer, stall, cancel}
	return response, nil
}

func (r pullTransport) hostname() string { return (&url.URL{Host: r.from.host}).Hostname() }

// aliasRealms rewrites the challenges whose token service is on another port of the registry's host.
func (r pullTransport) aliasRealms(challenges []string) {
	for i, challenge := range challenges {
		match := regexp.MustCompile(`(?i)\brealm="([^"]+)"`).FindStringSubmatch(challenge)
		if match == nil {
			continue
		}
		if realm, err := url.Parse(match[1]); err == nil && realm.Host != r.from.host && realm.Hostname() == r.hostname() {
			realm.Host = strings.TrimSuffix(registryAlias+":"+realm.Port(), ":")
			challenges[i] = strings.Replace(challenge, match[0], `realm="`+realm.String()+`"`, 1)
		}
	}
}

// watchedBody fails a read that makes no progress. Time spent between reads, on a slow disk, does not count.
type watchedBody struct {
	io.ReadCloser
	timer  *time.Timer
	stall  time.Duration
	cancel context.CancelCauseFunc
}

func (b *watchedBody) Read(p []byte) (int, error) {
	b.timer.Reset(b.stall)
	defer b.timer.Stop()
	return b.ReadCloser.Read(p)
}

func (b *watchedBody) Close() error {
	defer b.cancel(nil)
	return b.ReadCloser.Close()
}
