package link

import (
	"context"
	"crypto/tls"
	"errors"
	"fmt"
	"io"
	"net"
	"net/http"
	"net/http/httptest"
	"strings"
	"testing"
	"testing/synctest"

	v1 "k8s.io/api/core/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/types"

	"github.com/vkubelet/vkubelet/kube"
	"github.com/vkubelet/vkubelet/kube/gateway"
	"github.com/vkubelet/vkubelet/provider"
	"github.com/vkubelet/vkubelet/provider/tunnel"
)

func TestLinkFollowsTheGatewayAndTheNode(t *testing.T) {
	r := newRig(t, nil)
	r.publish("home", "192.0.2.1")
	session := r.welcome(11000)
	r.wantAdvertised("192.0.2.1:11000")

	_ = session.Close()
	session = r.welcome(11001)
	r.wantAdvertised("192.0.2.1:11001")

	r.publish("home", "192.0.2.2")
	next(t, session.Context().Done())
	session = r.welcome(11001)
	r.wantAdvertised("192.0.2.2:11001")

	r.group.Registered("edge")
	next(t, session.Context().Done())
	r.welcome(0)
	r.wantAdvertised("")
	r.wantWarning("VKUBELET_GATEWAY_KUBELET_PORTS")
}

func TestNodeWithTheGatewayOnItAdvertisesItsDirectPath(t *testing.T) {
	r := newRig(t, nil)
	r.publish("edge", "192.0.2.1")
	r.wantAdvertised("")
	r.wantWarning("the gateway runs on this node")
}

func TestNodeGivesUpTheAddressOfAGatewayThatWasRemoved(t *testing.T) {
	r := newRig(t, nil)
	r.publish("home", "192.0.2.1")
	session := r.welcome(11000)
	r.wantAdvertised("192.0.2.1:11000")
	r.group.ServiceChanged(&v1.Service{ObjectMeta: metav1.ObjectMeta{Namespace: gateway.DefaultNamespace, Name: gateway.Name}}, nil)
	_ = session.Close()
	r.wantAdvertised("")
}

func TestEachCauseIsReportedOnce(t *testing.T) {
	r := newRig(t, nil)
	r.wantWarning("apply deploy/kubernetes/gateway.yaml")

	l := newLink(r.group, r.group.opts.Nodes[0])
	for _, cause := range []string{"port 40001 is reset", "port 40002 is reset", "refused"} {
		l.reportFailure(errors.New(cause))
	}
	r.wantWarning("40001")
	r.wantWarning("refused")
}

func TestRefusalIsReportedAndLeavesTheNodeAsItIs(t *testing.T) {
	r := newRig(t, nil)
	r.publish("home", "192.0.2.1")
	go func() {
		for conn, err := r.listener.Accept(); err == nil; conn, err = r.listener.Accept() {
			secured := tls.Server(conn, r.key.ServerConfig())
			if hello, err := tunnel.Receive[gateway.Hello](secured); err == nil {
				_ = tunnel.SendAnswer(secured, gateway.Welcome{}, fmt.Errorf("not %s with %s", hello.Node, gateway.PeerKey(secured.ConnectionState())))
			}
			_ = secured.Close()
		}
	}()
	r.wantWarning("the gateway refuses the link: not edge with " + string(r.group.opts.Key.Fingerprint))
	if len(r.advertised) > 0 {
		t.Errorf("the Node advertises %v", <-r.advertised)
	}
}

func TestForbiddenPortForwardNamesTheRight(t *testing.T) {
	api := httptest.NewServer(http.HandlerFunc(func(w http.ResponseWriter, r *http.Request) {
		w.Header().Set("Content-Type", "application/json")
		w.WriteHeader(http.StatusForbidden)
		fmt.Fprintf(w, `{"kind":"Status","apiVersion":"v1","status":"Failure","reason":"Forbidden","code":403,"message":"%s is forbidden: no"}`, r.URL.Path)
	}))
	defer api.Close()
	client := must(kube.NewClient(must(kube.Cluster{Server: api.URL}.WithToken("")), kube.ClientOptions{}))
	_, _, err := dialer{Settings{Namespace: "gate"}, client, must(gateway.NewKey())}.dial(t.Context(), gateway.Record{Pod: "gw"}, gateway.Hello{})
	wantError(t, err, "/api/v1/namespaces/gate/pods/gw/portforward is forbidden")
	wantError(t, err, "needs get and create on pods/portforward in the namespace gate")
}

