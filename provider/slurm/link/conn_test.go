package link

import (
	"bytes"
	"context"
	"crypto/rand"
	"errors"
	"fmt"
	"io"
	"net"
	"strings"
	"syscall"
	"testing"
	"time"

	"k8s.io/apimachinery/pkg/util/wait"

	"github.com/vkubelet/vkubelet/provider/slurm/spool"
	"github.com/vkubelet/vkubelet/provider/tunnel"
)

func portOf(listener net.Listener) int32 { return int32(listener.Addr().(*net.TCPAddr).Port) }

// connections makes those of one direction, on a link of their own.
type connections struct {
	job    *Job
	agent  *Agent
	server net.Listener
	dial   func() (io.ReadWriteCloser, error)
}

func inBothDirections(t *testing.T, test func(*testing.T, connections)) {
	for _, direction := range []string{"to a Service", "to the pod"} {
		t.Run(direction, func(t *testing.T) {
			c := connections{server: listen(t)}
			c.job, c.agent = linkTo(t, &testPod{})
			c.dial = func() (io.ReadWriteCloser, error) {
				if direction == "to the pod" {
					return c.job.DialPod(t.Context(), uid, portOf(c.server))
				}
				return c.agent.DialExport(t.Context(), serviceOf(uid), portOf(c.server))
			}
			test(t, c)
		})
	}
}

func (c connections) open(t *testing.T) (*Conn, *net.TCPConn) {
	t.Helper()
	client, err := c.dial()
	must(t, err)
	served, err := c.server.Accept()
	must(t, err)
	t.Cleanup(func() { _ = served.Close() })
	return client.(*Conn), served.(*net.TCPConn)
}

func TestConnectionCarriesItsEnds(t *testing.T) {
	inBothDirections(t, func(t *testing.T, c connections) {
		data := make([]byte, 5*maxWindow+1)
		rand.Read(data)
		passLast := func(from io.Writer, end func() error, to io.Reader) {
			t.Helper()
			go func() {
				_, _ = from.Write(data)
				_ = end()
			}()
			got, err := io.ReadAll(to)
			must(t, err)
			equal(t, "that all came before the end", bytes.Equal(got, data), true)
		}
		client, served := c.open(t)
		passLast(client, client.CloseWrite, served)
		passLast(served, served.CloseWrite, client)
		client, served = c.open(t)
		passLast(served, served.CloseWrite, client)
		passLast(client, client.Close, served)

		client, served = c.open(t)
		tunnel.Abort(client)
		_, err := io.ReadAll(served)
		fails(t, "a read after the client's abort", err, syscall.ECONNRESET)

		client, served = c.open(t)
		tunnel.Abort(served)
		_, err = io.ReadAll(client)
		fails(t, "a read after the server's abort", err, errAborted)

		client, served = c.open(t)
		c.agent.session.abort()
		_, err = io.ReadAll(client)
		fails(t, "the client's read on a broken link", err, errAborted)
		_, err = io.ReadAll(served)
		fails(t, "the server's read on a broken link", err, syscall.ECONNRESET)
	})
}

func TestStalledConnectionTakesOneWindowAndHoldsUpNothing(t *testing.T) {
	inBothDirections(t, func(t *testing.T, c connections) {
		stalled, flooding := c.open(t)
		go func() { _, _ = io.Copy(flooding, rand.Reader) }()

		client, served := c.open(t)
		_, err := served.Write([]byte("x"))
		must(t, err)
		_, err = client.Read(make([]byte, 1))
		must(t, err)
		must(t, c.agent.Report(t.Context(), &spool.Report{}))

		c.holds(t, stalled, maxWindow)

		for range linkWindow / minWindow {
			c.open(t)
		}
		stalled, flooding = c.open(t)
		go func() { _, _ = io.Copy(flooding, rand.Reader) }()
		c.holds(t, stalled, minWindow)
	})
}

// holds ends a connection that is flooded. Reading past the Conn takes what has arrived, and makes no room for more.
func (c connections) holds(t *testing.T, stalled *Conn, window int) {
	t.Helper()
	_, err := io.ReadFull(stalled.stream, make([]byte, window))
	must(t, err)
	_, err = c.job.Stats(t.Context())
	must(t, err)
	stalled.Abort()
	more, _ := io.ReadAll(stalled.stream)
	equal(t, "the bytes beyond the window", len(more), 0)
}

func TestClientThatHasLeftTakesNoRoomAtASilentServer(t *testing.T) {
	inBothDirections(t, func(t *testing.T, c connections) {
		client, served := c.open(t)
		must(t, client.Close())
		_, err := io.ReadAll(served)
		must(t, err)
		ctx, cancel := context.WithTimeout(t.Context(), time.Minute)
		defer cancel()
		must(t, c.agent.session.served.Acquire(ctx, maxCalls))
		must(t, c.job.session.served.Acquire(ctx, maxCalls))
		c.agent.session.abort()
	})
}

func TestConnectionsAreBoundedAndLeaveRoomForOtherCalls(t *testing.T) {
	inBothDirections(t, func(t *testing.T, c connections) {
		var last *Conn
		for range MaxConnections {
			last, _ = c.open(t)
		}
		if _, err := c.dial(); err == nil || !strings.Contains(err.Error(), "at most 512 connections") {
			t.Errorf("one connection too many: %v", err)
		}
		must(t, c.agent.Report(t.Context(), &spool.Report{}))
		_, err := c.job.Stats(t.Context())
		must(t, err)

		last.Abort()
		must(t, wait.PollUntilContextTimeout(t.Context(), time.Millisecond, time.Minute, true, func(context.Context) (bool, error) {
			_, err := c.dial()
			return err == nil, nil
		}))
	})
}

func TestExportIsDialledForTheLinksOwnPod(t *testing.T) {
	_, agent := linkTo(t, &testPod{})
	_, err := agent.DialExport(t.Context(), serviceOf("pod-2"), portOf(listen(t)))
	equal(t, "the refusal", fmt.Sprint(err), "shop/pod-2 is not exported to pod-1")
}

func TestDialPodFallsBackForAnOlderJob(t *testing.T) {
	a := serveOn(t, listen(t))
	c, err := newCredentials(uid, keyOf(uid))
	must(t, err)
	s, err := c.handshakeAsJob(dial(t, a.address))
	must(t, err)
	older := &Agent{uid: uid, pod: &testPod{}, session: s}
	go s.serve(maxCalls, map[string]handler{callDial: withRequest(maxRequestSize, older.dial)})

	server := listen(t)
	client, err := (<-a.connected).DialPod(t.Context(), uid, portOf(server))
	must(t, err)
	defer client.Close()
	served, err := server.Accept()
	must(t, err)
	// Such a job never says how much it has read.
	go func() { _, _ = client.Write(make([]byte, 2*maxWindow)) }()
	_, err = io.ReadFull(served, make([]byte, 2*maxWindow))
	must(t, errors.Join(err, served.Close()))
}
