package gateway

import (
	"context"
	"crypto/tls"
	"errors"
	"fmt"
	"net"
	"net/http"
	"os/exec"
	"strings"
	"testing"
	"time"

	v1 "k8s.io/api/core/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/client-go/tools/portforward"
	"k8s.io/client-go/transport/spdy"
	"k8s.io/streaming/pkg/httpstream"

	"github.com/vkubelet/vkubelet/e2e/controlplane"
	"github.com/vkubelet/vkubelet/e2e/expect"
	"github.com/vkubelet/vkubelet/e2e/gatewaysite"
	"github.com/vkubelet/vkubelet/e2e/harness"
	"github.com/vkubelet/vkubelet/kube/gateway"
	"github.com/vkubelet/vkubelet/provider/tunnel"
)

// asNode is kubectl with the credentials of a node.
func asNode(n *harness.Node, args ...string) *exec.Cmd {
	return n.Command(append([]string{"--kubeconfig=" + n.Kubeconfig()}, args...)...)
}

// forwardToGateway returns the local end of a node's port-forward to the gateway's pod.
func forwardToGateway(n *harness.Node, record gateway.Record, port int32) string {
	n.T.Helper()
	ready, failed := make(chan struct{}), make(chan error, 1)
	forwarder, err := portforward.NewOnAddressesForStreaming(podDialer(n, gateway.DefaultNamespace, record.Pod),
		[]string{"127.0.0.1"}, []string{fmt.Sprint(":", port)}, n.T.Context().Done(), ready, nil, nil)
	expect.NoError(n.T, err)
	go func() { failed <- forwarder.ForwardPorts() }()
	select {
	case <-ready:
	case err := <-failed:
		n.T.Fatal(err)
	}
	ports, err := forwarder.GetPorts()
	expect.NoError(n.T, err)
	return hostPort("127.0.0.1", int32(ports[0].Local))
}

// greet sends a Hello through such a port-forward.
func greet(n *harness.Node, record gateway.Record, key *gateway.Key, name string) (net.Conn, error) {
	n.T.Helper()
	conn, err := tls.Dial("tcp", forwardToGateway(n, record, record.LinkPort), key.ClientConfig(record.Key))
	expect.NoError(n.T, err)
	n.T.Cleanup(func() { _ = conn.Close() })
	expect.NoError(n.T, conn.SetDeadline(time.Now().Add(expect.Patience)))
	expect.NoError(n.T, tunnel.Send(conn, gateway.Hello{Node: name}))
	_, err = tunnel.ReceiveAnswer[gateway.Welcome](conn)
	return conn, err
}

func expectRefusal(t *testing.T, what string, err error) {
	t.Helper()
	if _, refused := errors.AsType[*tunnel.Refusal](err); !refused {
		t.Errorf("%s is not refused: %v", what, err)
	}
	t.Logf("%s: %v", what, err)
}

func TestNodeSpeaksOnlyForItself(t *testing.T) {
	long(t)
	t.Parallel()
	n := startShop(t)
	web, service := n.serveWeb()
	n.export(service.Name, "true")
	record, _ := servingGateway(t)

	// The test plays the agent of another node.
	other := harness.NewNode(t)
	key, err := gateway.NewKey()
	expect.NoError(t, err)
	_, err = n.Admin.CoreV1().Nodes().Create(t.Context(), &v1.Node{ObjectMeta: metav1.ObjectMeta{
		Name:   other.Name,
		Labels: map[string]string{gateway.NodeLabel: "true"}, Annotations: map[string]string{gateway.KeyAnnotation: string(key.Fingerprint)},
	}}, metav1.CreateOptions{})
	expect.NoError(t, err)
	own := n.Pod("own", gatewaysite.Idle)
	own.Spec.NodeName, own.Spec.TerminationGracePeriodSeconds = other.Name, new(int64(0))
	own = n.Create(own)

	_, err = greet(other, record, key, n.Name)
	expectRefusal(t, "a link in another's name", err)
	result := harness.Execute(t, asNode(other, "patch", "node", n.Name, "--patch",
		fmt.Sprintf(`{"metadata": {"annotations": {%q: %q}}}`, gateway.KeyAnnotation, key.Fingerprint)))
	expect.Contains(t, "a change of another's key", result.Stderr, "Forbidden")

	conn, err := greet(other, record, key, other.Name)
	expect.NoError(t, err)
	session := tunnel.Client(conn, tunnel.NewBudget(1<<20))
	defer session.Close()
	dial := func(ctx context.Context, pod *v1.Pod) error {
		stream, err := tunnel.Open(ctx, session, gateway.Request{Target: gateway.ServicePort, Pod: pod.UID, Namespace: n.Name, Service: service.Name, Port: 80})
		if err == nil {
			stream.Abort()
		}
		return err
	}
	expect.Eventually(t, "a stream for its own pod", func(ctx context.Context) error { return dial(ctx, own) })
	expectRefusal(t, "a stream for another's pod", dial(t.Context(), web))
	awaitAnswers(t, service.Spec.ClusterIP, "web")
}

func TestNodesPortForwardOnlyToTheLink(t *testing.T) {
	t.Parallel()
	n := startShop(t)
	web, service := n.serveWeb()
	record, gatewayPod := servingGateway(t)
	other := harness.NewNode(t)

	for what, port := range map[string]int32{"another's kubelet API": kubeletPort(n.Object()), "another's pod": n.podPorts(service)[0]} {
		expect.Equal(t, "the gateway listens for "+what, connects(t, "", gatewayPod.Status.PodIP, port), true)
		// The kubelet API would answer plain HTTP with a 400.
		response, err := (&http.Client{Timeout: expect.Patience}).Get("http://" + forwardToGateway(other, record, port))
		if err == nil {
			_ = response.Body.Close()
			t.Errorf("a port-forward reaches %s: %s", what, response.Status)
		}
	}
	key, err := gateway.NewKey()
	expect.NoError(t, err)
	_, err = greet(other, record, key, n.Name)
	expectRefusal(t, "a link with an unknown key", err)

	_, _, err = podDialer(other, web.Namespace, web.Name).Dial(portforward.PortForwardProtocolV1Name)
	if !strings.Contains(fmt.Sprint(err), "forbidden") {
		t.Errorf("a port-forward to another pod is not forbidden: %v", err)
	}
}

// podDialer makes port-forwards with a node's credentials. kubectl would first read the pod, which a node may not.
func podDialer(n *harness.Node, namespace, pod string) httpstream.Dialer {
	n.T.Helper()
	config, err := n.Cluster.Config(controlplane.Node(n.Name))
	expect.NoError(n.T, err)
	transport, upgrader, err := spdy.RoundTripperFor(config)
	expect.NoError(n.T, err)
	url := n.Admin.CoreV1().RESTClient().Post().Namespace(namespace).Resource("pods").Name(pod).SubResource("portforward").URL()
	return spdy.NewDialerForStreaming(upgrader, &http.Client{Transport: transport}, http.MethodPost, url)
}