func TestKubeletStreamsAreConnectionsOfAServer(t *testing.T) {
	r := newRig(t, nil)
	r.publish("home", "192.0.2.1")
	session := r.welcome(11000)
	server := httptest.NewUnstartedServer(http.HandlerFunc(func(w http.ResponseWriter, _ *http.Request) {
		// Taking the connection over interrupts the server's own read with a deadline, which TLS must survive.
		conn, buffer, _ := http.NewResponseController(w).Hijack()
		defer conn.Close()
		_, _ = io.WriteString(conn, "HTTP/1.1 101 Switching Protocols\r\nConnection: Upgrade\r\nUpgrade: echo\r\n\r\n")
		line, _ := buffer.ReadString('\n')
		_, _ = io.WriteString(conn, line)
	}))
	_ = server.Listener.Close()
	server.Listener = r.group.KubeletAPI()
	server.StartTLS()
	defer server.Close()

	transport := server.Client().Transport.(*http.Transport).Clone()
	transport.DialContext = func(ctx context.Context, _, _ string) (net.Conn, error) {
		return tunnel.Open(ctx, session, gateway.Request{Target: gateway.KubeletAPI})
	}
	response, err := transport.RoundTrip(must(http.NewRequest(http.MethodGet, "https://127.0.0.1/", nil)))
	if err != nil {
		t.Fatal(err)
	}
	defer response.Body.Close()
	must(io.WriteString(response.Body.(io.Writer), "ping\n"))
	if echo, err := io.ReadAll(response.Body); string(echo) != "ping\n" || err != nil {
		t.Errorf("got %q, %v", echo, err)
	}
}

type loopbackDialer struct{ provider.Provider }

func (loopbackDialer) Dial(_ context.Context, pod types.UID, port int32) (io.ReadWriteCloser, error) {
	return answering(fmt.Sprint("loopback of ", pod, " ", port)), nil
}

type serviceDialer struct{ loopbackDialer }

func (serviceDialer) DialPod(_ context.Context, pod types.UID, port int32) (io.ReadWriteCloser, error) {
	return answering(fmt.Sprint("address of ", pod, " ", port)), nil
}

func TestGatewayReachesOnlyTheNodesUnroutedPods(t *testing.T) {
	routed, mirror, foreign, ended := runningPod("a", "routed"), runningPod("a", "mirror"), runningPod("a", "foreign"), runningPod("a", "ended")
	routed.Status.PodIP = "192.0.2.9"
	mirror.Annotations = map[string]string{v1.MirrorPodAnnotationKey: "x"}
	foreign.Spec.NodeName = "other"
	ended.Status.Phase = v1.PodSucceeded
	for want, p := range map[string]provider.Provider{"loopback of web 80": loopbackDialer{}, "address of web 80": serviceDialer{}} {
		t.Run(want, func(t *testing.T) {
			r := newRig(t, p, runningPod("a", "web"), routed, mirror, foreign, ended)
			r.publish("home", "192.0.2.1")
			session := r.welcome(11000)
			for request, refusal := range map[gateway.Request]string{
				{Target: gateway.PodPort, Pod: "routed", Port: 80}:  "an address of its own",
				{Target: gateway.PodPort, Pod: "mirror", Port: 80}:  "no such pod",
				{Target: gateway.PodPort, Pod: "foreign", Port: 80}: "no such pod",
				{Target: gateway.PodPort, Pod: "unknown", Port: 80}: "no such pod",
				{Target: gateway.PodPort, Pod: "ended", Port: 80}:   "not running",
				{Target: gateway.PodPort, Pod: "web", Port: 65616}:  "not a port",
				{Target: "future"}: "serves no streams",
			} {
				_, err := tunnel.Open(t.Context(), session, request)
				wantError(t, err, refusal)
			}
			stream := must(tunnel.Open(t.Context(), session, gateway.Request{Target: gateway.PodPort, Pod: "web", Port: 80}))
			if got, err := io.ReadAll(stream); string(got) != want || err != nil {
				t.Errorf("got %q, %v", got, err)
			}
		})
	}
}

func TestDialOfAPodHasADeadline(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		l := NewGroup(Options{Nodes: []Node{{Name: "edge"}}, Pods: podList{runningPod("a", "web")}}).links["edge"]
		hang := func(ctx context.Context, _ types.UID, _ int32) (io.ReadWriteCloser, error) {
			<-ctx.Done()
			return nil, ctx.Err()
		}
		err := l.handle(t.Context(), hang, gateway.Request{Target: gateway.PodPort, Pod: "web", Port: 80}, tunnel.Call{})
		if !errors.Is(err, errSilent) || !strings.Contains(err.Error(), "port 80") {
			t.Errorf("got %v", err)
		}
	})
}
