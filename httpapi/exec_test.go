package httpapi_test

import (
	"bytes"
	"context"
	"errors"
	"fmt"
	"io"
	"net/url"
	"os/exec"
	"strings"
	"testing"

	"k8s.io/client-go/tools/remotecommand"
	utilexec "k8s.io/client-go/util/exec"

	"github.com/vkubelet/vkubelet/provider"
)

// stream speaks v4 over WebSocket too: the API server turns kubectl's v5 into SPDY.
func (n *node) stream(ctx context.Context, protocol, path string, opts remotecommand.StreamOptions) error {
	target, err := url.Parse(n.config.Host + path)
	if err != nil {
		return err
	}
	executor, err := remotecommand.NewSPDYExecutor(n.config, "POST", target)
	if protocol == "WebSocket" {
		executor, err = remotecommand.NewWebSocketExecutorForProtocols(n.config, "GET", target.String(), "v4.channel.k8s.io")
	}
	if err != nil {
		return err
	}
	return executor.StreamWithContext(ctx, opts)
}

func eachProtocol(t *testing.T, test func(t *testing.T, protocol string)) {
	for _, protocol := range []string{"SPDY", "WebSocket"} {
		t.Run(protocol, func(t *testing.T) { test(t, protocol) })
	}
}

func TestExecCarriesOutputAndExitCode(t *testing.T) {
	eachProtocol(t, func(t *testing.T, protocol string) {
		n := startNode(t, backend{run: func(_ context.Context, command []string, s provider.Streams) error {
			if s.Stdin != nil || s.Resize != nil || s.TTY {
				return errors.New("got a stream that was not asked for")
			}
			_, _ = fmt.Fprintf(s.Stdout, "%q", command)
			_, _ = io.WriteString(s.Stderr, "oops")
			return fmt.Errorf("waiting: %w", &provider.ExitError{Code: 42})
		}})
		var stdout, stderr bytes.Buffer
		opts := remotecommand.StreamOptions{Stdout: &stdout, Stderr: &stderr}
		err := n.stream(t.Context(), protocol, "/exec/default/web/uid-1/app?output=1&error=1&command=echo&command=&command=a+b%3B", opts)
		if exit, ok := errors.AsType[utilexec.CodeExitError](err); !ok || exit.Code != 42 {
			t.Errorf("got %v, want exit code 42", err)
		}
		if stdout.String() != `["echo" "" "a b;"]` || stderr.String() != "oops" {
			t.Errorf("got stdout %q and stderr %q", &stdout, &stderr)
		}
		// An attach ends well however the container does.
		must(t, n.stream(t.Context(), protocol, "/attach/default/web/app?output=1&error=1", opts))
	})
}

func TestExecAnswersAfterStdinEnds(t *testing.T) {
	n := startNode(t, backend{run: func(_ context.Context, _ []string, s provider.Streams) error {
		input, err := io.ReadAll(s.Stdin)
		if err == nil {
			_, err = s.Stdout.Write(input)
		}
		return err
	}})
	input := strings.Repeat("0123456789abcdef", 1<<17)
	var stdout strings.Builder
	must(t, n.stream(t.Context(), "SPDY", "/exec/default/web/app?input=1&output=1&command=cat",
		remotecommand.StreamOptions{Stdin: strings.NewReader(input), Stdout: &stdout}))
	if stdout.String() != input {
		t.Errorf("got %d bytes back, want the %d sent", stdout.Len(), len(input))
	}
}

type zeros struct{}

func (zeros) Read(p []byte) (int, error) {
	clear(p)
	return len(p), nil
}

func TestExecLosesNoOutputToUnreadInput(t *testing.T) {
	const size = 8 << 20
	n := startNode(t, backend{run: func(_ context.Context, _ []string, s provider.Streams) error {
		_, _ = io.CopyN(s.Stdout, zeros{}, size)
		return &provider.ExitError{Code: 3}
	}})
	var stdout bytes.Buffer
	err := n.stream(t.Context(), "SPDY", "/exec/default/web/app?input=1&output=1&command=dump",
		remotecommand.StreamOptions{Stdin: io.LimitReader(zeros{}, 4*size), Stdout: &stdout})
	if exit, ok := errors.AsType[utilexec.CodeExitError](err); !ok || exit.Code != 3 || stdout.Len() != size {
		t.Errorf("got %d bytes and %v, want %d and exit code 3", stdout.Len(), err, size)
	}
}

