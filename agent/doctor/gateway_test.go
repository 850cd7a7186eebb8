package doctor

import (
	"encoding/json"
	"errors"
	"fmt"
	"io"
	"net/http"
	"net/http/httptest"
	"net/netip"
	"slices"
	"strings"
	"testing"

	authorizationv1 "k8s.io/api/authorization/v1"
	v1 "k8s.io/api/core/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/client-go/kubernetes/scheme"

	"github.com/vkubelet/vkubelet/agent/config"
	"github.com/vkubelet/vkubelet/kube/gateway"
	"github.com/vkubelet/vkubelet/provider"
)

const gatewayIP, hostIP = "192.0.2.10", "198.51.100.7"

func wantNone(t *testing.T, what string, found findings) {
	t.Helper()
	if len(found) > 0 {
		t.Errorf("%s: got %+v, want nothing", what, found)
	}
}

func endpointBehindGateway() kubeletEndpoint {
	return kubeletEndpoint{GatewayNamespace: gateway.DefaultNamespace, ClientCA: []byte("some"), Node: &v1.Node{
		ObjectMeta: metav1.ObjectMeta{Name: "edge", Annotations: map[string]string{gateway.KeyAnnotation: "sha256:00", gateway.AddressAnnotation: gatewayIP}},
		Status: v1.NodeStatus{
			Addresses:       []v1.NodeAddress{{Type: v1.NodeInternalIP, Address: gatewayIP}, {Type: v1.NodeInternalIP, Address: hostIP}},
			DaemonEndpoints: v1.NodeDaemonEndpoints{KubeletEndpoint: v1.DaemonEndpoint{Port: 11000}},
		},
	}}
}

func probeWith(welcome gateway.Welcome, err error) gatewayProbe {
	return gatewayProbe{gateway.Record{Pod: "gateway-1", Node: "home", Key: "sha256:11", Address: netip.MustParseAddr(gatewayIP)}, welcome, err}
}

// serveVersion is an API server that leaves all but its version to handler.
func serveVersion(t *testing.T, version string, handler http.HandlerFunc) *apiServer {
	t.Helper()
	cluster, _ := connectWithToken(t, serve(t, func(w http.ResponseWriter, r *http.Request) {
		w.Header().Set("Content-Type", "application/json")
		if r.URL.Path == "/version" {
			fmt.Fprintf(w, `{"gitVersion":%q}`, version)
			return
		}
		handler(w, r)
	}), "")
	return cluster
}

func TestTheGatewayItself(t *testing.T) {
	absent := gatewayProbe{err: fmt.Errorf("not installed: %w", provider.Fix("apply it"))}
	want(t, "FAIL gateway", "not installed [fix: apply it]", absent.judge(nil)...)
	want(t, "FAIL gateway", gateway.ErrWrongGateway.Error(), probeWith(gateway.Welcome{}, gateway.ErrWrongGateway).judge(nil)...)
	want(t, "FAIL gateway", "needs the gateway itself", probeWith(gateway.Welcome{}, nil).judge([]string{"edge", "home"})...)
	want(t, "ok gateway", "with the key", probeWith(gateway.Welcome{}, nil).judge([]string{"edge"})...)
}

func TestTheNodesLink(t *testing.T) {
	for _, c := range []struct {
		welcome             gateway.Welcome
		wantsPort, callable bool
		level, part         string
	}{
		{gateway.Welcome{Linked: true, KubeletPort: 11000}, true, true, "ok", gatewayIP + ":11000"},
		{gateway.Welcome{Linked: true, KubeletPort: 11001}, true, false, "FAIL", "not the gateway's " + gatewayIP + ":11001"},
		{gateway.Welcome{Linked: true}, true, false, "FAIL", "VKUBELET_GATEWAY_KUBELET_PORTS"},
		{gateway.Welcome{Linked: true}, false, true, "ok", "direct path"},
		{gateway.Welcome{KubeletPort: 11000}, true, false, "FAIL", "no link from edge"},
		{gateway.Welcome{}, false, true, "FAIL", "no link from edge"},
	} {
		callable, found := probeWith(c.welcome, nil).judgeLink(endpointBehindGateway(), c.wantsPort)
		want(t, c.level, c.part, found)
		if callable != c.callable {
			t.Errorf("%+v: callable is %t", c, callable)
		}
	}
	_, found := probeWith(gateway.Welcome{}, nil).judgeLink(endpointAt(hostIP), true)
	want(t, "FAIL", "restart it with VKUBELET_GATEWAY=true", found)
	want(t, "warn", "these settings do not", judgeUnexpectedLink(endpointBehindGateway().Node)...)
	wantNone(t, "a node with no link", judgeUnexpectedLink(endpointAt(hostIP).Node))
}

