package keeper

import (
	"context"
	"errors"
	"io"
	"strings"
	"testing"

	"github.com/vkubelet/vkubelet/provider"
)

func TestExecStreamsAndExitCode(t *testing.T) {
	n := newNode(t)
	var out, errs screen
	for script, code := range map[string]int{"cat; echo oops >&2; exit 3": 3, "kill -TERM $$": 143} {
		streams := provider.Streams{Stdin: strings.NewReader(sequence(50000)), Stdout: &out, Stderr: &errs}
		err := Exec(t.Context(), n.shell("", script), streams)
		if exit, ok := errors.AsType[*provider.ExitError](err); !ok || exit.Code != code {
			t.Errorf("%s: got %v, want code %d", script, err, code)
		}
	}
	wantText(t, out.String(), sequence(50000))
	wantText(t, errs.String(), "oops\n")
}

func TestExecInheritsNoEnvironment(t *testing.T) {
	t.Parallel()
	var out screen
	check(t, Exec(t.Context(), Spec{Args: []string{"env"}}, provider.Streams{Stdout: &out}))
	wantText(t, out.String(), "")
}

func TestExecInTerminal(t *testing.T) {
	n := newNode(t)
	openSession(t, true, func(streams provider.Streams) error {
		return Exec(t.Context(), n.shell("", terminalScript), streams)
	}).driveTerminal(t)
	check(t, Exec(t.Context(), n.shell("", "exec <&- >&- 2>&-; sleep 0.1"), provider.Streams{TTY: true}))
}

func TestExecOutwaitsNeitherStdinNorBackgroundChild(t *testing.T) {
	n := newNode(t)
	s := openSession(t, false, func(streams provider.Streams) error {
		return Exec(t.Context(), n.shell("", "sleep 1000 & echo $! >child; echo done"), streams)
	})
	check(t, <-s.result)
	wantText(t, s.out.String(), "done\n")
	if !n.process("child").running() {
		t.Error("the background child was killed")
	}
}

func TestCancelledExecEndsItsSession(t *testing.T) {
	n := newNode(t)
	ctx, cancel := context.WithCancel(t.Context())
	s := openSession(t, false, func(streams provider.Streams) error {
		return Exec(ctx, n.shell("", "(sleep 1000 & echo $! >child); echo $$ >main; sleep 1000"), streams)
	})
	child, main := n.process("child"), n.process("main")
	cancel()
	if err := <-s.result; !errors.Is(err, context.Canceled) {
		t.Errorf("got %v", err)
	}
	wantEnded(t, child, main)
}

func TestExecEndsWhenClientGoes(t *testing.T) {
	t.Parallel()
	client, out := io.Pipe()
	check(t, client.Close())
	if err := Exec(t.Context(), Spec{Args: []string{"yes"}}, provider.Streams{Stdout: out}); !errors.Is(err, io.ErrClosedPipe) {
		t.Errorf("got %v", err)
	}
}

func TestExecThatSendsNoTerminal(t *testing.T) {
	n := newNode(t)
	for script, want := range map[string]string{"exit 4": (&provider.ExitError{Code: 4}).Error(), "exit 0": "receive the command's terminal"} {
		spec := n.shell("", script)
		spec.ConsoleSocket = "console"
		wantError(t, Exec(t.Context(), spec, provider.Streams{TTY: true}), want)
	}
}
