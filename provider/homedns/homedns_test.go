package homedns_test

import (
	"context"
	"net"
	"net/netip"
	"strings"
	"testing"

	"github.com/miekg/dns"
	v1 "k8s.io/api/core/v1"
	"k8s.io/apimachinery/pkg/types"

	"github.com/vkubelet/vkubelet/provider/homedns"
)

// serve runs a server that knows the Service db in the namespace shop, at one port for UDP and TCP.
func serve(t *testing.T, domain string, addresses []string, upstream ...netip.AddrPort) netip.AddrPort {
	t.Helper()
	tcp, err := net.Listen("tcp", "127.0.0.1:0")
	if err != nil {
		t.Fatal(err)
	}
	udp, err := net.ListenPacket("udp", tcp.Addr().String())
	if err != nil {
		_ = tcp.Close()
		return serve(t, domain, addresses, upstream...)
	}
	lookup := func(name types.NamespacedName) *v1.Service {
		if name.String() != "shop/db" {
			return nil
		}
		return &v1.Service{Spec: v1.ServiceSpec{ClusterIPs: addresses, Ports: []v1.ServicePort{{Name: "sql", Port: 5432}}}}
	}
	ctx, cancel := context.WithCancel(context.Background())
	served := make(chan error)
	go func() {
		served <- homedns.Serve(ctx, udp, tcp, homedns.Options{Domain: domain, Lookup: lookup, Upstream: upstream})
	}()
	t.Cleanup(func() {
		cancel()
		if err := <-served; err != nil {
			t.Error(err)
		}
	})
	return tcp.Addr().(*net.TCPAddr).AddrPort()
}

func TestAnswers(t *testing.T) {
	failing := serve(t, "failing.test", nil)
	// The first stands for the internet. The second has the same names as home, for other Services.
	outside := serve(t, "example.test", []string{"192.0.2.7"}, serve(t, "cluster.local", []string{"10.96.9.9"}))
	home := serve(t, "cluster.local", []string{"10.96.0.5", "fd00::5"}, failing, outside)
	alone := serve(t, "cluster.local", nil, serve(t, "cluster.local", []string{"10.96.9.9"}))
	for _, c := range []struct {
		server netip.AddrPort
		name   string
		kind   uint16
		want   string
	}{
		{home, "db.shop.svc.cluster.local.", dns.TypeA, "NOERROR 10.96.0.5"},
		{home, "DB.Shop.SVC.Cluster.Local.", dns.TypeA, "NOERROR 10.96.0.5"},
		{home, "db.shop.svc.cluster.local.", dns.TypeAAAA, "NOERROR fd00::5"},
		{home, "db.shop.svc.cluster.local.", dns.TypeMX, "NOERROR"},
		{home, "_sql._tcp.db.shop.svc.cluster.local.", dns.TypeSRV, "NOERROR 0 100 5432 db.shop.svc.cluster.local."},
		{home, "_sql._udp.db.shop.svc.cluster.local.", dns.TypeSRV, "NXDOMAIN"},
		{home, "_web._tcp.db.shop.svc.cluster.local.", dns.TypeSRV, "NXDOMAIN"},
		{home, "db.other.svc.cluster.local.", dns.TypeA, "NXDOMAIN"},
		{home, "db.shop.shop.svc.cluster.local.", dns.TypeA, "NXDOMAIN"},
		{home, "cluster.local.", dns.TypeA, "NXDOMAIN"},
		{home, "db.shop.svc.example.test.", dns.TypeA, "NOERROR 192.0.2.7"},
		{home, "nothing.example.test.", dns.TypeA, "NXDOMAIN"},
		{failing, "example.test.", dns.TypeA, "SERVFAIL"},
		{alone, "db.shop.svc.cluster.local.", dns.TypeA, "NOERROR"},
	} {
		for _, network := range []string{"udp", "tcp"} {
			reply, _, err := (&dns.Client{Net: network}).Exchange(new(dns.Msg).SetQuestion(c.name, c.kind), c.server.String())
			if err != nil {
				t.Fatal(err)
			}
			words := []string{dns.RcodeToString[reply.Rcode]}
			for _, record := range reply.Answer {
				words = append(words, strings.TrimPrefix(record.String(), record.Header().String()))
			}
			if got := strings.Join(words, " "); got != c.want {
				t.Errorf("%s %s over %s: got %q, want %q", dns.TypeToString[c.kind], c.name, network, got, c.want)
			}
		}
	}
}

func TestCookiesAreNotPassedOn(t *testing.T) {
	udp, err := net.ListenPacket("udp", "127.0.0.1:0")
	if err != nil {
		t.Fatal(err)
	}
	defer udp.Close()
	echo := dns.HandlerFunc(func(w dns.ResponseWriter, request *dns.Msg) {
		request.Response = true
		_ = w.WriteMsg(request)
	})
	go func() { _ = dns.ActivateAndServe(nil, udp, echo) }()
	request := new(dns.Msg).SetQuestion("example.test.", dns.TypeA).SetEdns0(1232, false)
	request.IsEdns0().Option = []dns.EDNS0{&dns.EDNS0_COOKIE{Code: dns.EDNS0COOKIE, Cookie: "0123456789abcdef"}}
	reply, err := dns.Exchange(request, serve(t, "cluster.local", nil, udp.LocalAddr().(*net.UDPAddr).AddrPort()).String())
	if err != nil || reply.IsEdns0() == nil || len(reply.IsEdns0().Option) > 0 {
		t.Errorf("the reply is %v (%v)", reply, err)
	}
}
