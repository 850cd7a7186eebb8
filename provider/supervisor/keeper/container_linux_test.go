package keeper

import (
	"fmt"
	"os"
	"path/filepath"
	"strings"
	"syscall"
	"testing"

	"github.com/opencontainers/runtime-spec/specs-go"

	"github.com/vkubelet/vkubelet/provider"
	"github.com/vkubelet/vkubelet/provider/supervisor/proc"
	"github.com/vkubelet/vkubelet/provider/supervisor/procio"
)

func TestContainerRunsOnceWithTrueExitCode(t *testing.T) {
	withEachRuntime(t, func(t *testing.T, e *engine) {
		for code := range 5 {
			spec := e.container(fmt.Sprintf("echo out >/dev/stdout; echo err >/dev/stderr; cat /dev/stdin; exit %d", code))
			e.start(spec)
			e.wantExit(spec.ID, code)
			check(t, e.call("delete", "--force", spec.ID).Run())
			e.start(spec)
			wantText(t, e.output(spec.ID, provider.Stdout), "out\n")
			wantText(t, e.output(spec.ID, provider.Stderr), "err\n")
		}
	})
}

func TestContainerThatCannotStart(t *testing.T) {
	withEachRuntime(t, func(t *testing.T, e *engine) {
		noRuntime := e.container("true")
		noRuntime.Args = []string{"/no/runtime"}
		for want, spec := range map[string]Spec{
			"absent-command": e.container("", func(c *specs.Spec) { c.Process.Args = []string{"absent-command"} }),
			"absent-too":     e.container("", withTerminal, func(c *specs.Spec) { c.Process.Args = []string{"/absent-too"} }),
			"absent-source":  e.container("true", func(c *specs.Spec) { c.Mounts[3].Source = "/absent-source" }),
			"directory":      e.container("true", func(c *specs.Spec) { c.Process.Cwd = "/bin/busybox" }),
			"/no/runtime":    noRuntime,
			"does not exist": e.intercept(e.container("echo ran"), "start", `"$1" "$2" "$3" "$4" "$5" "$6" "$7" start stranger`),
		} {
			state := e.start(spec)
			if state.Phase != Exited || state.ExitCode != proc.StartErrorCode || !strings.Contains(state.StartError, want) {
				t.Errorf("got %+v, want a start error with %q", state, want)
			}
			wantText(t, string(must(os.ReadFile(spec.LogPath))), "")
		}
	})
}

func TestRuntimeChatterStaysOutOfLog(t *testing.T) {
	withEachRuntime(t, func(t *testing.T, e *engine) {
		spec := e.intercept(e.container("echo own >&2"), "create", `echo warning >&2; "$@"`)
		e.start(spec)
		e.wantExit(spec.ID, 0)
		wantText(t, e.output(spec.ID, provider.Stderr), "own\n")
	})
}

func TestContainerStdinOnce(t *testing.T) {
	withEachRuntime(t, func(t *testing.T, e *engine) {
		spec := e.container("cat")
		spec.Stdin, spec.StdinOnce = true, true
		e.start(spec)
		var out screen
		check(t, e.Attach(t.Context(), spec.ID, provider.Streams{Stdin: strings.NewReader(sequence(50000)), Stdout: &out}))
		wantText(t, out.String(), sequence(50000))
		e.wantExit(spec.ID, 0)
	})
}

func TestContainerTerminal(t *testing.T) {
	withEachRuntime(t, func(t *testing.T, e *engine) {
		spec := e.container(terminalScript+" >/dev/stdout", withTerminal)
		spec.Stdin = true
		e.start(spec)
		e.attach(t.Context(), spec.ID).driveTerminal(t)
		e.wantExit(spec.ID, 0)

		quick := e.container("echo bye; exit 3", withTerminal)
		e.start(quick)
		e.wantExit(quick.ID, 3)
		e.printed(quick.ID, "bye")
	})
}

func TestContainerSignalsAndInheritance(t *testing.T) {
	withEachRuntime(t, func(t *testing.T, e *engine) {
		spec := e.container("trap 'echo got' USR1; ls /proc/1/fd; echo ready; " + awaitFile("never"))
		e.start(spec)
		e.printed(spec.ID, "ready")
		procio.Close(must(e.store.Task(spec.ID).Lock(0)))
		check(t, e.Signal(t.Context(), spec.ID, syscall.SIGUSR1))
		e.printed(spec.ID, "got")
		check(t, e.Signal(t.Context(), spec.ID, syscall.SIGKILL))
		e.wantExit(spec.ID, 137)
		wantText(t, e.output(spec.ID, provider.Stdout), "0\n1\n2\nready\ngot\n")
	})
}

func TestLeftoverOfContainerIsTheRuntimesToEnd(t *testing.T) {
	withEachRuntime(t, func(t *testing.T, e *engine) {
		for name, edit := range map[string]func(*specs.Spec){"pipes": func(*specs.Spec) {}, "terminal": withTerminal} {
			spec := e.container("trap '' HUP; (while :; do echo more; sleep 0.01; done) & echo $! >"+name+"; exit 4", withHostPIDs, edit)
			e.start(spec)
			e.wantExit(spec.ID, 4)
			leftover := e.process(name)
			e.start(e.spec(name, "true"))
			e.wantExit(name, 0)
			if !leftover.Running() {
				t.Error("the keeper killed an orphan")
			}
			check(t, e.call("delete", "--force", spec.ID).Run())
			eventually(t, "the leftover's end", leftover.Gone)
		}
	})
}

func TestRuntimeError(t *testing.T) {
	log := filepath.Join(t.TempDir(), "log")
	wantText(t, RuntimeError(log), "")
	const warning = `{"level":"warning","msg":"no such capability"}` + "\n"
	for text, want := range map[string]string{
		warning: "",
		`{"msg":"open executable: Permission denied","level":"error"}` + "\n" + warning + `{"msg":"torn`: "open executable: Permission denied",
		warning + `{"level":"error","msg":"exec failed: unable to start container process: no cwd"}`:     "no cwd",
	} {
		check(t, os.WriteFile(log, []byte(text), 0o600))
		wantText(t, RuntimeError(log), want)
	}
}
