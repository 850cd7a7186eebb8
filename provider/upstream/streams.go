package upstream

import (
	"context"
	"errors"
	"fmt"
	"io"
	"math"
	"slices"
	"sync"
	"time"

	"github.com/virtual-kubelet/virtual-kubelet/log"
	"github.com/virtual-kubelet/virtual-kubelet/node/api"
	"k8s.io/apimachinery/pkg/types"
	utilexec "k8s.io/utils/exec"

	"github.com/vkubelet/vkubelet/provider"
)

// connectTimeout is how long Dial waits for PortForward to fail or to use its stream.
const connectTimeout = 5 * time.Second

// podStream is a log, exec, attach or forward of one pod. The provider is called by name,
// so that name goes to no other pod until the stream has ended or been cancelled.
type podStream struct {
	ctx   context.Context
	name  types.NamespacedName
	close func()
}

// openStream fails unless the provider has the pod. If container is set, it must be running.
func (a *adapter) openStream(ctx context.Context, uid types.UID, container string) (podStream, error) {
	a.mu.Lock()
	defer a.mu.Unlock()
	p := a.pods[uid]
	if p == nil {
		return podStream{}, provider.ErrNotFound
	}
	s := p.state
	status := findContainer(slices.Concat(containerLists(s.status)...), container)
	switch {
	case container != "" && (s.finished() || status != nil && (status.State.Terminated != nil || status.State.Waiting != nil)):
		return podStream{}, provider.ErrNotRunning
	case s.stage == stageDeleted:
		return podStream{}, provider.ErrNotFound
	case s.stage < stageCreated && !hasRun(s.status), a.queues[p.name].pods[0] != p:
		return podStream{}, provider.ErrNotStarted
	}
	streamCtx, cancel := context.WithCancel(log.WithLogger(p.streamsCtx, logger{a.host.Log.With("pod", p.name.String(), "uid", uid)}))
	unlink := context.AfterFunc(ctx, cancel)
	p.streams.Add(1)
	return podStream{ctx: streamCtx, name: p.name, close: func() {
		unlink()
		cancel()
		p.streams.Done()
	}}, nil
}

// drainStreams ends the streams of a pod that the provider no longer has.
func drainStreams(p *trackedPod) {
	defer p.endStreams()
	if p.streamsCtx.Err() != nil {
		return // The agent is stopping.
	}
	drained := make(chan struct{})
	go func() {
		p.streams.Wait()
		close(drained)
	}()
	select {
	case <-drained:
	case <-time.After(drainTimeout):
	}
}

// streamError translates the provider's error.
func streamError(err error) error {
	if exit, ok := errors.AsType[utilexec.ExitError](err); ok && exit.Exited() {
		if exit.ExitStatus() == 0 {
			return nil
		}
		return &provider.ExitError{Code: exit.ExitStatus()}
	}
	if isNotFound(err) {
		return fmt.Errorf("%w: %w", provider.ErrNotFound, err)
	}
	return err
}

// Logs implements provider.LogReader.
func (a *adapter) Logs(ctx context.Context, container provider.ContainerRef, opts provider.LogOptions, w io.Writer) error {
	if opts.Stream != "" {
		return errors.New("a virtual-kubelet provider cannot show stdout and stderr apart")
	}
	stream, err := a.openStream(ctx, container.Pod, "")
	if err != nil {
		return err
	}
	defer stream.close()
	// To a provider a tail of zero means all lines, so only what comes from now on is asked for.
	if opts.TailLines != nil && *opts.TailLines == 0 {
		if !opts.Follow {
			return nil
		}
		opts.Since = time.Now()
		opts.SinceSeconds = 0
	}
	return streamError(recovering(a.host.Log, func() error {
		logs, err := a.backend.provider.GetContainerLogs(stream.ctx, stream.name.Namespace, stream.name.Name, container.Name, logOptions(opts))
		if err != nil || logs == nil {
			return err
		}
		// Closing is what ends a read that ignores the context.
		closeLogs := sync.OnceFunc(func() { _ = recovering(a.host.Log, logs.Close) })
		defer closeLogs()
		defer context.AfterFunc(stream.ctx, closeLogs)()
		var source io.Reader = logs
		if opts.LimitBytes > 0 {
			source = io.LimitReader(logs, opts.LimitBytes)
		}
		if _, err := io.Copy(streamWriter{stream.ctx, w}, source); stream.ctx.Err() == nil {
			return err
		}
		return nil
	}))
}

func logOptions(opts provider.LogOptions) api.ContainerLogOpts {
	converted := api.ContainerLogOpts{
		Follow:       opts.Follow,
		Previous:     opts.Previous,
		Timestamps:   opts.Timestamps,
		LimitBytes:   int(min(opts.LimitBytes, math.MaxInt)),
		SinceSeconds: int(min(opts.SinceSeconds, math.MaxInt)),
	}
	if opts.TailLines != nil {
		converted.Tail = int(min(*opts.TailLines, math.MaxInt))
	}
	if opts.SinceSeconds == 0 {
		converted.SinceTime = opts.Since
	}
	return converted
}

