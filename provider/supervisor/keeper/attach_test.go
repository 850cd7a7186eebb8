package keeper

import (
	"context"
	"errors"
	"io"
	"strings"
	"testing"

	"github.com/vkubelet/vkubelet/provider"
)

// session is a client's side of an attach or an exec.
type session struct {
	keys   *io.PipeWriter
	sizes  chan provider.TerminalSize
	out    screen
	errs   screen
	result chan error
}

func openSession(t *testing.T, tty bool, run func(provider.Streams) error) *session {
	stdin, keys := io.Pipe()
	t.Cleanup(func() { _ = keys.Close() })
	s := &session{keys: keys, sizes: make(chan provider.TerminalSize), result: make(chan error, 1)}
	go func() {
		s.result <- run(provider.Streams{Stdin: stdin, Stdout: &s.out, Stderr: &s.errs, TTY: tty, Resize: s.sizes})
	}()
	return s
}

func (s *session) send(text string) { must(io.WriteString(s.keys, text)) }

func (n *node) attach(ctx context.Context, id string) *session {
	return openSession(n.t, false, func(streams provider.Streams) error { return n.Attach(ctx, id, streams) })
}

func TestSeveralAttachesShareLiveOutput(t *testing.T) {
	n := newNode(t)
	spec := n.shell("a", `echo early; while read -r line && [ "$line" != quit ]; do echo "out $line"; echo "err $line" >&2; done`)
	spec.Stdin = true
	n.start(spec)
	n.printed("a", "early")

	ctx, leave := context.WithCancel(t.Context())
	first := n.attach(ctx, "a")
	first.send("1\n")
	first.errs.shows(t, "err 1")
	first.out.shows(t, "out 1")
	second := n.attach(t.Context(), "a")
	second.send("2\n")
	first.out.shows(t, "out 2")
	check(t, first.keys.Close())
	leave()
	if err := <-first.result; !errors.Is(err, context.Canceled) {
		t.Errorf("the client that left got %v", err)
	}

	second.send("3\nquit\n")
	check(t, <-second.result)
	wantText(t, first.out.String(), "out 1\nout 2\n")
	wantText(t, second.out.String()+second.errs.String(), "out 2\nout 3\nerr 2\nerr 3\n")
	n.wantExit("a", 0)
	for _, id := range []string{"a", "unknown"} {
		if err := n.Attach(t.Context(), id, provider.Streams{}); !errors.Is(err, provider.ErrNotRunning) {
			t.Errorf("attach to %s: %v", id, err)
		}
	}
}

func TestStdinOnce(t *testing.T) {
	n := newNode(t)
	n.run()
	spec := n.spec("a", "cat")
	spec.Stdin, spec.StdinOnce = true, true
	n.start(spec)
	var out screen
	check(t, n.Attach(t.Context(), "a", provider.Streams{Stdin: strings.NewReader(sequence(50000)), Stdout: &out}))
	wantText(t, out.String(), sequence(50000))
	n.wantExit("a", 0)

	n.start(n.spec("no-stdin", "cat"))
	n.wantExit("no-stdin", 0)
}

const terminalScript = `until [ "$(stty size 2>/dev/null </dev/tty)" = "40 100" ]; do sleep 0.02; done; echo sized >&2; read -r line; echo "got $line"`

func (s *session) driveTerminal(t *testing.T) {
	t.Helper()
	s.sizes <- provider.TerminalSize{Width: 100, Height: 40}
	s.out.shows(t, "sized")
	s.send("keys\n")
	check(t, <-s.result)
	wantText(t, s.out.String(), "sized\r\nkeys\r\ngot keys\r\n")
}

func TestAttachToTerminal(t *testing.T) {
	n := newNode(t)
	spec := n.shell("a", terminalScript)
	spec.Stdin, spec.StdinOnce, spec.TTY = true, true, true
	n.start(spec)
	n.attach(t.Context(), "a").driveTerminal(t)
	n.wantExit("a", 0)
	n.printed("a", "got keys")
}

func TestStalledClientBlocksNothing(t *testing.T) {
	n := newNode(t)
	const size = 12 << 20 // three times what the keeper queues for a client
	spec := n.shell("a", "read -r line; head -c 12582912 /dev/zero")
	spec.Stdin = true
	n.start(spec)
	stalled, out := io.Pipe()
	result := make(chan error)
	go func() {
		err := n.Attach(t.Context(), "a", provider.Streams{Stdin: strings.NewReader("go\n"), Stdout: out})
		result <- errors.Join(err, out.Close())
	}()
	n.wantExit("a", 0)
	if logged := len(n.output("a", provider.Stdout)); logged != size {
		t.Errorf("the log has %d bytes, want %d", logged, size)
	}
	must(io.Copy(io.Discard, stalled))
	wantError(t, <-result, "fell too far behind")
}
