package gateway_test

import (
	"crypto/tls"
	"errors"
	"net"
	"net/netip"
	"testing"

	v1 "k8s.io/api/core/v1"

	"github.com/vkubelet/vkubelet/kube/gateway"
)

func newKey(t *testing.T) *gateway.Key {
	t.Helper()
	key, err := gateway.NewKey()
	if err != nil {
		t.Fatal(err)
	}
	return key
}

func TestEachEndProvesItsKey(t *testing.T) {
	agent, genuine := newKey(t), newKey(t)
	listener, err := net.Listen("tcp", "127.0.0.1:0")
	if err != nil {
		t.Fatal(err)
	}
	defer listener.Close()
	for server, want := range map[*gateway.Key]error{genuine: nil, newKey(t): gateway.ErrWrongGateway} {
		seen := make(chan gateway.Fingerprint)
		go func() {
			defer close(seen)
			conn, err := listener.Accept()
			if err != nil {
				return
			}
			defer conn.Close()
			if secured := tls.Server(conn, server.ServerConfig()); secured.Handshake() == nil {
				seen <- gateway.PeerKey(secured.ConnectionState())
			}
		}()
		conn, err := tls.Dial("tcp", listener.Addr().String(), agent.ClientConfig(genuine.Fingerprint))
		if peer := <-seen; !errors.Is(err, want) || (peer == agent.Fingerprint) != (want == nil) {
			t.Fatalf("the agent got %v, want %v; the server saw the key %q", err, want, peer)
		}
		if err == nil {
			_ = conn.Close()
		}
	}
}

func TestRecordKeepsItsFormat(t *testing.T) {
	const text = `{"pod":"gw-1","node":"a","linkPort":10270,"key":"sha256:00","address":"10.96.0.9"}`
	want := gateway.Record{Pod: "gw-1", Node: "a", LinkPort: 10270, Key: "sha256:00", Address: netip.MustParseAddr("10.96.0.9")}
	var service v1.Service
	if _, err := gateway.RecordOf(&service); !errors.Is(err, gateway.ErrNoRecord) {
		t.Errorf("with no annotation, got %v", err)
	}
	service.Annotations = map[string]string{gateway.RecordAnnotation: text}
	if got, err := gateway.RecordOf(&service); got != want || got.String() != text {
		t.Errorf("got %v: %v", got, err)
	}
	for _, damaged := range []string{"", "{}", text[:20]} {
		service.Annotations[gateway.RecordAnnotation] = damaged
		if _, err := gateway.RecordOf(&service); err == nil {
			t.Errorf("%q passed for a record", damaged)
		}
	}
}

func TestScopes(t *testing.T) {
	type outcome struct{ own, other, wrong bool }
	for value, want := range map[string]outcome{
		"": {}, "false": {}, "true": {own: true}, "True": {own: true}, "all": {own: true, other: true}, "yes": {wrong: true},
	} {
		scope, err := gateway.ParseScope(value)
		if got := (outcome{scope.Admits("shop", "shop"), scope.Admits("shop", "lab"), err != nil}); got != want {
			t.Errorf("%q gives %+v, want %+v", value, got, want)
		}
	}
}
