package plugin

import (
	"context"
	"errors"
	"net/url"
	"time"

	"github.com/vkubelet/vkubelet/provider"
)

// Options are the operator's settings.
type Options struct {
	// URL is http:// or https://, either with an optional path prefix, or unix:///path.
	URL *url.URL
	// CA is in PEM; nil means the host's.
	CA []byte
	// CertFile and KeyFile are the client certificate, read again for each new connection.
	CertFile, KeyFile string
	// TokenFile holds the bearer token, read again for each request.
	TokenFile string
	// AllowPlainSecrets lets Secrets and tokens go over plain HTTP beyond loopback.
	AllowPlainSecrets bool
	// PollPeriod is the pause between two requests for the pods' status.
	PollPeriod time.Duration
	// Timeout bounds one request.
	Timeout time.Duration
}

// Opener returns the plugin provider's Open.
func Opener(Options) provider.Open {
	return func(context.Context, provider.Host) (provider.Provider, error) { return nil, errors.ErrUnsupported }
}

// Probe pings the plugin. Its error says what is wrong and what to do.
func (Options) Probe(context.Context) error { return errors.ErrUnsupported }