func TestRightsToPortForward(t *testing.T) {
	judge := func(settings config.Config, pods string, namespaces ...string) findings {
		settings.GatewayNamespace = gateway.DefaultNamespace
		return serveVersion(t, "v1.34.3", func(w http.ResponseWriter, r *http.Request) {
			if r.Method == http.MethodGet {
				fmt.Fprintf(w, `{"items":[%s]}`, pods)
				return
			}
			var review authorizationv1.SelfSubjectAccessReview
			body, readErr := io.ReadAll(r.Body)
			if _, _, err := scheme.Codecs.UniversalDeserializer().Decode(body, nil, &review); err != nil {
				t.Error(errors.Join(readErr, err))
				return
			}
			review.Status.Allowed = slices.Contains(namespaces, review.Spec.ResourceAttributes.Namespace)
			_ = json.NewEncoder(w).Encode(review)
		}).judgePortForward(t.Context(), identity{Username: "system:node:edge"}, &settings)
	}
	found := judge(config.Config{}, "", gateway.DefaultNamespace)
	want(t, "ok permission", "pods/portforward in vkubelet-gateway", found...)
	wantNone(t, "the manifest's rights", found[1:])
	want(t, "FAIL permission", "-n vkubelet-gateway --verb=get,create --resource=pods/portforward", judge(config.Config{}, "")...)
	wantNone(t, "a direct URL", judge(config.Config{GatewayURL: "https://gateway.invalid"}, ""))
	want(t, "warn permission", "every namespace", judge(config.Config{}, "", gateway.DefaultNamespace, "")...)
	want(t, "warn permission", "the namespace shop", judge(config.Config{Namespace: "shop"}, "", gateway.DefaultNamespace, "shop")...)
	want(t, "warn permission", "vkubelet-gateway/db", judge(config.Config{}, `{"metadata":{"namespace":"vkubelet-gateway","name":"db"}}`, gateway.DefaultNamespace)...)
}

func TestAFailedCallsFixDependsOnTheWay(t *testing.T) {
	timeout := errors.New("dial tcp: i/o timeout")
	found := explainCall(endpointBehindGateway(), nil, timeout)
	want(t, "FAIL", "VKUBELET_GATEWAY_ADDRESS", found)
	if strings.Contains(found.Advice[0], "open the port") {
		t.Errorf("a node behind the gateway is told: %s", found.Advice)
	}
	want(t, "FAIL", "--egress-selector-mode", explainCall(endpointBehindGateway(), nil, errors.New("code 502")))

	direct := endpointAt(hostIP)
	want(t, "FAIL", "VKUBELET_GATEWAY=true", explainCall(direct, nil, timeout))
	direct.GatewayNamespace = gateway.DefaultNamespace
	want(t, "FAIL", "unset VKUBELET_GATEWAY_KUBELET_API", explainCall(direct, nil, timeout))
}

func TestObstaclesBehindTheGateway(t *testing.T) {
	obstacles := func(version, clusterIP string) findings {
		return serveVersion(t, version, func(w http.ResponseWriter, _ *http.Request) {
			fmt.Fprintf(w, `{"items":[{"spec":{"clusterIPs":[%q]}}]}`, clusterIP)
		}).obstacles(t.Context(), endpointBehindGateway())
	}
	want(t, "warn logs and exec", "VKUBELET_GATEWAY_ADDRESS", obstacles("v1.34.3-eks-1234567", gatewayIP)...)
	want(t, "warn logs and exec", "--egress-selector-mode", obstacles("v1.34.3+k3s1", gatewayIP)...)
	wantNone(t, "an address of the gateway's own", obstacles("v1.34.3-eks-1234567", "192.0.2.11"))
	wantNone(t, "a control plane of one's own", obstacles("v1.34.3", gatewayIP))
}

func TestTheServedCertificateIsReadOnThisHost(t *testing.T) {
	server := httptest.NewTLSServer(http.NotFoundHandler())
	defer server.Close()
	e := endpointBehindGateway()
	own := server.Listener.Addr().String()
	e.Node.Annotations[gateway.DirectAnnotation] = own
	found := dialKubeletAPI(t.Context(), e)
	want(t, "ok kubelet API", own, found...)
	want(t, "warn serving certificate", "does not name the gateway's address "+gatewayIP, found...)
	server.Close()
	want(t, "skip serving certificate", "own address", dialKubeletAPI(t.Context(), e)...)
}

func TestPodsOfAHostBehindTheGateway(t *testing.T) {
	c := &config.Config{GatewayKubeletAPI: true}
	wantNone(t, "a remote provider", judgeHostPods(c))
	c.Kind.Capabilities.HostLocal = true
	want(t, "warn pod addresses", "VKUBELET_GATEWAY_HOST_PODS=true", judgeHostPods(c)...)
	c.GatewayKubeletAPI = false
	wantNone(t, "a host that the API server reaches", judgeHostPods(c))

	node := endpointBehindGateway().Node
	owners := []metav1.OwnerReference{{Kind: "DaemonSet", Controller: new(true)}}
	pods := []v1.Pod{{ObjectMeta: metav1.ObjectMeta{Namespace: "kube-system", Name: "network", OwnerReferences: owners}}}
	wantNone(t, "a pod with a network of its own", judgeAddOns(node, pods))
	pods[0].Spec.HostNetwork = true
	want(t, "warn node address", "kube-system/network fix: give them status.hostIP ("+hostIP+")", judgeAddOns(node, pods)...)
}
