package relay

import (
	"context"
	"errors"
	"fmt"
	"io"
	"log/slog"
	"net"
	"net/netip"
	"strings"
	"testing"

	"github.com/miekg/dns"
	"k8s.io/apimachinery/pkg/types"
	"k8s.io/utils/lru"

	"github.com/vkubelet/vkubelet/provider/tunnel"
)

const loopback = "127.0.0.1"

func check(t *testing.T, err error) {
	t.Helper()
	if err != nil {
		t.Fatal(err)
	}
}

func listen(t *testing.T) net.Listener {
	t.Helper()
	listener, err := new(net.ListenConfig).Listen(t.Context(), "tcp", loopback+":0")
	check(t, err)
	t.Cleanup(func() { _ = listener.Close() })
	return listener
}

func dial(t *testing.T, address string) net.Conn {
	t.Helper()
	conn, err := new(net.Dialer).DialContext(t.Context(), "tcp", address)
	check(t, err)
	t.Cleanup(func() { _ = conn.Close() })
	return conn
}

// startServer also returns the address of the link port.
func startServer(t *testing.T) (*Server, string) {
	t.Helper()
	server, links := NewServer(loopback, slog.New(slog.DiscardHandler)), listen(t)
	go server.Serve(t.Context(), links)
	return server, links.Addr().String()
}

func connect(t *testing.T, address string) Link {
	t.Helper()
	link, err := Connect(t.Context(), dial(t, address))
	check(t, err)
	return link
}

// oneExport returns a table with the Service team/db, and the address of its relay port.
func oneExport(t *testing.T) (Table, string) {
	t.Helper()
	free := listen(t)
	check(t, free.Close())
	port := Port{Name: "sql", Port: 5432, RelayPort: int32(free.Addr().(*net.TCPAddr).Port)}
	return Table{Exports: []Export{{types.NamespacedName{Namespace: "team", Name: "db"}, "10.96.0.7", []Port{port}}}}, free.Addr().String()
}

func TestAgentOfAnotherVersionIsRefused(t *testing.T) {
	_, address := startServer(t)
	conn := dial(t, address)
	check(t, tunnel.Send(conn, greeting{Version + 1}))
	if _, err := tunnel.ReceiveAnswer[greeting](conn); err == nil || !strings.Contains(err.Error(), "VKUBELET_REMOTE_RELAY_IMAGE") {
		t.Errorf("the answer is %v", err)
	}
}

func TestNamesFollowTheTableAndOutlastTheLink(t *testing.T) {
	server, address := startServer(t)
	udp, err := new(net.ListenConfig).ListenPacket(t.Context(), "udp", loopback+":0")
	check(t, err)
	tcp := listen(t)
	go func() { _ = server.ServeDNS(t.Context(), udp, tcp, "home.test", nil) }()
	expect := func(want string) {
		t.Helper()
		for _, at := range []net.Addr{udp.LocalAddr(), tcp.Addr()} {
			reply, _, err := (&dns.Client{Net: at.Network(), Timeout: requestTimeout}).Exchange(new(dns.Msg).SetQuestion("db.team.svc.home.test.", dns.TypeA), at.String())
			check(t, err)
			got := dns.RcodeToString[reply.Rcode]
			if len(reply.Answer) == 1 {
				got = reply.Answer[0].(*dns.A).A.String()
			}
			if got != want {
				t.Errorf("over %s the answer is %s, want %s", at.Network(), got, want)
			}
		}
	}
	expect("NXDOMAIN")

	table, _ := oneExport(t)
	for i := range tunnel.MaxMessageSize / 50 { // so that no one message could hold it
		table.Exports = append(table.Exports, Export{Service: types.NamespacedName{Namespace: "team", Name: fmt.Sprint("filler-", i)}, Address: "10.96.0.8"})
	}
	link := connect(t, address)
	check(t, link.Push(t.Context(), table))
	check(t, link.Close())
	expect("10.96.0.7")

	check(t, connect(t, address).Push(t.Context(), Table{}))
	expect("NXDOMAIN")
}

func TestConnectionWaitsForTheNextAgent(t *testing.T) {
	_, address := startServer(t)
	table, port := oneExport(t)
	first := connect(t, address)
	check(t, first.Push(t.Context(), table))
	check(t, first.Close())

	conn, next := dial(t, port), connect(t, address)
	go func() {
		_ = tunnel.Serve(next.Session, func(_ context.Context, caller Caller, call tunnel.Call) {
			_, _ = fmt.Fprint(call.Accept(), caller.Source, ":", caller.RelayPort)
		})
	}()
	if got, err := io.ReadAll(conn); string(got) != port {
		t.Errorf("the agent saw %q (%v), want %s", got, err, port)
	}
}

func TestStrangersCannotStarvePods(t *testing.T) {
	_, address := startServer(t)
	table, port := oneExport(t)
	link := connect(t, address)
	check(t, link.Push(t.Context(), table))
	arrived := make(chan struct{})
	go func() {
		_ = tunnel.Serve(link.Session, func(ctx context.Context, _ Caller, _ tunnel.Call) {
			arrived <- struct{}{}
			<-ctx.Done()
		})
	}()
	for range MaxPodConnections {
		dial(t, port)
		<-arrived
	}
	// The reset may come before the dialling has ended.
	if conn, err := new(net.Dialer).DialContext(t.Context(), "tcp", port); err == nil {
		defer conn.Close()
		closed := make(chan struct{})
		go func() {
			_, _ = io.ReadAll(conn)
			close(closed)
		}()
		select {
		case <-arrived:
			t.Fatal("a connection beyond the strangers' limit reached the agent")
		case <-closed:
		}
	}

	table.Pods = []netip.Addr{netip.MustParseAddr(loopback)}
	check(t, link.Push(t.Context(), table))
	dial(t, port)
	<-arrived
}

func TestStrangersQuestionsLeaveANewPodItsOwn(t *testing.T) {
	server := NewServer(loopback, slog.New(slog.DiscardHandler))
	server.table.Store(&indexedTable{})
	questions := limitedPackets{server: server, strangers: lru.New(maxStrangers)}
	for questions.allows(netip.MustParseAddr("192.0.2.1")) {
	}
	for i := range strangerQuestionBurst {
		if !questions.allows(netip.MustParseAddr("192.0.2.2")) {
			t.Fatalf("question %d was dropped", i)
		}
	}
}

func TestPodThatDoesNotListenIsARefusal(t *testing.T) {
	_, address := startServer(t)
	_, closed := oneExport(t)
	_, err := connect(t, address).Dial(t.Context(), netip.MustParseAddrPort(closed))
	if _, refused := errors.AsType[*tunnel.Refusal](err); !refused {
		t.Errorf("the error is %v", err)
	}
}

func TestLimiterBoundsEachKeyAndAll(t *testing.T) {
	limiter := NewLimiter[string](2, 3)
	release, _ := limiter.Acquire("a")
	try := func(keys ...string) (granted []bool) {
		for _, key := range keys {
			_, ok := limiter.Acquire(key)
			granted = append(granted, ok)
		}
		return granted
	}
	before := try("a", "a", "b", "c")
	release()
	release()
	if got := fmt.Sprint(before, try("c", "d")); got != "[true false true false] [true false]" {
		t.Errorf("granted: %s", got)
	}
}