type sizeQueue chan *remotecommand.TerminalSize

func (q sizeQueue) Next() *remotecommand.TerminalSize { return <-q }

func TestAttachWithATerminal(t *testing.T) {
	eachProtocol(t, func(t *testing.T, protocol string) {
		n := startNode(t, backend{run: func(_ context.Context, _ []string, s provider.Streams) error {
			key := make([]byte, 1)
			if _, err := s.Stdin.Read(key); err != nil {
				return err
			}
			for size := range s.Resize {
				if size.Width == 100 {
					_, err := fmt.Fprint(s.Stdout, string(key), size, s.TTY, s.Stderr)
					return err
				}
			}
			return errors.New("the last size never came")
		}})
		sizes := make(sizeQueue)
		stdin, keyboard := io.Pipe()
		defer func() { _ = keyboard.Close() }()
		go func() {
			// Sizes that nobody has read yet must not hold up the key.
			for width := range uint16(101) {
				sizes <- &remotecommand.TerminalSize{Width: width, Height: 24}
			}
			close(sizes)
			_, _ = io.WriteString(keyboard, "q")
		}()
		var stdout strings.Builder
		must(t, n.stream(t.Context(), protocol, "/attach/default/web/app?input=1&output=1&error=1&tty=1",
			remotecommand.StreamOptions{Stdin: stdin, Stdout: &stdout, Tty: true, TerminalSizeQueue: sizes}))
		if want := "q{100 24} true <nil>"; stdout.String() != want {
			t.Errorf("got %q, want %q", &stdout, want)
		}
	})
}

// signal reports each write that holds something.
type signal chan struct{}

func (s signal) Write(p []byte) (int, error) {
	if len(p) > 0 {
		s <- struct{}{}
	}
	return len(p), nil
}

func TestExecEndsWithItsClientOrTheServer(t *testing.T) {
	eachProtocol(t, func(t *testing.T, protocol string) {
		started, cancelled, results := make(signal), make(chan struct{}, 1), make(chan error, 1)
		n := startNode(t, backend{run: func(ctx context.Context, _ []string, s provider.Streams) error {
			_, _ = io.WriteString(s.Stdout, "!")
			<-ctx.Done()
			cancelled <- struct{}{}
			return nil
		}})
		start := func(ctx context.Context) {
			go func() {
				results <- n.stream(ctx, protocol, "/exec/default/web/app?input=1&output=1&command=sleep",
					remotecommand.StreamOptions{Stdin: strings.NewReader("never read"), Stdout: started})
			}()
			await(t, started)
		}

		ctx, leave := context.WithCancel(t.Context())
		start(ctx)
		leave()
		await(t, cancelled)
		_ = await(t, results)

		start(t.Context())
		n.stop()
		await(t, cancelled)
		if err := await(t, results); err == nil || !strings.Contains(err.Error(), "shutting down") {
			t.Errorf("got %v, want to hear of the shutdown", err)
		}
	})
}

func TestExecFailureReachesTheClient(t *testing.T) {
	n := startNode(t, backend{run: func(ctx context.Context, command []string, _ provider.Streams) error {
		return exec.CommandContext(ctx, command[0], command[1:]...).Run()
	}})
	for program, reason := range map[string]string{"no-such": "executable file not found", "/no/such": "no such file"} {
		err := n.stream(t.Context(), "SPDY", "/exec/default/web/app?output=1&command="+program,
			remotecommand.StreamOptions{Stdout: io.Discard})
		if err == nil || !strings.Contains(err.Error(), reason) || !strings.Contains(err.Error(), program) {
			t.Errorf("got %v, want %q and the program", err, reason)
		}
	}
}

func TestStreamClientHearsWhichParameterIsBad(t *testing.T) {
	eachProtocol(t, func(t *testing.T, protocol string) {
		n := startNode(t, backend{})
		for query, name := range map[string]string{"output=1&command=": "command", "output=1&command=ls&tty=a:%20b": "tty"} {
			err := n.stream(t.Context(), protocol, "/exec/default/web/app?"+query, remotecommand.StreamOptions{Stdout: io.Discard})
			if want := "invalid parameter " + name; err == nil || !strings.Contains(err.Error(), want) {
				t.Errorf("%s: got %v, want %q", query, err, want)
			}
		}
	})
}
