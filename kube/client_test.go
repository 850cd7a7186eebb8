package kube

import (
	"context"
	"errors"
	"io"
	"log/slog"
	"net/http"
	"net/http/httptest"
	"os"
	"path/filepath"
	"strings"
	"sync"
	"sync/atomic"
	"syscall"
	"testing"
	"testing/synctest"
	"time"

	v1 "k8s.io/api/core/v1"
	"k8s.io/client-go/rest"
)

func clientOf(t *testing.T, handler http.HandlerFunc) *Client {
	t.Helper()
	server := httptest.NewServer(handler)
	t.Cleanup(server.Close)
	client, err := NewClient(&Credentials{config: &rest.Config{Host: server.URL}}, ClientOptions{Version: "test", QPS: 100, Burst: 100})
	if err != nil {
		t.Fatal(err)
	}
	return client
}

func TestLateServerIsWaitedFor(t *testing.T) {
	var requests atomic.Int32
	client := clientOf(t, func(w http.ResponseWriter, r *http.Request) {
		switch {
		case requests.Add(1) <= 2:
			w.WriteHeader(http.StatusServiceUnavailable)
		case r.URL.Path == "/version":
			_, _ = io.WriteString(w, `{"gitVersion":"v1.30.2+k3s1"}`)
		default:
			w.WriteHeader(http.StatusNotFound)
		}
	})
	var log strings.Builder
	server, err := client.WaitForServer(t.Context(), "edge", slog.New(slog.NewTextHandler(&log, nil)))
	if err != nil || server.Version.String() != "1.30.2+k3s1" || !server.LocalIP.IsLoopback() {
		t.Fatalf("got %+v, %v", server, err)
	}
	if strings.Count(log.String(), "error=") != 1 || !strings.Contains(log.String(), "msg=waiting for=\"the API server at "+client.URL.String()) {
		t.Errorf("want one line that says what is waited for and why:\n%s", &log)
	}
}

func TestEndedWaitGivesTheLastReason(t *testing.T) {
	ctx, cancel := context.WithCancelCause(t.Context())
	defer cancel(nil)
	errLate := errors.New("too late")
	var requests atomic.Int32
	client := clientOf(t, func(w http.ResponseWriter, _ *http.Request) {
		if requests.Add(1) == 2 {
			cancel(errLate)
		}
		w.WriteHeader(http.StatusUnauthorized)
	})
	_, err := client.WaitForServer(ctx, "edge", slog.New(slog.DiscardHandler))
	if !errors.Is(err, errLate) || !strings.Contains(err.Error(), "does not accept the agent's credentials") {
		t.Errorf("got %v", err)
	}
}

func TestEventFieldPath(t *testing.T) {
	pod := &v1.Pod{Spec: v1.PodSpec{InitContainers: []v1.Container{{Name: "init"}}, Containers: []v1.Container{{Name: "app"}}}}
	for container, want := range map[string]string{"": "", "init": "spec.initContainers{init}", "app": "spec.containers{app}"} {
		if got := fieldPath(pod, container); got != want {
			t.Errorf("%q: got %q, want %q", container, got, want)
		}
	}
}

func TestBadKubeconfigIsNotQuoted(t *testing.T) {
	const contexts = "current-context: c\ncontexts: [{name: c, context: {cluster: c}}]\n"
	const invalid = "kubeconfig is not a valid kubeconfig"
	for rest, want := range map[string]string{
		"users: [{name: a, user: {token: hunter2}}, {name: a, user: {token: hunter2}}]":                          invalid,
		"users: [{name: a, user: {password: *hunter2}}]":                                                         invalid,
		"users: [{name: a, user: {{token: hunter2}}}]":                                                           invalid,
		`clusters: [{name: c, cluster: {server: "https://127.0.0.1", proxy-url: "ftp://me:hunter2@127.0.0.1"}}]`: "proxy-url",
	} {
		path := filepath.Join(t.TempDir(), "kubeconfig")
		if err := os.WriteFile(path, []byte(contexts+rest), 0o600); err != nil {
			t.Fatal(err)
		}
		if _, err := fromKubeconfigs([]string{path}, ""); err == nil || !strings.Contains(err.Error(), want) || strings.Contains(err.Error(), "hunter2") {
			t.Errorf("got %v, want %s and no secret", err, want)
		}
	}
}

func TestUnreadableKubeconfigSaysWhy(t *testing.T) {
	dir := t.TempDir()
	if _, err := fromKubeconfigs([]string{filepath.Join(dir, "missing"), dir}, ""); !errors.Is(err, syscall.EISDIR) {
		t.Errorf("got %v, want the error of reading a directory", err)
	}
}

func TestAPIGroupsShareOneRateLimitThatSparesHeartbeats(t *testing.T) {
	client := clientOf(t, http.NotFound)
	limiter := client.CoreV1().RESTClient().GetRateLimiter()
	if limiter == nil || limiter != client.AuthorizationV1().RESTClient().GetRateLimiter() {
		t.Error("two groups do not share a rate limit")
	}
	if client.Heartbeat.CoordinationV1().RESTClient().GetRateLimiter() != nil {
		t.Error("heartbeats have a rate limit")
	}
}

// slowServer answers each request after a delay, on the fake clock.
type slowServer time.Duration

func (s slowServer) RoundTrip(request *http.Request) (*http.Response, error) {
	select {
	case <-time.After(time.Duration(s)):
		return &http.Response{Body: http.NoBody}, nil
	case <-request.Context().Done():
		return nil, request.Context().Err()
	}
}

func TestHeartbeatsQueueWithoutTimingOut(t *testing.T) {
	const nodes = 1000
	for delay, want := range map[time.Duration]int32{time.Second: nodes, time.Hour: 0} {
		synctest.Test(t, func(t *testing.T) {
			transport, began := newInFlightLimiter(slowServer(delay)), time.Now()
			var answered atomic.Int32
			var requests sync.WaitGroup
			for range nodes {
				requests.Go(func() {
					if response, err := transport.RoundTrip(httptest.NewRequest(http.MethodPut, "/lease", nil)); err == nil {
						answered.Add(1)
						response.Body.Close()
					}
				})
			}
			requests.Wait()
			if took := time.Since(began); answered.Load() != want || took < nodes/maxInFlight*time.Second || took > queueTimeout+heartbeatTimeout {
				t.Errorf("with answers after %s: %d answered in %s, want %d, a few at a time, and none left waiting", delay, answered.Load(), took, want)
			}
		})
	}
}
