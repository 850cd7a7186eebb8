package httpapi_test

import (
	"bytes"
	"context"
	"crypto/tls"
	"encoding/pem"
	"io"
	"log/slog"
	"net"
	"net/http"
	"strings"
	"sync"
	"testing"
	"time"

	"go.uber.org/goleak"
	authenticationv1 "k8s.io/api/authentication/v1"
	authorizationv1 "k8s.io/api/authorization/v1"
	v1 "k8s.io/api/core/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/types"
	"k8s.io/client-go/rest"
	stats "k8s.io/kubelet/pkg/apis/stats/v1alpha1"

	"github.com/vkubelet/vkubelet/httpapi"
	"github.com/vkubelet/vkubelet/provider"
)

func TestMain(m *testing.M) {
	// These belong to the clients, and end on timers of their own.
	goleak.VerifyTestMain(m,
		goleak.IgnoreTopFunction("k8s.io/client-go/tools/remotecommand.(*heartbeat).start"),
		goleak.IgnoreTopFunction("github.com/moby/spdystream.(*Connection).shutdown"))
}

// backend has every optional interface, and does what the test says.
type backend struct {
	provider.Provider
	logs  func(context.Context, provider.ContainerRef, provider.LogOptions, io.Writer) error
	run   func(context.Context, []string, provider.Streams) error
	dial  func(context.Context, types.UID, int32) (io.ReadWriteCloser, error)
	stats func() (*stats.Summary, error)
}

func (b backend) Logs(ctx context.Context, c provider.ContainerRef, opts provider.LogOptions, w io.Writer) error {
	return b.logs(ctx, c, opts, w)
}

func (b backend) Exec(ctx context.Context, _ provider.ContainerRef, command []string, s provider.Streams) error {
	return b.run(ctx, command, s)
}

func (b backend) Attach(ctx context.Context, _ provider.ContainerRef, s provider.Streams) error {
	return b.run(ctx, nil, s)
}

func (b backend) Dial(ctx context.Context, pod types.UID, port int32) (io.ReadWriteCloser, error) {
	return b.dial(ctx, pod, port)
}

func (b backend) Stats(context.Context) (*stats.Summary, error) { return b.stats() }

// onePod holds default/web.
type onePod struct{}

func (onePod) Pods() []*v1.Pod {
	waiting := func(name, reason string) v1.ContainerStatus {
		return v1.ContainerStatus{Name: name, State: v1.ContainerState{Waiting: &v1.ContainerStateWaiting{Reason: reason}}}
	}
	return []*v1.Pod{{
		ObjectMeta: metav1.ObjectMeta{Namespace: "default", Name: "web", UID: "uid-1"},
		Spec: v1.PodSpec{
			InitContainers:      []v1.Container{{Name: "setup"}},
			Containers:          []v1.Container{{Name: "app"}},
			EphemeralContainers: []v1.EphemeralContainer{{EphemeralContainerCommon: v1.EphemeralContainerCommon{Name: "debug"}}},
		},
		Status: v1.PodStatus{
			InitContainerStatuses: []v1.ContainerStatus{waiting("setup", "ImagePullBackOff")},
			ContainerStatuses:     []v1.ContainerStatus{waiting("app", "PodInitializing")},
		},
	}}
}

func (p onePod) Pod(namespace, name string) (*v1.Pod, bool) {
	pod := p.Pods()[0]
	return pod, namespace == pod.Namespace && name == pod.Name
}

// namesAreTokens takes a token for its user's name, which is "admin" or the one "verb:subresource" allowed.
type namesAreTokens struct{}

func (namesAreTokens) Authenticate(r *http.Request) (*authenticationv1.UserInfo, error) {
	name, ok := strings.CutPrefix(r.Header.Get("Authorization"), "Bearer ")
	r.Header.Del("Authorization")
	if len(r.TLS.PeerCertificates) > 0 {
		name, ok = r.TLS.PeerCertificates[0].Subject.CommonName, true
	}
	if !ok {
		return nil, nil
	}
	return &authenticationv1.UserInfo{Username: name}, nil
}

func (namesAreTokens) Authorize(_ context.Context, user *authenticationv1.UserInfo, a authorizationv1.ResourceAttributes) (bool, error) {
	if user.Username == "unlucky" {
		return true, io.ErrUnexpectedEOF
	}
	return a.Resource == "nodes" && a.Name == "node-1" && (user.Username == "admin" || user.Username == a.Verb+":"+a.Subresource), nil
}

type node struct {
	*testing.T
	config *rest.Config
	client *http.Client
	// stop returns once ServeKubelet has.
	stop func()
}

func startNode(t *testing.T, p provider.Provider) *node {
	t.Helper()
	cert, err := httpapi.SelfSigned(t.TempDir(), "node-1", []net.IP{net.IPv4(127, 0, 0, 1)})
	must(t, err)
	listener := listen(t)
	ctx, cancel := context.WithCancel(context.Background())
	served := make(chan error, 1)
	go func() {
		served <- httpapi.ServeKubelet(ctx, listener, httpapi.KubeletOptions{
			NodeName: "node-1", Provider: p, Pods: onePod{},
			Auth:        namesAreTokens{},
			Certificate: func(*tls.ClientHelloInfo) (*tls.Certificate, error) { return cert, nil },
			Health:      &httpapi.Health{},
			Config:      []byte("{}"),
			Log:         slog.New(slog.DiscardHandler),
		})
	}()
	n := &node{T: t, config: &rest.Config{Host: "https://" + listener.Addr().String(), BearerToken: "admin"}}
	n.config.CAData = pem.EncodeToMemory(&pem.Block{Type: "CERTIFICATE", Bytes: cert.Leaf.Raw})
	tlsConfig, err := rest.TLSConfigFor(n.config)
	must(t, err)
	n.client = &http.Client{Transport: &http.Transport{TLSClientConfig: tlsConfig}}
	n.stop = sync.OnceFunc(func() {
		cancel()
		must(t, await(t, served))
	})
	t.Cleanup(func() {
		n.client.CloseIdleConnections()
		n.stop()
	})
	return n
}

func (n *node) open(token, method, path string) *http.Response {
	n.Helper()
	request, err := http.NewRequestWithContext(n.Context(), method, n.config.Host+path, nil)
	must(n.T, err)
	if token != "" {
		request.Header.Set("Authorization", "Bearer "+token)
	}
	response, err := n.client.Do(request)
	must(n.T, err)
	return response
}

// expect returns the body, which must hold text.
func (n *node) expect(token, method, path string, status int, text string) string {
	n.Helper()
	response := n.open(token, method, path)
	defer func() { _ = response.Body.Close() }()
	body, err := io.ReadAll(response.Body)
	must(n.T, err)
	if response.StatusCode != status || !bytes.Contains(body, []byte(text)) {
		n.Errorf("%s %s as %q: got %d %q, want %d with %q", method, path, token, response.StatusCode, body, status, text)
	}
	return string(body)
}

func (n *node) get(path string, status int, text string) string {
	n.Helper()
	return n.expect("admin", http.MethodGet, path, status, text)
}

func listen(t *testing.T) net.Listener {
	t.Helper()
	listener, err := net.Listen("tcp", "127.0.0.1:0")
	must(t, err)
	t.Cleanup(func() { _ = listener.Close() })
	return listener
}

func must(t *testing.T, err error) {
	t.Helper()
	if err != nil {
		t.Fatal(err)
	}
}

func await[T any](t *testing.T, c <-chan T) T {
	t.Helper()
	select {
	case value := <-c:
		return value
	case <-time.After(20 * time.Second):
		t.Fatal("timed out")
		panic("unreachable")
	}
}
