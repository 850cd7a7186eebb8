package link

import (
	"context"
	"errors"
	"io"
	"log/slog"
	"net"
	"sync"
	"time"

	"golang.org/x/sync/semaphore"
	"golang.org/x/time/rate"
	"k8s.io/apimachinery/pkg/types"

	"github.com/vkubelet/vkubelet/provider/slurm/spool"
	"github.com/vkubelet/vkubelet/provider/tunnel"
)

// acceptPause follows a failure to accept, such as for want of descriptors.
const acceptPause = 100 * time.Millisecond

// Jobs is what the agent offers its jobs. Calls overlap.
type Jobs interface {
	// Key returns the key of the pod's job, or nil if there is none. It must be cheap, and
	// must not trust uid: anyone who reaches the port can have it called.
	Key(uid types.UID) []byte
	// Connected precedes the link's other calls. The job's earlier link has ended by then.
	Connected(*Job)
	// Reported may be given a Report after a later one, so it compares revisions.
	Reported(uid types.UID, report *spool.Report)
	// Refresh returns the Manifest with the pod's inputs as they are now.
	Refresh(ctx context.Context, uid types.UID) (*spool.Manifest, error)
	// DialExport connects the job's pod to a Service. ctx bounds the dialling only.
	DialExport(ctx context.Context, uid types.UID, service types.NamespacedName, port int32) (io.ReadWriteCloser, error)
}

const maxHandshakes = 256

// source is a host until the greeting has shown a job's ticket. From then on, a stranger on the
// same host does not count against the job.
type source struct {
	host string
	job  types.UID
}

// Listener takes the connections of a Node's jobs.
type Listener struct {
	listener net.Listener
	log      *slog.Logger
	// refusals keeps strangers from filling the log.
	refusals   rate.Sometimes
	handshakes tunnel.Handshakes[source]

	mu     sync.Mutex
	latest map[types.UID]*servedJob
}

type servedJob struct {
	*Job
	// finished is closed once the link can cause no call of Connected.
	finished chan struct{}
}

// Listen binds a TCP address. Jobs that connect wait until Serve is called.
func Listen(address string, log *slog.Logger) (*Listener, error) {
	listener, err := net.Listen("tcp", address)
	if err != nil {
		return nil, err
	}
	return newListener(listener, log), nil
}

func newListener(listener net.Listener, log *slog.Logger) *Listener {
	return &Listener{
		listener: listener, log: log, refusals: rate.Sometimes{Interval: time.Minute},
		handshakes: tunnel.Handshakes[source]{Max: maxHandshakes}, latest: map[types.UID]*servedJob{},
	}
}

// Port is the one that was bound.
func (l *Listener) Port() int { return l.listener.Addr().(*net.TCPAddr).Port }

// Close frees the port of a Listener that will not be served.
func (l *Listener) Close() error { return l.listener.Close() }

// Serve runs until ctx ends or Close is called. It then frees the port, ends every link, and returns nil.
func (l *Listener) Serve(ctx context.Context, jobs Jobs) error {
	var connections sync.WaitGroup
	defer connections.Wait()
	serving, cancel := context.WithCancel(ctx)
	defer cancel()
	context.AfterFunc(serving, func() { _ = l.Close() })
	for {
		conn, err := l.listener.Accept()
		switch {
		case err == nil:
			host, _, _ := net.SplitHostPort(conn.RemoteAddr().String())
			waiting := l.handshakes.Begin(source{host: host}, func() { _ = conn.Close() })
			connections.Go(func() { l.serve(serving, conn, waiting, jobs) })
		case errors.Is(err, net.ErrClosed):
			return nil
		default:
			l.refusals.Do(func() { l.log.Warn("cannot accept a job's connection", "error", err) })
			time.Sleep(acceptPause)
		}
	}
}

func (l *Listener) serve(ctx context.Context, conn net.Conn, waiting *tunnel.Handshake[source], jobs Jobs) {
	defer conn.Close()
	stop := context.AfterFunc(ctx, func() { _ = conn.Close() })
	defer stop()

	job, err := l.authenticate(conn, waiting, jobs)
	if err != nil {
		l.refusals.Do(func() {
			l.log.Info("refused a connection to the jobs' port", "address", conn.RemoteAddr().String(), "error", err)
		})
		return
	}
	defer job.session.abort()
	served := &servedJob{Job: job, finished: make(chan struct{})}
	defer close(served.finished)
	defer l.forget(served)
	if earlier := l.replace(served); earlier != nil {
		earlier.session.abort()
		<-earlier.finished
	}
	jobs.Connected(job)
	job.serve(jobs)
}

func (l *Listener) authenticate(socket net.Conn, waiting *tunnel.Handshake[source], jobs Jobs) (*Job, error) {
	defer waiting.End()
	timer := time.AfterFunc(handshakeTimeout, func() { _ = socket.Close() })
	defer timer.Stop()
	c, conn, err := readGreeting(socket, jobs.Key)
	if err != nil {
		return nil, err
	}
	waiting.Attribute(source{job: c.uid})
	s, err := c.handshakeAsAgent(conn)
	if err != nil {
		return nil, err
	}
	return &Job{uid: c.uid, session: s, inbound: semaphore.NewWeighted(MaxConnections)}, nil
}

func (l *Listener) replace(job *servedJob) (earlier *servedJob) {
	l.mu.Lock()
	defer l.mu.Unlock()
	earlier = l.latest[job.uid]
	l.latest[job.uid] = job
	return earlier
}

func (l *Listener) forget(job *servedJob) {
	l.mu.Lock()
	defer l.mu.Unlock()
	if l.latest[job.uid] == job {
		delete(l.latest, job.uid)
	}
}
