package keeper

import (
	"context"
	"os"
	"strings"
	"syscall"
	"testing"
	"time"

	"github.com/vkubelet/vkubelet/provider"
	"github.com/vkubelet/vkubelet/provider/providertest/isolate"
	"github.com/vkubelet/vkubelet/provider/supervisor/proc"
)

// stall is shell for intercept that reports its PID and waits for the test.
func stall() string { return "echo $$ >stalled; " + awaitFile("proceed") }

// abandonStart starts a task for an agent that dies once the runtime has stalled.
func (e *engine) abandonStart(spec Spec) (stalled proc.Identity) {
	ctx, cancel := context.WithCancel(e.t.Context())
	done := make(chan error)
	go func() { done <- e.Start(ctx, spec) }()
	stalled = e.process("stalled")
	cancel()
	<-done
	return stalled
}

func TestKeeperDiesDuringContainerStart(t *testing.T) {
	for name, step := range map[string]struct {
		verb, script string
		want         Phase
	}{
		"before create": {"create", stall() + `"$@"`, Absent},
		"after create":  {"create", `"$@"; ` + stall() + ":", Absent},
		"without start": {"start", stall() + ":", Absent},
		"before start":  {"start", stall() + `"$@"`, Running},
		"after start":   {"start", `"$@"; ` + stall() + ":", Running},
	} {
		t.Run(name, func(t *testing.T) {
			withEachRuntime(t, func(_ *testing.T, e *engine) { e.surviveKeeper(step.verb, step.script, step.want) })
		})
	}
}

// Unlike runc, crun lets init wait for a start before it has recorded init.
func TestKeeperDiesBeforeCrunRecordsInit(t *testing.T) {
	isolate.Need(t)
	newEngine(t, "crun").surviveKeeper("create", `"$@"; rm "$3"/*/status; `+stall()+":", Absent)
}

func (e *engine) surviveKeeper(verb, script string, want Phase) {
	t := e.t
	spec := e.intercept(e.container("echo ran >>runs; echo ran; "+awaitFile("never")), verb, script)
	e.abandonStart(spec)
	var created []proc.Identity
	if pid, err := proc.ReadPIDFile(spec.Bundle + "/init.pid"); err == nil {
		created = append(created, must(proc.Lookup(pid)).Identity)
	}
	e.stopKeeper(syscall.SIGKILL)
	e.run()
	e.touch("proceed")
	if state := must(e.Settle(t.Context(), spec.ID)); state.Phase != want {
		t.Fatalf("got %+v, want %s", state, want)
	}
	if want == Absent {
		wantEnded(t, created...)
		wantText(t, strings.Join(e.containers(), " "), "")
	}
	e.start(spec)
	e.printed(spec.ID, "ran")
	check(t, e.Signal(t.Context(), spec.ID, syscall.SIGKILL))
	e.exited(spec.ID)
	wantText(t, string(must(os.ReadFile(e.work+"/runs"))), "ran\n")
}

func TestContainerStartOutlivesItsAgent(t *testing.T) {
	withEachRuntime(t, func(t *testing.T, e *engine) {
		spec := e.intercept(e.container("exit 6"), "create", stall()+`"$@"`)
		e.abandonStart(spec)
		e.touch("proceed")
		if state := must(e.Settle(t.Context(), spec.ID)); state.Phase == Absent {
			t.Error("the start was not waited out")
		}
		e.wantExit(spec.ID, 6)
	})
}

func TestNextKeeperAdoptsContainer(t *testing.T) {
	withEachRuntime(t, func(t *testing.T, e *engine) {
		spec := e.container("trap 'seq 1 50000; exit 5' TERM; echo before; " + awaitFile("never"))
		before := e.start(spec)
		e.printed(spec.ID, "before")
		e.stopKeeper(syscall.SIGKILL)
		if after := e.start(spec); after != before {
			t.Errorf("state went from %+v to %+v", before, after)
		}
		check(t, e.Signal(t.Context(), spec.ID, syscall.SIGTERM))
		if state := e.exited(spec.ID); seesOrphanExits(t) || !state.Lost {
			e.wantExit(spec.ID, 5)
		}
		wantText(t, e.output(spec.ID, provider.Stdout), "before\n"+sequence(50000))
	})
}

func TestHungRuntimeIsBounded(t *testing.T) {
	for _, verb := range []string{"create", "start"} {
		t.Run(verb, func(t *testing.T) {
			withEachRuntime(t, func(t *testing.T, e *engine) {
				e.runtimeTimeout = 2 * time.Second
				spec := e.intercept(e.container("echo ran"), verb, "echo $$ >stalled; sleep 1000")
				hung := e.abandonStart(spec)
				if state := e.exited(spec.ID); !strings.Contains(state.StartError, verb+" failed: sh did not finish in 2s") {
					t.Errorf("got %+v", state)
				}
				wantEnded(t, hung)
				wantText(t, e.output(spec.ID, provider.Stdout), "")
			})
		})
	}
}

func TestHungStartOfDeadKeeperIsBounded(t *testing.T) {
	withEachRuntime(t, func(t *testing.T, e *engine) {
		e.runtimeTimeout = 2 * time.Second
		spec := e.intercept(e.container("true"), "start", "echo $$ >stalled; sleep 1000")
		hung := e.abandonStart(spec)
		e.stopKeeper(syscall.SIGKILL)
		e.start(spec)
		e.exited(spec.ID)
		wantEnded(t, hung)
	})
}

func TestHungRuntimeDelaysNoOtherTask(t *testing.T) {
	withEachRuntime(t, func(t *testing.T, e *engine) {
		var stalled []Spec
		// This is one more than the keeper lets use the disk at a time.
		for range 9 {
			_ = os.Remove(e.work + "/stalled")
			_ = os.Remove(e.work + "/intercepted")
			stalled = append(stalled, e.intercept(e.container("true"), "create", "echo $$ >stalled; exec sleep 1000"))
			e.abandonStart(stalled[len(stalled)-1])
		}
		other := e.container("exit 2")
		e.start(other)
		e.wantExit(other.ID, 2)
		for _, spec := range stalled {
			if state := must(e.State(spec.ID)); state.Phase != Absent {
				t.Errorf("a stalled task is %+v", state)
			}
		}
	})
}
