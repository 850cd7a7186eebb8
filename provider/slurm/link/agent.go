package link

import (
	"context"
	"errors"
	"fmt"
	"io"
	"net"
	"time"

	"golang.org/x/sync/semaphore"
	"k8s.io/apimachinery/pkg/types"
	stats "k8s.io/kubelet/pkg/apis/stats/v1alpha1"

	"github.com/vkubelet/vkubelet/provider"
	"github.com/vkubelet/vkubelet/provider/slurm/spool"
)

// Pod is what a job offers the agent. Calls overlap.
type Pod interface {
	provider.LogReader
	provider.Executor
	provider.Attacher
	provider.Dialer
	provider.ServiceDialer
	provider.StatsReader
	// SetManifest may be given a Manifest after a later one, so it compares revisions.
	SetManifest(*spool.Manifest)
}

// Agent is the job's end of a link. Its methods are safe for concurrent use.
type Agent struct {
	uid     types.UID
	pod     Pod
	session *session
	// measuring lets in one call of Stats. That reads the shared folder, and keeps a thread for as long as that hangs.
	measuring *semaphore.Weighted
}

// Connect authenticates both ends of conn, and then serves pod until the link ends. It takes
// over conn, even if it fails. ctx bounds the handshake only.
func Connect(ctx context.Context, conn net.Conn, uid types.UID, key []byte, pod Pod) (*Agent, error) {
	c, err := newCredentials(uid, key)
	if err != nil {
		return nil, errors.Join(err, conn.Close())
	}
	ctx, cancel := context.WithTimeout(ctx, handshakeTimeout)
	defer cancel()
	stop := context.AfterFunc(ctx, func() { _ = conn.Close() })
	s, err := c.handshakeAsJob(conn)
	if !stop() {
		err = ctx.Err()
	}
	if err != nil {
		return nil, fmt.Errorf("%s did not answer as this pod's agent: %w", conn.RemoteAddr(), err)
	}
	a := &Agent{uid: uid, pod: pod, session: s, measuring: semaphore.NewWeighted(1)}
	go s.serve(maxCalls, map[string]handler{
		callManifest: withRequest(spool.MaxManifestSize, a.manifest),
		callLogs:     withRequest(maxRequestSize, a.logs),
		callExec:     withRequest(maxRequestSize, a.exec),
		callAttach:   withRequest(maxRequestSize, a.attach),
		callDial:     withRequest(maxRequestSize, a.dial),
		callStats:    withRequest(maxRequestSize, a.stats),
		callDialPod:  withRequest(maxRequestSize, a.dialPod),
	})
	return a, nil
}

// Report returns once the agent has the Report.
func (a *Agent) Report(ctx context.Context, report *spool.Report) error {
	return tell(ctx, a.session, callReport, report, spool.MaxReportSize)
}

// Refresh has the agent resolve the pod's inputs again.
func (a *Agent) Refresh(ctx context.Context) (*spool.Manifest, error) {
	manifest, err := ask[spool.Manifest](ctx, a.session, callRefresh, spool.MaxManifestSize)
	if err == nil {
		err = a.check(manifest)
	}
	if err != nil {
		return nil, err
	}
	return manifest, nil
}

// DialExport connects the pod to an exported Service. ctx bounds the dialling only.
func (a *Agent) DialExport(ctx context.Context, service types.NamespacedName, port int32) (*Conn, error) {
	call, err := begin(ctx, a.session, callDialExport, exportRequest{Namespace: service.Namespace, Name: service.Name, Port: port}, maxExportRequestSize)
	if err == nil {
		err = call.awaitConnected(ctx)
	}
	if err != nil {
		return nil, err
	}
	return a.session.newConn(call), nil
}

// Done is closed when the link has ended.
func (a *Agent) Done() <-chan struct{} { return a.session.life.Done() }

// Close waits a few seconds at most for the streams to finish, and ends the link. A job calls
// it before it exits, so that a client gets the end of a log.
func (a *Agent) Close() { a.session.shutDown() }

func (a *Agent) check(manifest *spool.Manifest) error {
	if manifest.Pod == nil || manifest.Pod.UID != a.uid {
		return fmt.Errorf("the manifest is not that of pod %s", a.uid)
	}
	return nil
}

func (a *Agent) manifest(_ context.Context, _ *stream, manifest *spool.Manifest) error {
	if err := a.check(manifest); err != nil {
		return err
	}
	a.pod.SetManifest(manifest)
	return nil
}

func (a *Agent) container(name string) provider.ContainerRef {
	return provider.ContainerRef{Pod: a.uid, Name: name}
}

func (a *Agent) logs(ctx context.Context, s *stream, request *logsRequest) error {
	return a.pod.Logs(ctx, a.container(request.Container), request.Options, s)
}

func (a *Agent) exec(ctx context.Context, s *stream, request *commandRequest) error {
	if len(request.Command) == 0 {
		return errors.New("an exec needs a command")
	}
	command := make([]string, len(request.Command))
	for i, word := range request.Command {
		command[i] = string(word)
	}
	return a.pod.Exec(ctx, a.container(request.Container), command, request.streams(s))
}

func (a *Agent) attach(ctx context.Context, s *stream, request *commandRequest) error {
	return a.pod.Attach(ctx, a.container(request.Container), request.streams(s))
}

func (r *commandRequest) streams(s *stream) provider.Streams {
	streams := provider.Streams{TTY: r.TTY}
	if r.Stdin {
		streams.Stdin = s
	}
	if r.Stdout {
		streams.Stdout = s
	}
	if r.Stderr {
		streams.Stderr = s.channel.Stderr()
	}
	if r.TTY {
		streams.Resize = s.sizes
	}
	return streams
}

func (a *Agent) dial(ctx context.Context, s *stream, request *dialRequest) error {
	conn, err := a.pod.Dial(ctx, a.uid, request.Port)
	if err != nil {
		return err
	}
	defer conn.Close()
	if _, err := s.channel.SendRequest(noticeConnected, false, nil); err != nil {
		return err
	}
	delivered := make(chan struct{})
	go func() {
		defer close(delivered)
		_, err := io.Copy(conn, s)
		if halfCloser, ok := conn.(interface{ CloseWrite() error }); ok && err == nil {
			_ = halfCloser.CloseWrite()
		}
	}()
	// As over TCP, what the client wrote before it closed is still delivered.
	stop := context.AfterFunc(ctx, func() {
		select {
		case <-delivered:
		case <-time.After(lingerTimeout):
		}
		_ = conn.Close()
	})
	defer stop()

	if _, err := io.Copy(s, conn); err != nil {
		return err
	}
	err = s.CloseWrite()
	<-delivered
	return err
}

func (a *Agent) dialPod(ctx context.Context, s *stream, request *dialRequest) error {
	conn, err := a.pod.DialPod(ctx, a.uid, request.Port)
	if err != nil {
		return err
	}
	return a.session.carry(s, conn)
}

func (a *Agent) stats(ctx context.Context, s *stream, _ *emptyRequest) error {
	if err := a.measuring.Acquire(ctx, 1); err != nil {
		return err
	}
	summary, err := a.pod.Stats(ctx)
	a.measuring.Release(1)
	if err != nil {
		return err
	}
	return writeMessage(s, stats.Summary{Pods: summary.Pods}, maxStatsSize)
}
