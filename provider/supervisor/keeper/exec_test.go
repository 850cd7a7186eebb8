package keeper

import (
	"context"
	"errors"
	"io"
	"os"
	"path/filepath"
	"strconv"
	"strings"
	"testing"

	"github.com/vkubelet/vkubelet/provider"
	"github.com/vkubelet/vkubelet/provider/supervisor/podexec"
	"github.com/vkubelet/vkubelet/provider/supervisor/proc"
)

func TestExecStreamsAndExitCode(t *testing.T) {
	n := newNode(t)
	var out, errs screen
	for script, code := range map[string]int{"cat; echo oops >&2; exit 3": 3, "kill -TERM $$": 143} {
		streams := provider.Streams{Stdin: strings.NewReader(sequence(50000)), Stdout: &out, Stderr: &errs}
		err := runExec(t.Context(), n.shell("", script), streams)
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
	check(t, runExec(t.Context(), Spec{Args: []string{"env"}}, provider.Streams{Stdout: &out}))
	wantText(t, out.String(), "")
}

func TestExecInTerminal(t *testing.T) {
	n := newNode(t)
	openSession(t, true, func(streams provider.Streams) error {
		return runExec(t.Context(), n.shell("", terminalScript), streams)
	}).driveTerminal(t)
	check(t, runExec(t.Context(), n.shell("", "exec <&- >&- 2>&-; sleep 0.1"), provider.Streams{TTY: true}))
}

func TestExecOutwaitsNeitherStdinNorSilentChild(t *testing.T) {
	n := newNode(t)
	s := openSession(t, false, func(streams provider.Streams) error {
		return runExec(t.Context(), n.shell("", "sleep 1000 >/dev/null 2>&1 & echo $! >child; echo done"), streams)
	})
	check(t, <-s.result)
	wantText(t, s.out.String(), "done\n")
	if !n.process("child").Running() {
		t.Error("the background child was killed")
	}
}

// execFunc runs a script whose PIDs and working folder are those that the test sees.
type execFunc func(ctx context.Context, script string, streams provider.Streams) error

func (n *node) exec(ctx context.Context, script string, streams provider.Streams) error {
	return runExec(ctx, n.shell("", script), streams)
}

// expiring is a context whose deadline passes when the test says so.
type expiring struct {
	context.Context
	done chan struct{}
}

func newExpiring() expiring { return expiring{context.Background(), make(chan struct{})} }

func (e expiring) expire()               { close(e.done) }
func (e expiring) Done() <-chan struct{} { return e.done }

func (e expiring) Err() error {
	select {
	case <-e.done:
		return context.DeadlineExceeded
	default:
		return nil
	}
}

func wantCode(t *testing.T, err error, code int) {
	t.Helper()
	if exit, ok := errors.AsType[*provider.ExitError](err); !ok || exit.Code != code {
		t.Errorf("got %v, want code %d", err, code)
	}
}

// testBackgroundChild ends an exec in each way while a child of its command holds the output.
func testBackgroundChild(t *testing.T, n *node, run execFunc) {
	var out screen
	// The pause is longer than a terminal lingers.
	wantCode(t, run(t.Context(), "(sleep 0.6; echo late) & echo early; exit 3", provider.Streams{Stdout: &out}), 3)
	wantText(t, out.String(), "early\nlate\n")

	leaveChild := func(ctx context.Context, name string) (proc.Identity, <-chan error) {
		result := make(chan error, 1)
		script := "sleep 1000 & echo $! >child-" + name + "; echo $$ >" + name + "; " + awaitFile("go-"+name) + "exit 4"
		go func() { result <- run(ctx, script, provider.Streams{Stdout: io.Discard}) }()
		child, main := n.process("child-"+name), n.process(name)
		n.touch("go-" + name)
		eventually(t, "the command's exit", main.Gone)
		return child, result
	}
	probe := newExpiring()
	child, result := leaveChild(probe, "probe")
	probe.expire()
	wantCode(t, <-result, 4)
	wantEnded(t, child)

	client, leave := context.WithCancel(t.Context())
	child, result = leaveChild(client, "client")
	leave()
	if err := <-result; !errors.Is(err, context.Canceled) || !child.Running() {
		t.Errorf("got %v, and the child runs: %t", err, child.Running())
	}
}

func TestExecWithBackgroundChild(t *testing.T) {
	n := newNode(t)
	testBackgroundChild(t, n, n.exec)
}

func TestRuntimesFailureIsNoExitOfTheCommand(t *testing.T) {
	n := newNode(t)
	for script, want := range map[string]string{
		"exit 1":        "reported no command",
		":>pid; exit 1": "reported no command",
		"echo $$ >pid; sleep 1000 & kill -KILL $$": "ended by a signal",
	} {
		spec := n.shell("", script)
		spec.Dir, spec.Bundle = t.TempDir(), n.work
		err := runExec(t.Context(), spec, provider.Streams{Stdout: io.Discard})
		wantError(t, err, want)
		if _, exited := errors.AsType[*provider.ExitError](err); exited {
			t.Errorf("%s: got %#v", script, err)
		}
	}
}

func TestHungRuntimeHasNotBegun(t *testing.T) {
	n := newNode(t)
	spec := n.shell("", "echo $$ >runtime; sleep 1000")
	spec.Bundle = n.work
	ctx, result := newExpiring(), make(chan error)
	go func() { result <- runExec(ctx, spec, provider.Streams{}) }()
	runtime := n.process("runtime")
	ctx.expire()
	if err := <-result; !errors.Is(err, provider.ErrExecNotBegun) || !errors.Is(err, context.DeadlineExceeded) {
		t.Errorf("got %v", err)
	}
	wantEnded(t, runtime)
}

func TestRecordedExecsAreEnded(t *testing.T) {
	n := newNode(t)
	records := filepath.Join(n.work, "execs")
	check(t, podexec.KillRecorded(records))
	run := func(script string) error {
		spec := asExec(n.shell("", script))
		spec.RecordDir = records
		return new(podexec.Executor).Exec(t.Context(), spec, provider.Streams{})
	}
	check(t, run("sleep 1000 & echo $! >daemon"))
	daemon, result := n.process("daemon"), make(chan error)
	go func() { result <- run("(sleep 1000 & echo $! >child); sleep 1000") }()
	child := n.process("child")
	eventually(t, "the record", func() bool { return len(must(os.ReadDir(records))) == 1 })
	bystander := n.start(n.spec("a", "sleep", "1000")).PID
	check(t, os.Symlink("an earlier process", filepath.Join(records, strconv.Itoa(bystander))))

	check(t, podexec.KillRecorded(records))
	wantCode(t, <-result, 137)
	wantEnded(t, child)
	if info, err := proc.Lookup(bystander); err != nil || info.Zombie || !daemon.Running() {
		t.Error("a process of no running exec was killed")
	}
}

func TestCancelledExecEndsItsSession(t *testing.T) {
	n := newNode(t)
	ctx, cancel := context.WithCancel(t.Context())
	s := openSession(t, false, func(streams provider.Streams) error {
		return runExec(ctx, n.shell("", "(sleep 1000 & echo $! >child); echo $$ >main; sleep 1000"), streams)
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
	if err := runExec(t.Context(), Spec{Args: []string{"yes"}}, provider.Streams{Stdout: out}); !errors.Is(err, io.ErrClosedPipe) {
		t.Errorf("got %v", err)
	}
}

func TestExecThatSendsNoTerminal(t *testing.T) {
	n := newNode(t)
	for script, want := range map[string]string{"exit 4": (&provider.ExitError{Code: 4}).Error(), "exit 0": "receive the command's terminal"} {
		spec := asExec(n.shell("", script))
		spec.ConsoleSocket = "console"
		wantError(t, new(podexec.Executor).Exec(t.Context(), spec, provider.Streams{TTY: true}), want)
	}
}
