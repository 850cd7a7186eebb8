package server

import (
	"context"
	"crypto/tls"
	"fmt"
	"io"
	"log/slog"
	"net"
	"net/netip"
	"os"
	"sync"
	"sync/atomic"
	"testing"
	"time"

	v1 "k8s.io/api/core/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/util/wait"
	"k8s.io/client-go/kubernetes/fake"

	"github.com/vkubelet/vkubelet/kube"
	"github.com/vkubelet/vkubelet/kube/gateway"
	"github.com/vkubelet/vkubelet/kube/gateway/ports"
	"github.com/vkubelet/vkubelet/kube/gateway/services"
	"github.com/vkubelet/vkubelet/provider/tunnel"
)

const (
	patience             = time.Minute
	namespace, clusterIP = gateway.DefaultNamespace, "10.96.0.9"
)

// rig runs a gateway on loopback. The API is a fake, as a real one takes no endpoint there.
type rig struct {
	t        *testing.T
	client   *fake.Clientset
	settings Settings
	server   *Server
	// stop returns what Run did.
	stop func() error
}

// rigs gives each a range of its own, below the ephemeral ports.
var rigs atomic.Int32

func newRig(t *testing.T) *rig {
	t.Parallel()
	spare, err := net.Listen("tcp", "127.0.0.1:0")
	must(t, err)
	defer spare.Close()
	first := 12000 + (int32(os.Getpid()%300)*16+rigs.Add(1))%300*64
	return &rig{t: t, client: fake.NewSimpleClientset(manifestService(clusterIP)), settings: Settings{
		Pod:      services.Pod{Namespace: namespace, Name: "gateway-1", Node: "home", IPs: []netip.Addr{netip.MustParseAddr("127.0.0.1")}},
		LinkPort: int32(spare.Addr().(*net.TCPAddr).Port), MaxConnections: 64,
		KubeletPorts: ports.Range{First: first, Last: first + 50}, PodPorts: ports.Range{First: first + 51, Last: first + 60},
	}}
}

func manifestService(ip string) *v1.Service {
	return &v1.Service{
		ObjectMeta: metav1.ObjectMeta{Namespace: namespace, Name: gateway.Name},
		Spec:       v1.ServiceSpec{ClusterIP: ip, Ports: []v1.ServicePort{{Name: linkPortName, Protocol: v1.ProtocolTCP, Port: 10270}}},
	}
}

func (r *rig) start() {
	r.t.Helper()
	events := kube.NewEvents(r.client.CoreV1())
	r.t.Cleanup(events.Close)
	server, err := New(Options{
		Settings: r.settings, Client: r.client, Leases: r.client.CoordinationV1(), Events: events.GatewayRecorder("home"), Log: slog.New(slog.DiscardHandler),
	})
	must(r.t, err)
	ctx, cancel := context.WithCancel(r.t.Context())
	ended := make(chan error, 1)
	go func() { ended <- server.Run(ctx) }()
	stop := sync.OnceValue(func() error {
		cancel()
		return <-ended
	})
	r.server, r.stop = server, stop
	r.t.Cleanup(func() { _ = stop() })
	r.await("the gateway to serve", server.serving.Load)
}

func (r *rig) await(what string, condition func() bool) {
	r.t.Helper()
	if wait.PollUntilContextTimeout(r.t.Context(), 5*time.Millisecond, patience, true, func(context.Context) (bool, error) { return condition(), nil }) != nil {
		r.t.Fatal("waited in vain for " + what)
	}
}

func (r *rig) service() *v1.Service {
	r.t.Helper()
	service, err := r.client.CoreV1().Services(namespace).Get(r.t.Context(), gateway.Name, metav1.GetOptions{})
	must(r.t, err)
	return service
}

func (r *rig) dial(port int32) (net.Conn, error) {
	conn, err := net.Dial("tcp", fmt.Sprint("127.0.0.1:", port))
	if err != nil {
		return nil, err
	}
	r.t.Cleanup(func() { _ = conn.Close() })
	return conn, conn.SetDeadline(time.Now().Add(patience))
}

// reach returns the name of the node that answers at a kubelet port, and leaves the connection open.
func (r *rig) reach(port int32) (string, error) {
	conn, err := r.dial(port)
	if err != nil {
		return "", err
	}
	return tunnel.Receive[string](conn)
}

func (r *rig) wantReach(port int32, want string) {
	r.t.Helper()
	if got, err := r.reach(port); got != want {
		r.t.Fatalf("port %d leads to %q (%v), want %q", port, got, err, want)
	}
}

// testAgent is the least of an agent: it answers each stream with its node's name.
type testAgent struct {
	rig  *rig
	node *v1.Node
	key  *gateway.Key
}

// newAgent does not register yet.
func (r *rig) newAgent(name string) *testAgent {
	key, err := gateway.NewKey()
	must(r.t, err)
	return &testAgent{r, &v1.Node{ObjectMeta: metav1.ObjectMeta{
		Name: name, Labels: map[string]string{gateway.NodeLabel: "true"}, Annotations: map[string]string{gateway.KeyAnnotation: string(key.Fingerprint)},
	}}, key}
}

func (a *testAgent) register() *testAgent {
	a.rig.t.Helper()
	nodes := a.rig.client.CoreV1().Nodes()
	_, err := nodes.Update(a.rig.t.Context(), a.node, metav1.UpdateOptions{})
	if err != nil {
		_, err = nodes.Create(a.rig.t.Context(), a.node, metav1.CreateOptions{})
	}
	must(a.rig.t, err)
	return a
}

func (a *testAgent) advertise(port int32) *testAgent {
	a.node.Status.Addresses = []v1.NodeAddress{{Type: v1.NodeInternalIP, Address: clusterIP}}
	a.node.Status.DaemonEndpoints.KubeletEndpoint.Port = port
	return a.register()
}

func (a *testAgent) greet(hello gateway.Hello) (net.Conn, gateway.Welcome, error) {
	r := a.rig
	r.t.Helper()
	record, err := gateway.RecordOf(r.service())
	must(r.t, err)
	socket, err := r.dial(record.LinkPort)
	must(r.t, err)
	conn := tls.Client(socket, a.key.ClientConfig(record.Key))
	must(r.t, tunnel.Send(conn, hello))
	welcome, err := tunnel.ReceiveAnswer[gateway.Welcome](conn)
	return conn, welcome, err
}

func (a *testAgent) link(kubeletAPI bool) (*tunnel.Session, int32) {
	r, name := a.rig, a.node.Name
	r.t.Helper()
	before := r.server.links.get(name)
	conn, welcome, err := a.greet(gateway.Hello{Node: name, KubeletAPI: kubeletAPI})
	must(r.t, err)
	must(r.t, conn.SetDeadline(time.Time{}))
	session := tunnel.Client(conn, tunnel.NewBudget(0))
	go func() {
		_ = tunnel.Serve(session, func(_ context.Context, _ gateway.Request, call tunnel.Call) {
			stream := call.Accept()
			_ = tunnel.Send(stream, name)
			_, _ = io.Copy(io.Discard, stream)
		})
	}()
	r.await("the link to be in use", func() bool { return r.server.links.get(name) != before })
	return session, welcome.KubeletPort
}

func (r *rig) awaitEnd(session *tunnel.Session) {
	r.t.Helper()
	r.await("the link to be cut", func() bool { return session.Context().Err() != nil })
}

func must(t *testing.T, err error) {
	t.Helper()
	if err != nil {
		t.Fatal(err)
	}
}
