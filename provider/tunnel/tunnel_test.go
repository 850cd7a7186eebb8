package tunnel_test

import (
	"bytes"
	"context"
	"errors"
	"io"
	"math/rand/v2"
	"net"
	"os"
	"strings"
	"sync"
	"syscall"
	"testing"
	"time"

	"go.uber.org/goleak"

	"github.com/vkubelet/vkubelet/provider/tunnel"
)

func TestMain(m *testing.M) { goleak.VerifyTestMain(m) }

func socketPair(t *testing.T) (near, far *net.TCPConn) {
	t.Helper()
	listener, err := net.ListenTCP("tcp", &net.TCPAddr{IP: net.IPv4(127, 0, 0, 1)})
	if err != nil {
		t.Fatal(err)
	}
	defer listener.Close()
	if near, err = net.DialTCP("tcp", nil, listener.Addr().(*net.TCPAddr)); err != nil {
		t.Fatal(err)
	}
	if far, err = listener.AcceptTCP(); err != nil {
		t.Fatal(err)
	}
	t.Cleanup(func() { _, _ = near.Close(), far.Close() })
	return near, far
}

// rig is a tunnel whose far end refuses any request but the empty one.
type rig struct {
	*testing.T
	near, far *tunnel.Session
	servers   chan *net.TCPConn
}

func newRig(t *testing.T) rig {
	near, far := socketPair(t)
	budget := tunnel.NewBudget(1 << 20)
	r := rig{t, tunnel.Client(near, budget), tunnel.Server(far, budget), make(chan *net.TCPConn, 1)}
	served := make(chan error)
	go func() {
		served <- tunnel.Serve(r.far, func(ctx context.Context, refusal string, call tunnel.Call) {
			switch refusal {
			case "":
				tunnel.Splice(ctx, call.Accept(), <-r.servers)
			case "never":
				<-ctx.Done()
			default:
				call.Refuse(errors.New(refusal))
			}
		})
	}()
	t.Cleanup(func() {
		_ = r.near.Close()
		<-served
	})
	return r
}

// connect returns two sockets that the tunnel joins.
func (r rig) connect() (client, server *net.TCPConn) {
	r.Helper()
	client, entrance := socketPair(r.T)
	exit, server := socketPair(r.T)
	r.servers <- exit
	stream, err := tunnel.Open(r.Context(), r.near, "")
	if err != nil {
		r.Fatal(err)
	}
	go tunnel.Splice(r.near.Context(), entrance, stream)
	return client, server
}

func TestEachDirectionEndsByItself(t *testing.T) {
	client, server := newRig(t).connect()
	sent := make([]byte, 3<<20)
	_, _ = rand.NewChaCha8([32]byte{}).Read(sent)
	go func() {
		_, _ = client.Write(sent)
		_ = client.CloseWrite()
	}()
	go func() {
		request, _ := io.ReadAll(server)
		_, _ = server.Write(request)
		_ = server.Close()
	}()
	if got, err := io.ReadAll(client); err != nil || !bytes.Equal(got, sent) {
		t.Fatalf("%d of %d bytes came back: %v", len(got), len(sent), err)
	}
}

func TestAResetFollowsTheLastWords(t *testing.T) {
	client, server := newRig(t).connect()
	_, _ = io.WriteString(server, "FATAL")
	tunnel.Abort(server)
	if got, err := io.ReadAll(client); string(got) != "FATAL" || !errors.Is(err, syscall.ECONNRESET) {
		t.Fatalf("the client read %q, and then %v", got, err)
	}
}

func TestALostTunnelResetsBothSides(t *testing.T) {
	r := newRig(t)
	client, server := r.connect()
	_ = r.far.Close()
	for _, conn := range []net.Conn{client, server} {
		if _, err := io.ReadAll(conn); !errors.Is(err, syscall.ECONNRESET) {
			t.Errorf("a side ended with %v", err)
		}
	}
}

func TestASenderLearnsThatItsReaderHasLeft(t *testing.T) {
	client, server := newRig(t).connect()
	_ = client.Close()
	_ = server.SetDeadline(time.Now().Add(time.Minute))
	if _, err := io.Copy(server, rand.NewChaCha8([32]byte{})); errors.Is(err, os.ErrDeadlineExceeded) {
		t.Fatal("the server's writes hang")
	}
}

func TestAStalledStreamHoldsUpNoOther(t *testing.T) {
	r := newRig(t)
	flooding, _ := r.connect()
	for block := make([]byte, 1<<20); ; {
		_ = flooding.SetDeadline(time.Now().Add(100 * time.Millisecond))
		if n, _ := flooding.Write(block); n == 0 {
			break
		}
	}
	client, server := r.connect()
	_, _ = io.WriteString(client, "hello")
	_ = client.Close()
	if got, err := io.ReadAll(server); string(got) != "hello" || err != nil {
		t.Fatalf("the server read %q: %v", got, err)
	}
}

func TestARefusalKeepsItsText(t *testing.T) {
	r := newRig(t)
	for text, want := range map[string]string{"not exported": "not exported", strings.Repeat("x", 20<<10): strings.Repeat("x", 4<<10)} {
		_, err := tunnel.Open(t.Context(), r.near, text)
		if refusal, ok := errors.AsType[*tunnel.Refusal](err); !ok || refusal.Message != want {
			t.Errorf("got %.80v, want the refusal %.80q", err, want)
		}
	}
	if _, err := tunnel.Open(t.Context(), r.near, strings.Repeat("x", tunnel.MaxMessageSize)); err == nil || !strings.Contains(err.Error(), "too large") {
		t.Errorf("an oversized request gave %v", err)
	}
}

func TestABurstOfStreamsWaitsItsTurn(t *testing.T) {
	r := newRig(t)
	var burst sync.WaitGroup
	for range 2000 {
		burst.Go(func() {
			if _, err := tunnel.Open(t.Context(), r.near, "no"); err == nil || err.Error() != "no" {
				t.Errorf("got %v, want the handler's refusal", err)
			}
		})
	}
	burst.Wait()
}

func TestOpeningEndsWithItsContext(t *testing.T) {
	ctx, cancel := context.WithTimeout(t.Context(), 20*time.Millisecond)
	defer cancel()
	if _, err := tunnel.Open(ctx, newRig(t).near, "never"); !errors.Is(err, context.DeadlineExceeded) {
		t.Fatalf("got %v", err)
	}
}
