package link

import (
	"io"
	"net"
	"strings"
	"sync"
	"sync/atomic"
	"testing"
	"testing/synctest"
	"time"

	"k8s.io/apimachinery/pkg/types"
)

func TestBothEndsMustHaveTheJobsKey(t *testing.T) {
	a := serveOn(t, listen(t))
	for claimed, key := range map[types.UID][]byte{uid: keyOf("pod-2"), "unknown": keyOf("unknown"), "pod-3": nil} {
		if _, err := Connect(t.Context(), dial(t, a.address), claimed, key, &testPod{}); err == nil {
			t.Errorf("%s connected with the key %q", claimed, key)
		}
	}

	genuine, err := newCredentials(uid, keyOf(uid))
	must(t, err)
	other, err := newCredentials(uid, keyOf("pod-2"))
	must(t, err)
	// The ticket travels in the clear, so it must not be enough.
	overheard := genuine
	overheard.job = other.job
	if _, err := overheard.handshakeAsJob(dial(t, a.address)); err == nil {
		t.Error("a job connected with the ticket alone")
	}
	equal(t, "links", len(a.connected), 0)

	// Someone else may have the port after the agent has moved.
	impostor := listen(t)
	go func() {
		if conn, err := impostor.Accept(); err == nil {
			welcoming := genuine
			welcoming.agent = other.agent
			_, _ = welcoming.handshakeAsAgent(conn)
		}
	}()
	if _, err := Connect(t.Context(), dial(t, impostor.Addr().String()), uid, keyOf(uid), &testPod{}); err == nil || !strings.Contains(err.Error(), "host key mismatch") {
		t.Errorf("connecting to an agent that lacks the key: %v", err)
	}
}

func TestStrangersLearnNothingAndLockNoJobOut(t *testing.T) {
	a := serveOn(t, listen(t))
	for _, greeting := range []string{"GET / HTTP/1.1\r\n", "SSH-2.0-OpenSSH_9.2\r\n", strings.Repeat("x", 2*maxGreetingSize)} {
		conn := dial(t, a.address)
		_, err := io.WriteString(conn, greeting)
		must(t, err)
		answer, _ := io.ReadAll(conn)
		equal(t, "the answer", string(answer), "")
	}

	// This job is the oldest in the middle of its handshake, on the strangers' own host.
	c, err := newCredentials("pod-2", keyOf("pod-2"))
	must(t, err)
	slow := &pausedConn{Conn: dial(t, a.address), answered: make(chan struct{}), resume: make(chan struct{})}
	shaken := make(chan error)
	go func() {
		_, err := c.handshakeAsJob(slow)
		shaken <- err
	}()
	<-slow.answered
	var silent []net.Conn
	for range maxHandshakes {
		silent = append(silent, dial(t, a.address))
	}
	a.connect(t, &testPod{})
	must(t, silent[0].SetReadDeadline(time.Now().Add(handshakeTimeout/2)))
	_, err = silent[0].Read(make([]byte, 1))
	fails(t, "the oldest silent connection", err, io.EOF)
	close(slow.resume)
	must(t, <-shaken)
}

// pausedConn holds back the first bytes that it reads.
type pausedConn struct {
	net.Conn
	answered, resume chan struct{}
}

func (c *pausedConn) Read(p []byte) (int, error) {
	n, err := c.Conn.Read(p)
	closeOnce(c.answered)
	<-c.resume
	return n, err
}

// pipeListener works with the clock of synctest. Once cut is set, it loses what either end writes.
type pipeListener struct {
	conns chan net.Conn
	cut   atomic.Bool
	once  sync.Once
}

func (l *pipeListener) Addr() net.Addr { return &net.TCPAddr{} }

func (l *pipeListener) Close() error {
	l.once.Do(func() { close(l.conns) })
	return nil
}

func (l *pipeListener) Accept() (net.Conn, error) {
	if conn, open := <-l.conns; open {
		return conn, nil
	}
	return nil, net.ErrClosed
}

// dial puts a relay between two pipes, because SSH needs a buffer: both ends write before they read.
func (l *pipeListener) dial() net.Conn {
	job, near := net.Pipe()
	far, agent := net.Pipe()
	go l.relay(near, far)
	go l.relay(far, near)
	l.conns <- agent
	return job
}

func (l *pipeListener) relay(from, to net.Conn) {
	buffer := make([]byte, 4<<10)
	for {
		n, err := from.Read(buffer)
		switch cut := l.cut.Load(); {
		case err != nil && cut:
			return
		case err != nil:
			_ = to.Close()
			return
		case !cut:
			_, _ = to.Write(buffer[:n])
		}
	}
}

func TestSilenceEndsAConnectionAndIdlenessDoesNot(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		listener := &pipeListener{conns: make(chan net.Conn)}
		a := serveOn(t, listener)
		began := time.Now()
		_, _ = io.ReadAll(listener.dial())
		equal(t, "how long a silent stranger stays", time.Since(began), handshakeTimeout)

		agent, err := Connect(t.Context(), listener.dial(), uid, keyOf(uid), &testPod{})
		must(t, err)
		job := <-a.connected
		time.Sleep(10 * time.Minute)
		_, err = job.Stats(t.Context())
		must(t, err)

		listener.cut.Store(true)
		began = time.Now()
		_, err = job.Stats(t.Context())
		fails(t, "a call to a dead job", err, ErrBroken)
		<-job.Done()
		<-agent.Done()
		equal(t, "how long both ends take to notice", time.Since(began), deadAfter)
	})
}
