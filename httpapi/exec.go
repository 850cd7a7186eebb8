package httpapi

import (
	"context"
	"errors"
	"io"
	"net/http"
	"time"

	"k8s.io/cri-streaming/pkg/streaming/remotecommand"
	utilexec "k8s.io/utils/exec"

	"github.com/vkubelet/vkubelet/provider"
)

func (k *kubelet) exec(w http.ResponseWriter, r *http.Request) error {
	executor, ok := k.Provider.(provider.Executor)
	if support, declared := k.Provider.(provider.StreamSupport); !ok || declared && !support.CanExec() {
		return unsupported("exec")
	}
	q := parseQuery(r)
	command := q.Values["command"]
	if q.Get("command") == "" {
		q.reject("command", "is required")
	}
	return k.serveCommand(w, r, q, func(ctx context.Context, container provider.ContainerRef, streams provider.Streams) error {
		err := executor.Exec(ctx, container, command, streams)
		if exit, ok := errors.AsType[*provider.ExitError](err); ok {
			return utilexec.CodeExitError{Err: exit, Code: exit.Code}
		}
		return err
	}, func(w http.ResponseWriter, r *http.Request, s *commandSession) {
		remotecommand.ServeExec(w, r, s, "", "", "", nil, &s.opts, streamIdleTimeout, streamCreationTimeout, remotecommand.SupportedStreamingProtocols)
	})
}

func (k *kubelet) attach(w http.ResponseWriter, r *http.Request) error {
	attacher, ok := k.Provider.(provider.Attacher)
	if support, declared := k.Provider.(provider.StreamSupport); !ok || declared && !support.CanAttach() {
		return unsupported("attach")
	}
	return k.serveCommand(w, r, parseQuery(r), func(ctx context.Context, container provider.ContainerRef, streams provider.Streams) error {
		err := attacher.Attach(ctx, container, streams)
		if _, ok := errors.AsType[*provider.ExitError](err); ok {
			return nil // kubectl takes the exit code from the pod's status
		}
		return err
	}, func(w http.ResponseWriter, r *http.Request, s *commandSession) {
		remotecommand.ServeAttach(w, r, s, "", "", "", &s.opts, streamIdleTimeout, streamCreationTimeout, remotecommand.SupportedStreamingProtocols)
	})
}

type commandFunc func(context.Context, provider.ContainerRef, provider.Streams) error

func (k *kubelet) serveCommand(w http.ResponseWriter, r *http.Request, q *query, run commandFunc, serve func(http.ResponseWriter, *http.Request, *commandSession)) error {
	opts, err := streamOptions(q)
	if err != nil {
		return err
	}
	_, container, err := k.findContainer(r)
	if err != nil {
		return err
	}
	return k.upgraded(w, r, func(w *hijacker, r *http.Request) {
		hangUp := func() { w.conn.abort() }
		serve(w, r, &commandSession{container: container, opts: opts, run: run, stopping: k.stopping, hangUp: hangUp})
	})
}

func streamOptions(q *query) (remotecommand.Options, error) {
	opts := remotecommand.Options{
		Stdin:  q.flag(remotecommand.ExecStdinParam),
		Stdout: q.flag(remotecommand.ExecStdoutParam),
		Stderr: q.flag(remotecommand.ExecStderrParam),
		TTY:    q.flag(remotecommand.ExecTTYParam),
	}
	opts.Stderr = opts.Stderr && !opts.TTY
	if q.err == nil && !opts.Stdin && !opts.Stdout && !opts.Stderr {
		return opts, refusef(http.StatusBadRequest, "at least one of the parameters input, output and error must be 1")
	}
	return opts, q.err
}

// commandSession is one exec or attach, in the shape that the streaming library calls.
type commandSession struct {
	container provider.ContainerRef
	opts      remotecommand.Options
	run       commandFunc
	stopping  context.Context
	hangUp    func()
}

func (s *commandSession) ExecInContainer(ctx context.Context, _, _, _ string, _ []string, stdin io.Reader, stdout, stderr io.WriteCloser, tty bool, resize <-chan remotecommand.TerminalSize, _ time.Duration) error {
	return s.AttachContainer(ctx, "", "", "", stdin, stdout, stderr, tty, resize)
}

func (s *commandSession) AttachContainer(ctx context.Context, _, _, _ string, stdin io.Reader, stdout, stderr io.WriteCloser, tty bool, resize <-chan remotecommand.TerminalSize) error {
	// Over WebSocket the library passes every stream, asked for or not.
	streams := provider.Streams{TTY: tty}
	if s.opts.Stdin {
		streams.Stdin = stdin
	}
	if s.opts.Stdout {
		streams.Stdout = stdout
	}
	if s.opts.Stderr {
		streams.Stderr = stderr
	}
	if resize != nil {
		if sizes := latestSize(resize); tty {
			streams.Resize = sizes
		}
	}
	err := s.run(ctx, s.container, streams)
	switch {
	case s.stopping.Err() != nil:
		return errShuttingDown
	case ctx.Err() != nil:
		// The library would log an error, although the client merely left. Hanging up
		// keeps it from reporting success instead.
		s.hangUp()
		err = nil
	}
	return err
}

// latestSize never lets sizes queue up: one that nobody reads would block stdin,
// which shares its connection.
func latestSize(sizes <-chan remotecommand.TerminalSize) <-chan provider.TerminalSize {
	latest := make(chan provider.TerminalSize, 1)
	go func() {
		defer close(latest)
		for size := range sizes {
			select {
			case <-latest:
			default:
			}
			latest <- provider.TerminalSize{Width: size.Width, Height: size.Height}
		}
	}()
	return latest
}
