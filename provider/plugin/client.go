package plugin

import (
	"bytes"
	"context"
	"crypto/tls"
	"crypto/x509"
	"encoding/json"
	"errors"
	"fmt"
	"io"
	"net"
	"net/http"
	"net/http/httptrace"
	"net/netip"
	"net/url"
	"os"
	"slices"
	"strings"
	"sync/atomic"
	"syscall"

	v1 "k8s.io/api/core/v1"

	"github.com/vkubelet/vkubelet/provider"
)

const (
	maxReply       = 1 << 20
	maxStatusReply = 16 << 20
	maxHeaders     = 64 << 10
	maxErrorText   = 4 << 10
)

// errNotSent marks a request that ended before there was a connection to write to.
var errNotSent = errors.New("cannot reach the plugin")

// answerError is an answer other than 2xx.
type answerError struct {
	path string
	code int
	// text may echo Secrets, so only describe shows it.
	text string
}

func (e *answerError) Error() string {
	return strings.TrimSpace(fmt.Sprintf("the plugin answered %s with %d %s", e.path, e.code, http.StatusText(e.code)))
}

// statusCode is zero for an error that is not an answer from the plugin.
func statusCode(err error) int {
	if answer, ok := errors.AsType[*answerError](err); ok {
		return answer.code
	}
	return 0
}

// client makes each request exactly once.
type client struct {
	settings  *Settings
	base      *url.URL
	transport *http.Transport
}

func newClient(s *Settings) (*client, error) {
	if s.TokenFile != "" && !s.carriesSecrets() {
		return nil, fmt.Errorf("the token of VKUBELET_PLUGIN_TOKEN_FILE would cross the network in plain HTTP: %w", provider.Fix("use https://, or set "+allowPlain))
	}
	dialer := &net.Dialer{Timeout: s.Timeout}
	c := &client{settings: s, base: &s.URL.URL, transport: &http.Transport{
		DialContext:         dialer.DialContext,
		TLSHandshakeTimeout: s.Timeout,
		// net/http repeats requests that fail on a reused connection, and there one
		// cannot tell whether the plugin has read them.
		DisableKeepAlives:      true,
		MaxResponseHeaderBytes: maxHeaders,
	}}
	switch {
	case s.URL.Scheme == "unix":
		c.base = &url.URL{Scheme: "http", Host: "localhost"}
		c.transport.DialContext = func(ctx context.Context, _, _ string) (net.Conn, error) {
			return dialer.DialContext(ctx, "unix", s.URL.Path)
		}
	case s.URL.Scheme == "https":
		c.transport.TLSClientConfig = tlsConfig(s)
		c.transport.Proxy = http.ProxyFromEnvironment
	case s.onlyLoopback():
		dialer.Control = requireLoopback
	}
	return c, nil
}

func requireLoopback(_, address string, _ syscall.RawConn) error {
	if to, err := netip.ParseAddrPort(address); err != nil || !to.Addr().IsLoopback() {
		return fmt.Errorf("%s is not loopback, which plain HTTP needs without %s", address, allowPlain)
	}
	return nil
}

func tlsConfig(s *Settings) *tls.Config {
	config := &tls.Config{MinVersion: tls.VersionTLS12}
	if s.ca != nil {
		config.RootCAs = x509.NewCertPool()
		config.RootCAs.AppendCertsFromPEM(s.ca) // Complete has parsed them
	}
	if s.CertFile != "" {
		config.GetClientCertificate = func(*tls.CertificateRequestInfo) (*tls.Certificate, error) {
			pair, err := tls.LoadX509KeyPair(string(s.CertFile), string(s.KeyFile))
			if err != nil {
				return nil, fmt.Errorf("VKUBELET_PLUGIN_CERT and VKUBELET_PLUGIN_KEY: %w", err)
			}
			return &pair, nil
		}
	}
	return config
}

func (c *client) token() (string, error) {
	if c.settings.TokenFile == "" {
		return "", nil
	}
	content, err := os.ReadFile(string(c.settings.TokenFile))
	if err != nil {
		return "", fmt.Errorf("VKUBELET_PLUGIN_TOKEN_FILE: %w", err)
	}
	token := strings.TrimSpace(string(content))
	if token == "" {
		return "", fmt.Errorf("VKUBELET_PLUGIN_TOKEN_FILE: %s is empty", c.settings.TokenFile)
	}
	return token, nil
}

// open returns the body of a 2xx answer. It follows no redirect.
func (c *client) open(ctx context.Context, method, path string, message any) (io.ReadCloser, error) {
	token, err := c.token()
	if err != nil {
		return nil, fmt.Errorf("%w: %w", errNotSent, err)
	}
	body, err := json.Marshal(message)
	if err != nil {
		return nil, fmt.Errorf("%w: %w", errNotSent, err)
	}
	var connected atomic.Bool
	ctx = httptrace.WithClientTrace(ctx, &httptrace.ClientTrace{GotConn: func(httptrace.GotConnInfo) { connected.Store(true) }})
	request, err := http.NewRequestWithContext(ctx, method, c.base.JoinPath(path).String(), bytes.NewReader(body))
	if err != nil {
		return nil, fmt.Errorf("%w: %w", errNotSent, err)
	}
	request.Header.Set("Content-Type", "application/json")
	if token != "" {
		request.Header.Set("Authorization", "Bearer "+token)
	}

	response, err := c.transport.RoundTrip(request)
	switch {
	case err != nil && !connected.Load():
		return nil, fmt.Errorf("%w: %w", errNotSent, withoutAddresses(err))
	case err != nil && ctx.Err() == nil && !isConnectionError(err):
		// net/http quotes a malformed answer, which may echo Secrets.
		return nil, fmt.Errorf("the plugin's answer to %s is not valid HTTP", path)
	case err != nil:
		return nil, fmt.Errorf("the plugin did not answer %s: %w", path, withoutAddresses(err))
	case response.StatusCode/100 == 2:
		return response.Body, nil
	}
	defer response.Body.Close()
	text, _ := io.ReadAll(io.LimitReader(response.Body, maxErrorText)) // the status code is enough
	if token != "" {
		text = bytes.ReplaceAll(text, []byte(token), []byte(redacted))
	}
	return nil, &answerError{path: path, code: response.StatusCode, text: string(text)}
}

