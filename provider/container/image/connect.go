//go:build linux

package image

import (
	"context"
	"errors"
	"fmt"
	"io"
	"net"
	"net/http"
	"net/netip"
	"net/url"
	"regexp"
	"strconv"
	"strings"
	"syscall"
	"time"

	"github.com/google/go-containerregistry/pkg/authn"
	ggcrname "github.com/google/go-containerregistry/pkg/name"
	"github.com/google/go-containerregistry/pkg/v1/remote"
	"github.com/google/go-containerregistry/pkg/v1/remote/transport"
)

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
	puller      *remote.Puller
	client      *http.Client
	resumePause time.Duration
}

func (r *registries) connect(ctx context.Context, from endpoint, c credential) (*repository, error) {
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
	return &repository{name: name, puller: puller, client: client, resumePause: r.resumePause}, err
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
	*registries
	from endpoint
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
	if u.Scheme != "https" && !r.allowsPlainHTTP(listedAs) && !r.allowsPlainHTTP(u.Host) {
		cancel(nil)
		return nil, fmt.Errorf("%s is not listed as a plain HTTP registry", u.Host)
	}
	timer := time.AfterFunc(r.stall, func() { cancel(fmt.Errorf("%w for %v", errStalled, r.stall)) })
	response, err := r.transport().RoundTrip(request)
	timer.Stop()
	if err != nil {
		cancel(nil)
		return nil, err
	}
	if u.Host == r.from.host {
		r.aliasRealms(response.Header.Values("WWW-Authenticate"))
	}
	response.Body = &watchedBody{response.Body, timer, r.stall, cancel}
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
