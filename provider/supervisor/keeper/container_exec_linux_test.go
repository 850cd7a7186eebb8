package keeper

import (
	"context"
	"errors"
	"io"
	"os"
	"path/filepath"
	"slices"
	"strings"
	"syscall"
	"testing"
	"time"

	"github.com/vkubelet/vkubelet/provider"
	"github.com/vkubelet/vkubelet/provider/supervisor/podexec"
	"github.com/vkubelet/vkubelet/provider/supervisor/proc"
)

// execIn starts a container, and returns a function that runs scripts in it.
func (e *engine) execIn(spec Spec) execFunc {
	e.start(spec)
	return func(ctx context.Context, script string, streams provider.Streams) error {
		exec := asExec(Spec{Env: spec.Env, Bundle: spec.Bundle, Dir: must(os.MkdirTemp(spec.Bundle, "exec"))})
		args := slices.Concat(e.runtime, []string{"exec", "--cwd", "/work", "--pid-file", filepath.Join(exec.Command.Dir, podexec.PIDFile)})
		if streams.TTY {
			args = append(args, "--tty")
		}
		// Only a detached runc takes a console socket.
		if streams.TTY && strings.HasSuffix(e.runtime[0], "crun") {
			exec.ConsoleSocket = "exec.sock"
			args = append(args, "--console-socket", exec.ConsoleSocket)
		}
		if exec.Detached = e.detaches; e.detaches {
			args = append(args, "--detach")
		}
		exec.Command.Args = slices.Concat(args, []string{spec.ID, "sh", "-c", script})
		return new(podexec.Executor).Exec(ctx, exec, streams)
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

func TestExecWithBackgroundChildInContainer(t *testing.T) {
	withEachRuntime(t, func(t *testing.T, e *engine) {
		testBackgroundChild(t, e.node, e.execIn(e.container("exec sleep 1000", withHostPIDs)))
	})
}

func TestDetachedExecLeavesItsDaemon(t *testing.T) {
	withEachRuntime(t, func(t *testing.T, e *engine) {
		e.detaches = true
		run := e.execIn(e.container("exec sleep 1000", withHostPIDs))
		var out screen
		streams := provider.Streams{Stdin: strings.NewReader("heard"), Stdout: &out}
		wantCode(t, run(t.Context(), "sleep 1000 >/dev/null 2>&1 & echo $! >daemon; cat; exit 3", streams), 3)
		wantText(t, out.String(), "heard")
		if !e.process("daemon").Running() {
			t.Error("the daemon was killed")
		}
		testBackgroundChild(t, e.node, run)
	})
}

// execSleeper starts a command in a container that may have PIDs of its own.
func (e *engine) execSleeper(spec Spec) (runtime, command proc.Identity, result <-chan error) {
	run, ended := e.execIn(spec), make(chan error, 1)
	go func() { ended <- run(e.t.Context(), "exec sleep 1000", provider.Streams{Stdout: io.Discard}) }()
	var pid int
	eventually(e.t, "the command's PID file", func() bool {
		for _, file := range must(filepath.Glob(filepath.Join(spec.Bundle, "exec*", podexec.PIDFile))) {
			pid, _ = proc.ReadPIDFile(file)
		}
		return pid != 0
	})
	info := must(proc.Lookup(pid))
	return must(proc.Lookup(info.Parent)).Identity, info.Identity, ended
}

func TestStoppedRuntimeDoesNotKeepAContainerFromEnding(t *testing.T) {
	withEachRuntime(t, func(t *testing.T, e *engine) {
		spec := e.container("exec sleep 1000")
		runtime, _, result := e.execSleeper(spec)
		check(t, runtime.Signal(syscall.SIGSTOP))
		check(t, e.Signal(t.Context(), spec.ID, syscall.SIGKILL))
		e.wantExit(spec.ID, 137)
		wantCode(t, <-result, 137)
	})
}

func TestKilledRuntimeLeavesNoCommand(t *testing.T) {
	withEachRuntime(t, func(t *testing.T, e *engine) {
		runtime, command, result := e.execSleeper(e.container("exec sleep 1000"))
		check(t, runtime.Signal(syscall.SIGKILL))
		wantError(t, <-result, "the OCI runtime was ended by a signal")
		wantEnded(t, command)
	})
}

func TestAbandonedRuntimeExecIsEnded(t *testing.T) {
	withEachRuntime(t, func(t *testing.T, e *engine) {
		spec := e.container("exec sleep 1000")
		_, bystander, _ := e.execSleeper(e.container("exec sleep 1000"))
		e.start(spec)
		pidFile := filepath.Join(spec.Bundle, podexec.PIDFile)
		abandoned := e.call("exec", "--pid-file", pidFile, spec.ID, "sleep", "1000")
		abandoned.SysProcAttr = &syscall.SysProcAttr{Setsid: true}
		check(t, abandoned.Start())
		eventually(t, "the command's PID file", func() bool {
			_, err := proc.ReadPIDFile(pidFile)
			return err == nil
		})
		check(t, abandoned.Process.Signal(syscall.SIGSTOP))
		e.runtimeTimeout = 300 * time.Millisecond
		wantError(t, e.Kill(t.Context(), spec.ID), "has not ended")

		check(t, podexec.KillRuntimeExecs(spec.Bundle))
		e.runtimeTimeout = RuntimeTimeout
		check(t, e.Kill(t.Context(), spec.ID))
		e.wantExit(spec.ID, 137)
		wantError(t, abandoned.Wait(), "killed")
		if !bystander.Running() {
			t.Error("an exec of another folder was killed")
		}
	})
}

func TestFullFolderIsTheRuntimesFailure(t *testing.T) {
	withEachRuntime(t, func(t *testing.T, e *engine) {
		spec, dir := e.container("exec sleep 1000"), t.TempDir()
		e.start(spec)
		check(t, syscall.Mount("tmpfs", dir, "tmpfs", 0, "size=1"))
		t.Cleanup(func() { check(t, syscall.Unmount(dir, syscall.MNT_DETACH)) })
		check(t, os.WriteFile(filepath.Join(dir, "filler"), []byte("x"), 0o600))
		args := []string{"--log", filepath.Join(dir, "log"), "exec", "--pid-file", filepath.Join(dir, podexec.PIDFile), spec.ID, "true"}
		err := runExec(t.Context(), Spec{Args: slices.Concat(e.runtime, args), Env: spec.Env, Bundle: spec.Bundle, Dir: dir}, provider.Streams{})
		wantError(t, err, "reported no command")
	})
}
