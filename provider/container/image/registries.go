//go:build linux

package image

import (
	"context"
	"crypto/tls"
	"crypto/x509"
	"errors"
	"fmt"
	"io"
	"net"
	"net/http"
	"net/url"
	"path"
	"slices"
	"strings"
	"sync"
	"time"

	"github.com/google/go-containerregistry/pkg/authn"
	ggcrname "github.com/google/go-containerregistry/pkg/name"
	ggcrv1 "github.com/google/go-containerregistry/pkg/v1"
	"github.com/google/go-containerregistry/pkg/v1/remote"
)

const (
	stallTimeout   = time.Minute
	connectTimeout = 10 * time.Second
)

var errStalled = errors.New("the registry sent nothing")

// registries knows where images come from and how to get there.
type registries struct {
	dockerConfig string
	mirrors      []Mirror
	plainHTTP    []string
	platforms    []ggcrv1.Platform
	stall        time.Duration
	// transport is made on first use: the system's CAs take memory.
	transport func() *http.Transport
}

func newRegistries(options Options) (*registries, error) {
	if len(options.CAs) > 0 && !x509.NewCertPool().AppendCertsFromPEM(options.CAs) {
		return nil, errors.New("the registry CAs hold no PEM certificate")
	}
	r := &registries{
		dockerConfig: options.DockerConfig, mirrors: options.Mirrors, plainHTTP: slices.Clone(options.PlainHTTP),
		platforms: hostPlatforms(), stall: stallTimeout,
		transport: sync.OnceValue(func() *http.Transport { return newTransport(options.CAs) }),
	}
	for _, mirror := range options.Mirrors {
		switch u := mirror.URL; {
		case u == nil || u.Host == "" || u.Scheme != "http" && u.Scheme != "https":
			return nil, fmt.Errorf("the mirror of %s needs an http:// or https:// URL", mirror.Registry)
		case u.User != nil:
			return nil, fmt.Errorf("the mirror of %s has credentials in its URL: put them in the node's Docker config", mirror.Registry)
		case u.Scheme == "http":
			r.plainHTTP = append(r.plainHTTP, u.Host)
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
		MaxIdleConnsPerHost: parallelLayers,
		DisableCompression:  true,
	}
}

func (r *registries) allowsPlainHTTP(host string) bool {
	name := (&url.URL{Host: host}).Hostname()
	return name == "localhost" || net.ParseIP(name).IsLoopback() || slices.ContainsFunc(r.plainHTTP, func(listed string) bool {
		return strings.EqualFold(strings.TrimSuffix(listed, ":80"), strings.TrimSuffix(host, ":80"))
	})
}

// source is one place to get an image from, with the pod's credentials for that place.
type source struct {
	host, path string
	// repository is what credentials are matched against.
	repository string
	mirror     *Mirror
	keyring
}

func (r *registries) sources(name imageName, ring keyring) []source {
	var sources []source
	for _, mirror := range r.mirrors {
		if canonicalHost(mirror.Registry) != canonicalHost(name.registry) {
			continue
		}
		full := strings.TrimPrefix(path.Join("/", mirror.URL.Path)+"/", "/v2/")
		from := source{host: mirror.URL.Host, path: path.Join("/", full, name.path)[1:], mirror: &mirror}
		from.repository = from.host + "/" + from.path
		from.credentials = ring.lookUp(from.repository)
		sources = append(sources, from)
	}
	origin := source{host: name.registry, path: name.path, repository: name.repository()}
	origin.keyring = keyring{ring.lookUp(origin.repository), ring.faults}
	if origin.host == dockerHub {
		origin.host = "registry-1.docker.io"
	}
	return append(sources, origin)
}

func (r *registries) connect(from source, c credential) (*repository, error) {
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
	puller, err := remote.NewPuller(remote.WithAuth(auth), remote.WithTransport(route{r, from.mirror}),
		remote.WithUserAgent("vkubelet"), remote.WithJobs(parallelLayers))
	return &repository{puller: puller, name: registry.Repo(from.path)}, err
}

// route carries every request of a pull, redirects and token requests included.
type route struct {
	*registries
	mirror *Mirror
}

func (r route) RoundTrip(request *http.Request) (*http.Response, error) {
	ctx, cancel := context.WithCancelCause(request.Context())
	request = request.Clone(ctx)
	if u := request.URL; r.mirror != nil && u.Host == r.mirror.URL.Host {
		u.Scheme = r.mirror.URL.Scheme
		// A mirror of several registries learns from ns which one is meant.
		if u.RawQuery == "" && request.Response == nil && (strings.Contains(u.Path, "/manifests/") || strings.Contains(u.Path, "/blobs/")) {
			u.RawQuery = url.Values{"ns": {canonicalHost(r.mirror.Registry)}}.Encode()
		}
	}
	// go-containerregistry by itself would allow it for any private address.
	if request.URL.Scheme != "https" && !r.allowsPlainHTTP(request.URL.Host) {
		cancel(nil)
		return nil, fmt.Errorf("%s is not listed as a plain HTTP registry", request.URL.Host)
	}
	timer := time.AfterFunc(r.stall, func() { cancel(fmt.Errorf("%w for %v", errStalled, r.stall)) })
	response, err := r.transport().RoundTrip(request)
	timer.Stop()
	if err != nil {
		cancel(nil)
		return nil, err
	}
	response.Body = &watchedBody{response.Body, timer, r.stall, cancel}
	return response, nil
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
