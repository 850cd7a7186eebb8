package link

import (
	"context"
	"crypto/tls"
	"io"
	"log/slog"
	"net"
	"net/netip"
	"slices"
	"strings"
	"sync"
	"testing"
	"time"

	v1 "k8s.io/api/core/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/types"

	"github.com/vkubelet/vkubelet/kube/gateway"
	"github.com/vkubelet/vkubelet/provider"
	"github.com/vkubelet/vkubelet/provider/tunnel"
)

// rig runs the link of the Node "edge" against a gateway that the test plays.
type rig struct {
	t        *testing.T
	listener net.Listener
	key      *gateway.Key
	group    *Group

	advertised chan netip.AddrPort
	warnings   chan string
}

func must[T any](value T, err error) T {
	if err != nil {
		panic(err)
	}
	return value
}

func next[T any](t *testing.T, from <-chan T) (value T) {
	t.Helper()
	select {
	case value = <-from:
	case <-time.After(time.Minute):
		t.Fatalf("no %T came", value)
	}
	return value
}

func wantError(t *testing.T, err error, part string) {
	t.Helper()
	if err == nil || !strings.Contains(err.Error(), part) {
		t.Errorf("got the error %v, want one with %q", err, part)
	}
}

func newRig(t *testing.T, p provider.Provider, pods ...*v1.Pod) *rig {
	t.Parallel()
	r := &rig{t: t, listener: must(net.Listen("tcp", "127.0.0.1:0")), advertised: make(chan netip.AddrPort, 100), warnings: make(chan string, 100)}
	r.group = NewGroup(Options{
		Settings: Settings{Namespace: gateway.DefaultNamespace, Address: r.listener.Addr().String()},
		Key:      must(gateway.NewKey()), KubeletAPI: true, Pods: podList(pods),
		Nodes: []Node{{
			Name: "edge", Log: slog.New(slog.DiscardHandler),
			Advertise: func(at netip.AddrPort) { r.advertised <- at },
			Event: func(eventType, _, message string) {
				if eventType == v1.EventTypeWarning {
					r.warnings <- message
				}
			},
		}},
	})
	r.group.Registered("edge")
	var running sync.WaitGroup
	running.Go(func() {
		if err := r.group.Run(t.Context(), p); err != nil {
			t.Error(err)
		}
	})
	context.AfterFunc(t.Context(), func() { _ = r.listener.Close() })
	t.Cleanup(running.Wait)
	return r
}

// publish starts a new gateway.
func (r *rig) publish(node, address string) {
	r.key = must(gateway.NewKey())
	record := gateway.Record{Pod: "gw", Node: node, Key: r.key.Fingerprint, Address: netip.MustParseAddr(address)}
	r.group.ServiceChanged(nil, &v1.Service{ObjectMeta: metav1.ObjectMeta{
		Namespace: gateway.DefaultNamespace, Name: gateway.Name, Annotations: map[string]string{gateway.RecordAnnotation: record.String()},
	}})
}

// accept passes over the connections that were meant for an earlier gateway.
func (r *rig) accept() *tls.Conn {
	_ = r.listener.(*net.TCPListener).SetDeadline(time.Now().Add(time.Minute))
	for {
		conn := tls.Server(must(r.listener.Accept()), r.key.ServerConfig())
		r.t.Cleanup(func() { _ = conn.Close() })
		if _, err := tunnel.Receive[gateway.Hello](conn); err == nil {
			return conn
		}
	}
}

func (r *rig) welcome(port int32) *tunnel.Session {
	conn := r.accept()
	if err := tunnel.SendAnswer(conn, gateway.Welcome{KubeletPort: port}, nil); err != nil {
		r.t.Fatal(err)
	}
	return tunnel.Server(conn, tunnel.NewBudget(0))
}

func (r *rig) wantAdvertised(want string) {
	r.t.Helper()
	at, _ := netip.ParseAddrPort(want)
	if got := next(r.t, r.advertised); got != at {
		r.t.Errorf("the Node advertises %v, want %q", got, want)
	}
}

func (r *rig) wantWarning(part string) {
	r.t.Helper()
	if got := next(r.t, r.warnings); !strings.Contains(got, part) {
		r.t.Errorf("got the warning %q, want one with %q", got, part)
	}
}

type podList []*v1.Pod

func (l podList) Pods() []*v1.Pod { return l }

func (l podList) ClusterPod(uid types.UID) (*v1.Pod, bool) {
	if i := slices.IndexFunc(l, func(pod *v1.Pod) bool { return pod.UID == uid }); i >= 0 {
		return l[i], true
	}
	return nil, false
}

func runningPod(namespace string, uid types.UID) *v1.Pod {
	return &v1.Pod{
		ObjectMeta: metav1.ObjectMeta{Namespace: namespace, Name: string(uid), UID: uid},
		Spec:       v1.PodSpec{NodeName: "edge"}, Status: v1.PodStatus{Phase: v1.PodRunning},
	}
}

// answering returns a connection that sends the text, and ends.
func answering(text string) io.ReadWriteCloser {
	near, far := net.Pipe()
	go func() {
		defer far.Close()
		_, _ = io.WriteString(far, text)
	}()
	return near
}
