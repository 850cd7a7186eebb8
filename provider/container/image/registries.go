//go:build linux

package image

import (
	"crypto/tls"
	"crypto/x509"
	"errors"
	"fmt"
	"net"
	"net/http"
	"net/url"
	"path"
	"slices"
	"strings"
	"sync"
	"time"

	"github.com/distribution/reference"
	ggcrv1 "github.com/google/go-containerregistry/pkg/v1"

	"github.com/vkubelet/vkubelet/provider/setting"
)

const (
	stallTimeout   = time.Minute
	connectTimeout = 10 * time.Second
	// resumePause is the first pause between requests that bring nothing new of a blob.
	resumePause = 250 * time.Millisecond
)

var errStalled = errors.New("the registry sent nothing")

// registries knows where images come from and how to get there.
type registries struct {
	dockerConfig string
	mirrors      []setting.Mirror
	plainHTTP    []string
	platforms    []ggcrv1.Platform
	stall        time.Duration
	resumePause  time.Duration
	// transport is made on first use: the system's CAs take memory.
	transport func() *http.Transport
}

func newRegistries(options Options) (*registries, error) {
	if len(options.CAs) > 0 && !x509.NewCertPool().AppendCertsFromPEM(options.CAs) {
		return nil, errors.New("the registry CAs hold no PEM certificate")
	}
	r := &registries{
		dockerConfig: string(options.DockerConfig), mirrors: options.Mirrors, plainHTTP: slices.Clone(options.PlainHTTP),
		platforms: hostPlatforms(), stall: stallTimeout, resumePause: resumePause,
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

// endpoint is one place to get an image from, with the pod's credentials for that place.
type endpoint struct {
	host, path string
	// repository is what credentials are matched against.
	repository string
	mirror     *setting.Mirror
	keyring
}

func (r *registries) sources(name imageName, ring keyring) []endpoint {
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
	origin := endpoint{host: name.registry, path: name.path, repository: name.repository()}
	origin.keyring = keyring{ring.lookUp(origin.repository), ring.problems}
	if origin.host == dockerHub {
		origin.host = "registry-1.docker.io"
	}
	return append(sources, origin)
}

const dockerHub = "docker.io"

// imageName is a reference in full. It has a digest or a tag, never both.
type imageName struct {
	registry, path string
	tag, digest    string
}

func parseName(text string) (imageName, error) {
	ref, err := reference.ParseDockerRef(text)
	if err != nil {
		return imageName{}, fmt.Errorf("couldn't parse image name %q: %w", text, err)
	}
	name := imageName{registry: reference.Domain(ref), path: reference.Path(ref)}
	// The library takes a host such as a_b.example for part of the path.
	if name.registry == "" {
		return imageName{}, fmt.Errorf("couldn't parse image name %q: its registry is not a valid host name", text)
	}
	switch ref := ref.(type) {
	case reference.Digested:
		name.digest = ref.Digest().String()
	case reference.Tagged:
		name.tag = ref.Tag()
	}
	return name, nil
}

func (n imageName) repository() string      { return n.registry + "/" + n.path }
func (n imageName) at(digest string) string { return n.repository() + "@" + digest }

func (n imageName) String() string {
	if n.digest != "" {
		return n.at(n.digest)
	}
	return n.repository() + ":" + n.tag
}

// canonicalHost gives Docker Hub's several names one spelling.
func canonicalHost(host string) string {
	host = strings.ToLower(host)
	if host == "index.docker.io" || host == "registry-1.docker.io" {
		return dockerHub
	}
	return host
}
