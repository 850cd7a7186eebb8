package local

import (
	"context"
	"encoding/json"
	"errors"
	"fmt"
	"io"
	"io/fs"
	"net"
	"net/http"
	"net/url"
	"os"
	"strings"
	"syscall"
	"time"

	"github.com/vkubelet/vkubelet/httpapi"
)

const (
	// These bound the wait for the agent to begin an answer: one that it has at hand, and
	// one that takes the provider some work. A stream may then last for ever.
	promptTimeout, answerTimeout = 15 * time.Second, time.Minute
	// maxRefusalBytes is far more than any message of the agent's.
	maxRefusalBytes = 64 << 10
)

// dial connects to the agent, or says what to do about it.
func (s *Session) dial(ctx context.Context) (net.Conn, error) {
	dir, err := s.StateDir()
	if err != nil {
		return nil, err
	}
	conn, err := httpapi.DialLocal(ctx, dir)
	switch {
	case err == nil:
		return conn, nil
	case errors.Is(err, fs.ErrPermission):
		return nil, fmt.Errorf("only root and the agent's user may reach the agent in %s: try sudo", dir)
	case errors.Is(err, fs.ErrNotExist), errors.Is(err, syscall.ECONNREFUSED):
		advice := "start it, or set VKUBELET_STATE_DIR to the running agent's"
		if os.Geteuid() != 0 {
			advice += "; for the system's service, try sudo"
		}
		return nil, fmt.Errorf("no agent is running in the state directory %s: %s", dir, advice)
	}
	return nil, fmt.Errorf("cannot reach the agent in %s: %w", dir, err)
}

func agentURL(path string, query url.Values) *url.URL {
	return &url.URL{Scheme: "http", Host: "agent", Path: path, RawQuery: query.Encode()}
}

// open makes a request, and returns the body of a good answer.
func (s *Session) open(ctx context.Context, method string, target *url.URL, body io.ReadCloser, timeout time.Duration) (io.ReadCloser, error) {
	request, err := http.NewRequestWithContext(ctx, method, target.String(), body)
	if err != nil {
		return nil, err
	}
	conn, err := s.dial(ctx)
	if err != nil {
		return nil, err
	}
	// Each request has a connection of its own.
	transport := &http.Transport{
		DialContext:       func(context.Context, string, string) (net.Conn, error) { return conn, nil },
		DisableKeepAlives: true,
	}
	// The transport's own timeout would only start once the whole body has been sent.
	giveUp := time.AfterFunc(timeout, func() {
		_ = conn.Close()
		if body != nil {
			_ = body.Close()
		}
	})
	response, err := transport.RoundTrip(request)
	if !giveUp.Stop() {
		return nil, fmt.Errorf("the agent is running, but has not answered for %s: see its log, or restart it", timeout)
	}
	if err != nil {
		_ = conn.Close()
		return nil, fmt.Errorf("the agent did not answer: %w", err)
	}
	if response.StatusCode != http.StatusOK {
		defer response.Body.Close()
		return nil, refusal(response)
	}
	return response.Body, nil
}

// refusal returns the agent's message, which is plain text or in a Status.
func refusal(response *http.Response) error {
	body, _ := io.ReadAll(io.LimitReader(response.Body, maxRefusalBytes))
	var status struct{ Message string }
	if json.Unmarshal(body, &status) != nil {
		status.Message = strings.TrimSpace(string(body))
	}
	if status.Message == "" {
		return fmt.Errorf("the agent answered %s", response.Status)
	}
	return errors.New(status.Message)
}

// call makes a request whose answer is one JSON value.
func call[T any](ctx context.Context, s *Session, method string, target *url.URL, timeout time.Duration) (answer T, err error) {
	ctx, cancel := context.WithCancel(ctx)
	defer cancel()
	body, err := s.open(ctx, method, target, nil, timeout)
	if err != nil {
		return answer, err
	}
	defer body.Close()
	defer time.AfterFunc(timeout, cancel).Stop()
	if err := json.NewDecoder(body).Decode(&answer); err != nil {
		return answer, fmt.Errorf("cannot read the agent's answer: %w", err)
	}
	return answer, nil
}
