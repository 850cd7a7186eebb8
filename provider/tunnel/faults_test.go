package tunnel_test

import (
	"bytes"
	"context"
	"errors"
	"io"
	"math/rand/v2"
	"net"
	"strings"
	"sync/atomic"
	"syscall"
	"testing"
	"testing/synctest"
	"time"

	"github.com/vkubelet/vkubelet/provider/tunnel"
)

// resetSocket gives its reset to a write, and an end to the read beside it, as Linux may.
type resetSocket struct {
	net.Conn
	written chan struct{}
}

func (s resetSocket) Write([]byte) (int, error) {
	close(s.written)
	return 0, syscall.ECONNRESET
}

func (s resetSocket) Read([]byte) (int, error) {
	<-s.written
	return 0, io.EOF
}

func TestAResetThatAWriteFindsIsPassedOn(t *testing.T) {
	client, entrance := socketPair(t)
	exit, _ := net.Pipe()
	go tunnel.Splice(t.Context(), entrance, resetSocket{exit, make(chan struct{})})
	_, _ = io.WriteString(client, "x")
	if _, err := io.ReadAll(client); !errors.Is(err, syscall.ECONNRESET) {
		t.Fatalf("the client's read ended with %v", err)
	}
}

func TestAKilledProcessResetsItsConnections(t *testing.T) {
	client, entrance := socketPair(t)
	exit, server := socketPair(t)
	go tunnel.Splice(t.Context(), entrance, exit)
	_, _ = io.WriteString(server, "x")
	_, _ = client.Read(make([]byte, 1))
	_ = entrance.Close() // as the kernel would
	if _, err := io.ReadAll(client); !errors.Is(err, syscall.ECONNRESET) {
		t.Fatalf("the client's read ended with %v", err)
	}
}

// throttle carries one direction at so many bytes a second, with a delay, and behind a queue that drops nothing.
func throttle(to, from net.Conn, rate *atomic.Int64, delay time.Duration) {
	type packet struct {
		data []byte
		due  time.Time
	}
	queue := make(chan packet, 1<<14)
	defer close(queue)
	go func() {
		defer to.Close()
		for p := range queue {
			time.Sleep(time.Until(p.due))
			_, _ = to.Write(p.data)
		}
	}()
	for free, buffer := time.Now(), make([]byte, 8<<10); ; {
		n, err := from.Read(buffer)
		if err != nil {
			return
		}
		free = time.Now().Add(max(0, time.Until(free)) + time.Duration(n)*time.Second/time.Duration(rate.Load()))
		queue <- packet{bytes.Clone(buffer[:n]), free.Add(delay)}
	}
}

// path is a tunnel in a synctest bubble, whose clock makes its figures the same on any machine.
type path struct {
	*testing.T
	near, far *tunnel.Session
	accepted  chan *tunnel.Stream
	rate      *atomic.Int64
}

func newPath(t *testing.T, rate int, delay time.Duration) path {
	near, a := net.Pipe()
	b, far := net.Pipe()
	budget := tunnel.NewBudget(32 << 20)
	p := path{t, tunnel.Client(near, budget), tunnel.Server(far, budget), make(chan *tunnel.Stream), new(atomic.Int64)}
	p.rate.Store(int64(rate))
	go throttle(a, b, p.rate, delay)
	go throttle(b, a, p.rate, delay)
	go func() {
		_ = tunnel.Serve(p.far, func(ctx context.Context, _ string, call tunnel.Call) {
			p.accepted <- call.Accept()
			<-ctx.Done()
		})
	}()
	t.Cleanup(func() {
		_ = p.near.Close()
		time.Sleep(time.Hour) // for what is on its way
	})
	return p
}

func (p path) open() (near, far *tunnel.Stream) {
	p.Helper()
	near, err := tunnel.Open(p.Context(), p.near, "")
	if err != nil {
		p.Fatal(err)
	}
	return near, <-p.accepted
}

func TestALostTunnelIsNoEndOfData(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		p := newPath(t, 1e6, 0)
		stream, _ := p.open()
		_ = p.far.Close()
		if _, err := stream.Read(make([]byte, 1)); err == nil || errors.Is(err, io.EOF) {
			t.Fatalf("the read gave %v", err)
		}
	})
}

func TestDownloadsFillASlowPathAndLeaveItUsable(t *testing.T) {
	for name, c := range map[string]struct {
		rate, downloads int
		delay, patience time.Duration
	}{
		"one at 1 Mbit/s":  {125e3, 1, 25 * time.Millisecond, 2 * time.Second},
		"many at 1 Mbit/s": {125e3, 40, 25 * time.Millisecond, 2 * time.Second},
		"128 kbit/s":       {16e3, 4, 100 * time.Millisecond, 7 * time.Second},
		"a satellite":      {1e6, 1, 300 * time.Millisecond, 4 * time.Second},
		"an ocean":         {1e6, 1, 50 * time.Millisecond, 2 * time.Second},
	} {
		t.Run(name, func(t *testing.T) {
			synctest.Test(t, func(t *testing.T) {
				p := newPath(t, c.rate, c.delay)
				start := time.Now()
				var received atomic.Int64
				for range c.downloads {
					near, far := p.open()
					go func() { _, _ = io.Copy(far, rand.NewChaCha8([32]byte{})) }()
					go func() {
						n, _ := io.Copy(io.Discard, near)
						received.Add(n)
					}()
				}
				var worst time.Duration
				for range 30 {
					time.Sleep(time.Second)
					asked := time.Now()
					p.open()
					worst = max(worst, time.Since(asked))
				}
				_ = p.near.Close()
				synctest.Wait()
				used := float64(received.Load()) / time.Since(start).Seconds() / float64(c.rate)
				if worst > c.patience || used < 0.4 {
					t.Errorf("a new stream took %s, and the downloads got %.2f of the path", worst, used)
				}
			})
		})
	}
}

func TestATunnelAdaptsToASuddenSlowdown(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		p := newPath(t, 25e6, 50*time.Millisecond)
		for range 8 {
			near, far := p.open()
			go func() { _, _ = io.Copy(far, rand.NewChaCha8([32]byte{})) }()
			go func() { _, _ = io.Copy(io.Discard, near) }()
		}
		time.Sleep(2 * time.Second)
		p.rate.Store(125e3)
		time.Sleep(3 * time.Minute) // the largest window, if it is on its way, takes 134 s
		asked := time.Now()
		if p.open(); time.Since(asked) > 2*time.Second {
			t.Errorf("a new stream took %s", time.Since(asked))
		}
	})
}

func TestASilentTunnelIsGivenUp(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		conn, _ := net.Pipe()
		err := tunnel.Serve(tunnel.Server(conn, tunnel.NewBudget(0)), func(context.Context, string, tunnel.Call) {})
		if !strings.Contains(err.Error(), "silent") {
			t.Errorf("it ended with %v", err)
		}
	})
}

func TestAHalfClosedConnectionEndsOnlyWhenSilent(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		p := newPath(t, 1e9, 0)
		client, entrance := p.open()
		exit, server := p.open()
		go tunnel.Splice(t.Context(), entrance, exit)
		_ = client.CloseWrite()
		const drops, flood = 12, 8 << 20
		go func() {
			_, _ = server.Write(make([]byte, flood))
			for range drops {
				time.Sleep(5 * time.Minute)
				_, _ = server.Write([]byte{0})
			}
		}()
		time.Sleep(time.Hour) // a reader may pause
		if n, err := io.Copy(io.Discard, client); n != flood+drops || err == nil {
			t.Errorf("the client read %d bytes, and then %v", n, err)
		}
	})
}
