package doctor

import (
	"context"
	"encoding/base64"
	"errors"
	"fmt"
	"net"
	"net/http"
	"net/http/httptest"
	"net/url"
	"os"
	"path/filepath"
	"strings"
	"testing"
	"time"

	v1 "k8s.io/api/core/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	certutil "k8s.io/client-go/util/cert"

	"github.com/vkubelet/vkubelet/kube"
)

// want fails unless one finding, written out with its advice, starts with start and holds part.
func want(t *testing.T, start, part string, found ...finding) {
	t.Helper()
	for _, f := range found {
		if text := fmt.Sprintf("%s %s: %s %s", f.Level, f.Check, f.Detail, f.Advice); strings.HasPrefix(text, start) && strings.Contains(text, part) {
			return
		}
	}
	t.Errorf("no %q with %q in %+v", start, part, found)
}

func serve(t *testing.T, handler http.HandlerFunc) kube.Cluster {
	t.Helper()
	server := httptest.NewTLSServer(handler)
	t.Cleanup(server.Close)
	ca, err := certutil.EncodeCertificates(server.Certificate())
	if err != nil {
		t.Fatal(err)
	}
	return kube.Cluster{Server: server.URL, CA: ca}
}

func connectWithToken(t *testing.T, cluster kube.Cluster, token string) (*apiServer, findings) {
	t.Helper()
	creds, err := cluster.WithToken(token)
	if err != nil {
		t.Fatal(err)
	}
	return connect(t.Context(), creds, kube.ClientOptions{})
}

func TestConnect(t *testing.T) {
	config := serve(t, func(w http.ResponseWriter, _ *http.Request) {
		w.Header().Set("Date", time.Now().Add(time.Hour).UTC().Format(http.TimeFormat))
		fmt.Fprint(w, `{"gitVersion":"v1.34.3"}`)
	})
	_, found := connectWithToken(t, config, "")
	want(t, "FAIL clock", "behind", found...)

	config.ServerName = "another.invalid"
	_, found = connectWithToken(t, config, "")
	want(t, "FAIL TLS", "certSANs", found...)

	_, found = connectWithToken(t, serve(t, http.NotFound), "")
	want(t, "FAIL API server", "not that of Kubernetes", found...)

	unknown := &net.OpError{Op: "dial", Err: &net.DNSError{Name: "api.invalid", Err: "no such host"}}
	want(t, "FAIL API server", "api.invalid does not resolve", explainUnreachable(&url.URL{}, unknown)...)
}

func TestExpiryOfAToken(t *testing.T) {
	server := serve(t, func(w http.ResponseWriter, _ *http.Request) { w.WriteHeader(http.StatusUnauthorized) })
	expiry := func(token string) finding {
		cluster, _ := connectWithToken(t, server, token)
		return judgeExpiry(cluster.client.Credentials, cluster, "renew")
	}
	for left, outcome := range map[time.Duration]level{-time.Minute: levelFail, time.Minute: levelWarn, time.Hour: levelOK} {
		claims := fmt.Appendf(nil, `{"iat":%d,"exp":%d}`, time.Now().Add(-time.Hour).Unix(), time.Now().Add(left).Unix())
		want(t, string(outcome), "the token", expiry("a."+base64.RawURLEncoding.EncodeToString(claims)+".c"))
	}
	want(t, "skip", "do not say", expiry("opaque"))
}

func endpointAt(ip string) kubeletEndpoint {
	return kubeletEndpoint{Node: &v1.Node{ObjectMeta: metav1.ObjectMeta{Name: "edge"}, Status: v1.NodeStatus{
		Addresses: []v1.NodeAddress{{Type: v1.NodeInternalIP, Address: ip}, {Type: v1.NodeHostName, Address: "edge.invalid"}},
	}}}
}

// The answers are those of API servers that a test on loopback cannot set up.
func TestEachFailedCallGetsItsFix(t *testing.T) {
	for _, answer := range []struct {
		code              int
		body, level, part string
	}{
		{200, "ok", "ok", "reaches the node"},
		{503, `{"message":"error trying to reach service: tls: failed to verify certificate: x509: certificate signed by unknown authority"}`, "FAIL", "--kubelet-certificate-authority"},
		{503, `{"message":"error trying to reach service: proxy error from 127.0.0.1:6443 while dialing 192.0.2.1:10250, code 502: 502 Bad Gateway"}`, "FAIL", "--egress-selector-mode"},
		{503, `{"message":"error trying to reach service: dial tcp 192.0.2.1:10250: i/o timeout"}`, "FAIL", "VKUBELET_NODE_IP"},
		{400, `{"message":"lookup edge on 192.0.2.53:53: no such host"}`, "FAIL", "--kubelet-preferred-address-types"},
		{401, "Unauthorized", "FAIL", "APISERVER_CA_CERT_LOCATION"},
		{403, "Forbidden (user=apiserver, verb=get, resource=nodes)", "FAIL", "system:kubelet-api-admin"},
		{403, `{"message":"nodes \"edge\" is forbidden"}`, "skip", "kubectl get --raw /api/v1/nodes/edge/proxy/healthz"},
	} {
		cluster, _ := connectWithToken(t, serve(t, func(w http.ResponseWriter, r *http.Request) {
			if r.URL.Path == "/version" {
				fmt.Fprint(w, `{"gitVersion":"v1.34.3"}`)
				return
			}
			w.WriteHeader(answer.code)
			fmt.Fprint(w, answer.body)
		}), "")
		want(t, answer.level, answer.part, cluster.callNode(t.Context(), endpointAt("192.0.2.1")))
	}
}

func TestObstacles(t *testing.T) {
	own, key, err := certutil.GenerateSelfSignedCertKey("edge", nil, nil)
	if err != nil {
		t.Fatal(err)
	}
	server, path := serve(t, http.NotFound), filepath.Join(t.TempDir(), "kubeconfig")
	content, err := server.Kubeconfig(own, key)
	if err := errors.Join(err, os.WriteFile(path, content, 0o600)); err != nil {
		t.Fatal(err)
	}
	creds, err := kube.LoadCredentials([]string{path}, "")
	if err != nil {
		t.Fatal(err)
	}
	noDNS := func(context.Context, string, string) (net.Conn, error) { return nil, errors.New("no DNS") }
	cluster := &apiServer{
		client:   &kube.Client{Credentials: creds},
		version:  "v1.34.3+k3s1",
		resolver: &net.Resolver{PreferGo: true, Dial: noDNS},
	}
	endpoint := endpointAt("192.0.2.1")
	endpoint.ClientCA = server.CA
	found := cluster.obstacles(t.Context(), endpoint)
	want(t, "warn client CA", "401", found...)
	want(t, "warn logs and exec", "--egress-selector-mode", found...)
	want(t, "warn host name", "--kubelet-preferred-address-types", found...)
}

func TestNotReadyGivesTheProvidersReason(t *testing.T) {
	ready := v1.NodeCondition{Status: v1.ConditionFalse, Message: "no CNI configuration"}
	want(t, "FAIL Node", "no CNI configuration", judgeConditions(&v1.Node{}, ready)...)
	want(t, "FAIL Node", "a restart only for a new setting", judgeConditions(&v1.Node{}, ready)...)
}