func isConnectionError(err error) bool {
	_, ok := errors.AsType[net.Error](err)
	return ok || errors.Is(err, io.EOF) || errors.Is(err, io.ErrUnexpectedEOF)
}

// withoutAddresses drops the local port, which would make each failure look like a new one.
func withoutAddresses(err error) error {
	if op, ok := errors.AsType[*net.OpError](err); ok && op.Source != nil {
		return op.Err
	}
	return err
}

// call returns a whole answer, bounded in size and in time.
func (c *client) call(ctx context.Context, method, path string, message any, limit int64) ([]byte, error) {
	ctx, cancel := context.WithTimeoutCause(ctx, c.settings.Timeout, fmt.Errorf("timed out after %s", c.settings.Timeout))
	defer cancel()
	body, err := c.open(ctx, method, path, message)
	if err != nil {
		return nil, err
	}
	defer body.Close()
	reply, err := io.ReadAll(bounded(body, limit))
	if err != nil {
		return nil, fmt.Errorf("cannot read the plugin's answer to %s: %w", path, withoutAddresses(err))
	}
	return reply, nil
}

// bounded fails, rather than ends, at the limit.
func bounded(body io.Reader, limit int64) io.Reader {
	return io.MultiReader(io.LimitReader(body, limit), overflowReader{body, limit})
}

// overflowReader fails unless its reader has ended.
type overflowReader struct {
	rest  io.Reader
	limit int64
}

func (e overflowReader) Read([]byte) (int, error) {
	if _, err := io.ReadFull(e.rest, make([]byte, 1)); err != nil {
		return 0, err
	}
	return 0, fmt.Errorf("the plugin sent more than %d MiB", e.limit>>20)
}

// ping treats any 2xx as healthy, since most plugins send no details.
func (c *client) ping(ctx context.Context) (pingReply, error) {
	body, err := c.call(ctx, http.MethodGet, "/status", []*v1.Pod{}, maxStatusReply)
	if err != nil {
		return pingReply{}, err
	}
	return parsePing(body), nil
}

func (c *client) create(ctx context.Context, request *createRequest) (id string, err error) {
	body, err := c.call(ctx, http.MethodPost, "/create", request, maxReply)
	if err != nil {
		return "", err
	}
	// The Slurm plugin answers an empty 200 when it cannot write the job's script.
	var reply createReply
	if json.Unmarshal(body, &reply) != nil || reply.JobID == "" || (reply.UID != "" && reply.UID != request.Pod.UID) {
		return "", errNoJob
	}
	return string(reply.JobID), nil
}

var errNoJob = errors.New("the plugin's answer to /create names no job for this pod")

func (c *client) status(ctx context.Context, pods []*v1.Pod, each func(podReport)) error {
	body, err := c.call(ctx, http.MethodGet, "/status", pods, maxStatusReply)
	if err != nil {
		return err
	}
	return parseReports(body, each)
}

// delete succeeds too if the plugin has no such job.
func (c *client) delete(ctx context.Context, pod *v1.Pod) error {
	_, err := c.call(ctx, http.MethodPost, "/delete", pod, maxReply)
	if statusCode(err) == http.StatusNotFound {
		// A proxy that has lost its route says 404 too, but to everything.
		_, err = c.ping(ctx)
	}
	return err
}

// dialect recognises interLink's plugins by the routes that they serve in addition to the protocol's.
func (c *client) dialect(ctx context.Context) (Dialect, error) {
	for _, known := range []struct {
		dialect Dialect
		path    string
		marks   []string
	}{
		{Slurm, "/system-info", []string{`"slurm_connected"`}},
		// The title is a setting, and the summary is not.
		{Kubernetes, "/openapi.json", []string{`"interlink-kubernetes-plugin"`, `"Get status (POST compatibility)"`}},
	} {
		reply, err := c.call(ctx, http.MethodGet, known.path, struct{}{}, maxReply)
		if err != nil && isTransient(err) {
			return Portable, err
		}
		if slices.ContainsFunc(known.marks, func(mark string) bool { return bytes.Contains(reply, []byte(mark)) }) {
			return known.dialect, nil
		}
	}
	return Portable, nil
}

// isTransient reports whether there was no answer, or one that a proxy gives for a plugin that is down.
func isTransient(err error) bool {
	return slices.Contains([]int{0, http.StatusTooManyRequests, http.StatusBadGateway, http.StatusServiceUnavailable, http.StatusGatewayTimeout}, statusCode(err))
}
