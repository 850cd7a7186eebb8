package probe

import (
	"context"
	"crypto/tls"
	"errors"
	"fmt"
	"io"
	"net/http"
	"net/url"
	"slices"
	"strings"

	v1 "k8s.io/api/core/v1"
)

const maxRedirects = 10

// redirectWarning is a success: the probe was sent to another host, and did not go.
type redirectWarning struct{ body []byte }

func (w *redirectWarning) Error() string {
	return "Probe terminated redirects, Response body: " + strings.ToValidUTF8(string(w.body), "\uFFFD")
}

func (t Target) probeHTTP(ctx context.Context, action *v1.HTTPGetAction) error {
	code, body, err := t.get(ctx, action, probeAgent)
	switch {
	case err != nil:
		return err
	case code < http.StatusOK || code >= http.StatusBadRequest:
		return fmt.Errorf("HTTP probe failed with statuscode: %d", code)
	case code >= http.StatusMultipleChoices:
		return &redirectWarning{body}
	default:
		return nil
	}
}

// get makes the request of a probe or hook, and returns its status code and the start of its body.
func (t Target) get(ctx context.Context, action *v1.HTTPGetAction, agent string) (int, []byte, error) {
	request, err := t.request(ctx, action, agent)
	if err != nil {
		return 0, nil, err
	}
	client := http.Client{
		Transport: &http.Transport{
			DialContext: dial,
			// As under the kubelet: no certificate names a pod's address.
			TLSClientConfig:    &tls.Config{InsecureSkipVerify: true},
			ForceAttemptHTTP2:  true,
			DisableKeepAlives:  true,
			DisableCompression: true,
		},
		CheckRedirect: followOnSameHost,
	}
	response, err := client.Do(request)
	if err != nil {
		return 0, nil, err
	}
	defer response.Body.Close()
	body, err := io.ReadAll(io.LimitReader(response.Body, outputLimit))
	return response.StatusCode, body, err
}

// followOnSameHost keeps a pod from sending the node to another host.
func followOnSameHost(next *http.Request, earlier []*http.Request) error {
	if next.URL.Hostname() != earlier[0].URL.Hostname() {
		return http.ErrUseLastResponse
	}
	if len(earlier) >= maxRedirects {
		return errors.New("stopped after 10 redirects")
	}
	return nil
}

func (t Target) request(ctx context.Context, action *v1.HTTPGetAction, agent string) (*http.Request, error) {
	address, err := t.address(action.Host, action.Port)
	if err != nil {
		return nil, err
	}
	// The path may carry a query, but never chooses the host.
	target, err := url.Parse(action.Path)
	if err != nil {
		target = &url.URL{Path: action.Path}
	}
	target.Scheme = "http"
	target.Host = address
	target.Opaque = ""
	target.User = nil
	if action.Scheme == v1.URISchemeHTTPS {
		target.Scheme = "https"
	}
	request, err := http.NewRequestWithContext(ctx, http.MethodGet, target.String(), nil)
	if err != nil {
		return nil, &unknownError{err}
	}
	for _, header := range action.HTTPHeaders {
		request.Header.Add(header.Name, header.Value)
	}
	if _, set := request.Header["User-Agent"]; !set {
		request.Header.Set("User-Agent", agent)
	}
	if _, set := request.Header["Accept"]; !set {
		request.Header.Set("Accept", "*/*")
	} else if request.Header.Get("Accept") == "" {
		request.Header.Del("Accept")
	}
	request.Host = request.Header.Get("Host")
	return request, nil
}

// hookHTTP follows the kubelet: any answer is a success, and a plain server that
// was named as HTTPS is asked again, without credentials.
func (t Target) hookHTTP(ctx context.Context, action *v1.HTTPGetAction) error {
	_, _, err := t.get(ctx, action, hookAgent)
	if !errors.Is(err, http.ErrSchemeMismatch) {
		return err
	}
	plain := action.DeepCopy()
	plain.Scheme = v1.URISchemeHTTP
	plain.HTTPHeaders = slices.DeleteFunc(plain.HTTPHeaders, func(header v1.HTTPHeader) bool {
		return strings.EqualFold(header.Name, "Authorization")
	})
	_, _, err = t.get(ctx, plain, hookAgent)
	return err
}