// streamWriter takes nothing once its stream has ended, when the output may be a later pod's.
type streamWriter struct {
	ctx context.Context
	out io.Writer
}

func (w streamWriter) Write(p []byte) (int, error) {
	if err := w.ctx.Err(); err != nil {
		return 0, err
	}
	return w.out.Write(p)
}

// Close does nothing, as the kubelet API closes the client's streams.
func (streamWriter) Close() error { return nil }

// Exec implements provider.Executor.
func (a *adapter) Exec(ctx context.Context, container provider.ContainerRef, command []string, streams provider.Streams) error {
	return a.runAttached(ctx, container, streams, func(s podStream, attach api.AttachIO) error {
		return a.backend.provider.RunInContainer(s.ctx, s.name.Namespace, s.name.Name, container.Name, command, attach)
	})
}

// Attach implements provider.Attacher.
func (a *adapter) Attach(ctx context.Context, container provider.ContainerRef, streams provider.Streams) error {
	return a.runAttached(ctx, container, streams, func(s podStream, attach api.AttachIO) error {
		return a.backend.provider.AttachToContainer(s.ctx, s.name.Namespace, s.name.Name, container.Name, attach)
	})
}

func (a *adapter) runAttached(ctx context.Context, container provider.ContainerRef, streams provider.Streams, run func(podStream, api.AttachIO) error) error {
	stream, err := a.openStream(ctx, container.Pod, container.Name)
	if err != nil {
		return err
	}
	defer stream.close()
	attach := attachIO{ctx: stream.ctx, streams: streams}
	if streams.TTY {
		attach.resize = make(chan api.TermSize)
		go attach.forwardSizes()
	}
	return streamError(recovering(a.host.Log, func() error { return run(stream, attach) }))
}

// attachIO is upstream's api.AttachIO.
type attachIO struct {
	ctx     context.Context
	streams provider.Streams
	// resize is never closed, as upstream's is not.
	resize chan api.TermSize
}

func (a attachIO) Stdin() io.Reader            { return a.streams.Stdin }
func (a attachIO) Stdout() io.WriteCloser      { return a.output(a.streams.Stdout) }
func (a attachIO) Stderr() io.WriteCloser      { return a.output(a.streams.Stderr) }
func (a attachIO) TTY() bool                   { return a.streams.TTY }
func (a attachIO) Resize() <-chan api.TermSize { return a.resize }

func (a attachIO) output(w io.Writer) io.WriteCloser {
	if w == nil {
		return nil
	}
	return streamWriter{a.ctx, w}
}

func (a attachIO) forwardSizes() {
	for {
		select {
		case <-a.ctx.Done():
			return
		case size, open := <-a.streams.Resize:
			if !open {
				return
			}
			select {
			case a.resize <- api.TermSize{Width: size.Width, Height: size.Height}:
			case <-a.ctx.Done():
			}
		}
	}
}

// Dial implements provider.Dialer. PortForward copies for as long as the connection
// lasts, so it runs in the background, on the other end of a pair of pipes.
func (a *adapter) Dial(ctx context.Context, pod types.UID, port int32) (io.ReadWriteCloser, error) {
	// ctx bounds the dialling only.
	connCtx, hangUp := context.WithCancel(context.WithoutCancel(ctx))
	stream, err := a.openStream(connCtx, pod, "")
	if err != nil {
		hangUp()
		return nil, err
	}
	fromPod, toClient := io.Pipe()
	fromClient, toPod := io.Pipe()
	used := make(chan struct{})
	client := &pipeEnd{in: fromPod, out: toPod, onUse: func() {}}
	server := &pipeEnd{in: fromClient, out: toClient, onUse: sync.OnceFunc(func() { close(used) })}
	context.AfterFunc(stream.ctx, func() {
		_ = fromClient.Close()
		_ = toClient.Close()
	})

	ended := make(chan error, 1)
	go func() {
		defer stream.close()
		ended <- recovering(a.host.Log, func() error {
			return a.backend.provider.PortForward(stream.ctx, stream.name.Namespace, stream.name.Name, port, server)
		})
	}()
	select {
	case err = <-ended:
	case <-ctx.Done():
		err = ctx.Err()
	case <-used:
	case <-time.After(connectTimeout):
	}
	if err != nil {
		hangUp()
		return nil, streamError(err)
	}
	return forwardedConn{client, hangUp}, nil
}

// pipeEnd is one end of a forwarded connection. As with the stream that upstream gives a
// provider, Close ends its output only.
type pipeEnd struct {
	in    *io.PipeReader
	out   *io.PipeWriter
	onUse func()
}

func (p *pipeEnd) Read(b []byte) (int, error) {
	p.onUse()
	return p.in.Read(b)
}

func (p *pipeEnd) Write(b []byte) (int, error) {
	p.onUse()
	return p.out.Write(b)
}

func (p *pipeEnd) Close() error { return p.out.Close() }

// forwardedConn is the client's end.
type forwardedConn struct {
	*pipeEnd
	hangUp context.CancelFunc
}

func (c forwardedConn) CloseWrite() error { return c.pipeEnd.Close() }

func (c forwardedConn) Close() error {
	c.hangUp()
	return nil
}
