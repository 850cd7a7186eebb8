package keeper

import (
	"os"
	"path/filepath"
	"strings"
	"syscall"
	"testing"

	"github.com/vkubelet/vkubelet/provider"
	"github.com/vkubelet/vkubelet/provider/supervisor/proc"
)

// spoil overwrites those of a task's files that match.
func (n *node) spoil(id, pattern, content string) {
	n.t.Helper()
	paths := must(filepath.Glob(n.store.Task(id).Path(pattern)))
	if len(paths) == 0 {
		n.t.Fatalf("%s has no %s", id, pattern)
	}
	for _, path := range paths {
		check(n.t, os.WriteFile(path, []byte(content), 0o600))
	}
}

// wantDamage also checks that the damaged content was kept.
func (n *node) wantDamage(id string, phase Phase, content string) State {
	n.t.Helper()
	state := must(n.State(id))
	if state.Phase != phase || state.Damage == "" {
		n.t.Fatalf("got %+v, want %s with damage", state, phase)
	}
	wantText(n.t, string(must(os.ReadFile(state.Damage))), content)
	return state
}

func TestDamagedRecordsOfAnEndedTask(t *testing.T) {
	n := newNode(t)
	for id, content := range map[string]string{
		"empty": "", "cut": `{"format":1,"exitCo`, "zeros": strings.Repeat("\x00", 200), "garbage": "\xff<html>", "null": "null", "types": `{"format":1,"startedAt":3}`,
	} {
		spec := n.shell(id, "echo ran")
		n.start(spec)
		n.wantExit(id, 0)
		n.spoil(id, RunningFile, content)
		n.wantExit(id, 0)
		n.spoil(id, ExitFile, content)
		n.start(spec)
		if state := n.wantDamage(id, Exited, content); !state.Lost || state.ExitCode != LostCode {
			t.Errorf("%s: got %+v, want a lost exit", id, state)
		}
		wantText(t, n.output(id, provider.Stdout), "ran\n")
		check(t, n.Remove(t.Context(), id))
	}
	wantText(t, strings.Join(must(n.List()), " "), "")
}

func TestDamagedRecordAfterPowerCut(t *testing.T) {
	n := newNode(t)
	stranger := bystander(t)
	for _, file := range []string{IntentFile, RunningFile} {
		n.record(file, file, "another boot", stranger)
		TaskStore{Dir: n.store.Dir, BootID: "another boot"}.MarkProcess(file, stranger)
		n.spoil(file, file, "")
		n.start(n.spec(file, "touch", "ran"))
		n.wantDamage(file, Exited, "")
		check(t, n.Remove(t.Context(), file))
	}
	if _, err := os.Stat(filepath.Join(n.work, "ran")); err == nil || !stranger.Running() {
		t.Error("a task ran again, or the stranger was killed")
	}
}

// surviveDamage takes a function that makes a task of a script.
func (n *node) surviveDamage(task func(id, script string) Spec) {
	t := n.t
	start := func(id string) (Spec, State) {
		spec := task(id, "trap 'echo bye; exit 5' TERM; echo ran; "+awaitFile("never"))
		state := n.start(spec)
		n.printed(spec.ID, "ran")
		n.spoil(spec.ID, "*.json", "junk")
		return spec, state
	}
	wantRunning := func(spec Spec, before State) {
		t.Helper()
		n.start(spec)
		if state := n.wantDamage(spec.ID, Running, "junk"); state.PID != before.PID {
			t.Errorf("state went from %+v to %+v", before, state)
		}
	}

	// A keeper that lives, or stops in order, knows all.
	for _, id := range []string{"kept", "restarted"} {
		spec, before := start(id)
		check(t, os.WriteFile(n.store.Task(spec.ID).Path(ExitFile), []byte("junk"), 0o600))
		wantRunning(spec, before)
		if id == "restarted" {
			n.stopKeeper(syscall.SIGTERM)
		}
		check(t, n.Signal(t.Context(), spec.ID, syscall.SIGTERM))
		n.wantExit(spec.ID, 5)
		wantText(t, n.output(spec.ID, provider.Stdout), "ran\nbye\n")
	}

	for _, id := range []string{"crashed", "unmarked"} {
		spec, before := start(id)
		process := must(proc.Lookup(before.PID)).Identity
		n.stopKeeper(syscall.SIGKILL)
		if id == "unmarked" {
			check(t, os.Remove(must(filepath.Glob(n.store.Task(spec.ID).Path(n.store.processPrefix() + "*")))[0]))
		}
		wantRunning(spec, before)
		check(t, n.Signal(t.Context(), spec.ID, syscall.SIGKILL))
		n.exited(spec.ID)
		wantEnded(t, process)
		check(t, n.Remove(t.Context(), spec.ID))
	}
}

func TestDamagedRecordsOfARunningTask(t *testing.T) {
	n := newNode(t)
	n.surviveDamage(n.shell)
}

func TestDamagedRecordsOfARunningContainer(t *testing.T) {
	withEachRuntime(t, func(_ *testing.T, e *engine) {
		e.surviveDamage(func(_, script string) Spec { return e.container(script) })
	})
}

func TestDamagedRuntimeRecordDuringStart(t *testing.T) {
	withEachRuntime(t, func(t *testing.T, e *engine) {
		spec := e.intercept(e.container("echo ran"), "start", stall()+":")
		e.abandonStart(spec)
		created := must(proc.Lookup(must(proc.ReadPIDFile(spec.Bundle + "/init.pid")))).Identity
		e.stopKeeper(syscall.SIGKILL)
		e.spoil(spec.ID, RuntimeFile, "")
		e.touch("proceed")
		e.start(spec)
		e.exited(spec.ID)
		e.wantDamage(spec.ID, Exited, "")
		wantEnded(t, created)
	})
}
