package keeper

import (
	"context"
	"errors"
	"slices"
	"strings"
	"testing"

	"github.com/vkubelet/vkubelet/provider"
)

// execIn starts a container, and returns a function that runs scripts in it.
func (e *engine) execIn(spec Spec) func(context.Context, string, provider.Streams) error {
	e.start(spec)
	return func(ctx context.Context, script string, streams provider.Streams) error {
		args := slices.Concat(e.runtime, []string{"exec", "--cwd", "/work"})
		command := Spec{Env: spec.Env, Bundle: spec.Bundle, Dir: spec.Bundle}
		if streams.TTY {
			args = append(args, "--tty")
		}
		// Only a detached runc takes a console socket.
		if streams.TTY && strings.HasSuffix(e.runtime[0], "crun") {
			command.ConsoleSocket = "exec.sock"
			args = append(args, "--console-socket", command.ConsoleSocket)
		}
		command.Args = slices.Concat(args, []string{spec.ID, "sh", "-c", script})
		return Exec(ctx, command, streams)
	}
}

func TestExecInContainer(t *testing.T) {
	withEachRuntime(t, func(t *testing.T, e *engine) {
		run := e.execIn(e.container("exec sleep 1000"))
		var out, errs screen
		for script, code := range map[string]int{"cat >/dev/stdout; echo oops >/dev/stderr; exit 3": 3, "kill -TERM $$": 143} {
			err := run(t.Context(), script, provider.Streams{Stdin: strings.NewReader(sequence(50000)), Stdout: &out, Stderr: &errs})
			if exit, ok := errors.AsType[*provider.ExitError](err); !ok || exit.Code != code {
				t.Errorf("%s: got %v, want code %d", script, err, code)
			}
		}
		wantText(t, out.String(), sequence(50000))
		wantText(t, errs.String(), "oops\n")
		check(t, run(t.Context(), "cat; echo unheard >/dev/stdout", provider.Streams{}))
	})
}

func TestExecInContainerTerminal(t *testing.T) {
	withEachRuntime(t, func(t *testing.T, e *engine) {
		run := e.execIn(e.container("exec sleep 1000"))
		openSession(t, true, func(streams provider.Streams) error {
			return run(t.Context(), terminalScript, streams)
		}).driveTerminal(t)

		var out screen
		check(t, run(t.Context(), "seq 1 20000", provider.Streams{TTY: true, Stdout: &out}))
		// runc doubles the carriage returns of what is written while it sets up its relay.
		wantText(t, strings.ReplaceAll(out.String(), "\r\r", "\r"), strings.ReplaceAll(sequence(20000), "\n", "\r\n"))

		var early screen
		check(t, run(t.Context(), "cat >typed", provider.Streams{TTY: true, Stdin: strings.NewReader("early\n\x04"), Stdout: &early}))
		wantText(t, early.String(), "early\r\n")

		err := run(t.Context(), "exit 9", provider.Streams{TTY: true})
		if exit, ok := errors.AsType[*provider.ExitError](err); !ok || exit.Code != 9 {
			t.Errorf("got %v, want code 9", err)
		}
	})
}

func TestCancelledExecDiesInContainer(t *testing.T) {
	withEachRuntime(t, func(t *testing.T, e *engine) {
		spec := e.container("exec sleep 1000", withHostPIDs)
		run := e.execIn(spec)
		for name, tty := range map[string]bool{"pipes": false, "terminal": true} {
			ctx, cancel := context.WithCancel(t.Context())
			s := openSession(t, tty, func(streams provider.Streams) error {
				return run(ctx, "trap '' TERM HUP; (sleep 1000 & echo $! >child-"+name+"); echo $$ >"+name+"; sleep 1000", streams)
			})
			child, main := e.process("child-"+name), e.process(name)
			cancel()
			if err := <-s.result; !errors.Is(err, context.Canceled) {
				t.Errorf("got %v", err)
			}
			wantEnded(t, child, main)
		}
		if state := must(e.State(spec.ID)); state.Phase != Running {
			t.Errorf("the container is %+v", state)
		}
	})
}
