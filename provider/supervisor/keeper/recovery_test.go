package keeper

import (
	"encoding/json"
	"errors"
	"os"
	"os/exec"
	"path/filepath"
	"strings"
	"syscall"
	"testing"
	"time"

	"github.com/vkubelet/vkubelet/provider"
	"github.com/vkubelet/vkubelet/provider/supervisor/proc"
	"github.com/vkubelet/vkubelet/provider/supervisor/procio"
	"github.com/vkubelet/vkubelet/provider/unixsocket"
)

// foregroundKeeper starts a keeper as systemd would, after some shell.
func (n *node) foregroundKeeper(setUp string) *exec.Cmd {
	keeper := exec.Command("sh", "-c", setUp+`exec "$0" keeper`, must(os.Executable()))
	keeper.Env = []string{"STATE_DIRECTORY=" + n.stateDir}
	check(n.t, keeper.Start())
	n.t.Cleanup(func() {
		_ = keeper.Process.Kill()
		_ = keeper.Wait()
	})
	return keeper
}

// bystander is a process of the test's own that no keeper knows.
func bystander(t *testing.T) proc.Identity {
	process := exec.CommandContext(t.Context(), "sleep", "1000")
	process.SysProcAttr = &syscall.SysProcAttr{Setsid: true}
	check(t, process.Start())
	t.Cleanup(func() { _ = process.Wait() })
	return must(proc.Lookup(process.Process.Pid)).Identity
}

// seesOrphanExits reports whether the system tells others than the parent how a process ended.
func seesOrphanExits(t *testing.T) bool {
	process := exec.Command("sleep", "1000")
	check(t, process.Start())
	watch, err := proc.WatchExit(process.Process.Pid)
	check(t, process.Process.Kill())
	_ = process.Wait()
	if err != nil {
		return false
	}
	defer watch.Close()
	return !watch.Wait().Lost
}

func TestNextKeeperAdopts(t *testing.T) {
	for _, sig := range []syscall.Signal{syscall.SIGKILL, syscall.SIGTERM} {
		t.Run(sig.String(), func(t *testing.T) {
			n := newNode(t)
			before := n.start(n.shell("a", "echo before; "+awaitFile("away")+"echo $$ >pid; seq 1 50000; "+awaitFile("go")+"exit 5"))
			n.printed("a", "before")
			n.stopKeeper(sig)
			n.touch("away")
			n.process("pid")
			n.run()
			if after := must(n.State("a")); after != before {
				t.Errorf("state went from %+v to %+v", before, after)
			}
			n.touch("go")
			if state := n.exited("a"); sig == syscall.SIGTERM || seesOrphanExits(t) || !state.Lost {
				n.wantExit("a", 5)
			}
			wantText(t, n.output("a", provider.Stdout), "before\n"+sequence(50000))
		})
	}
}

func TestTermLosesNoOutputInFlight(t *testing.T) {
	n := newNode(t)
	n.run()
	n.start(n.shell("a", "i=0; until [ -e go ]; do i=$((i+1)); printf $i; echo; done"))
	n.printed("a", "100\n")
	for restarts := 1; restarts <= 2; restarts++ {
		n.stopKeeper(syscall.SIGTERM)
		n.changedAtLeast("", 1+restarts)
	}
	n.touch("go")
	n.exited("a")
	got := n.output("a", provider.Stdout)
	wantText(t, got, sequence(strings.Count(got, "\n")))
}

func TestStdinSurvivesKeeper(t *testing.T) {
	n := newNode(t)
	n.run()
	spec := n.spec("a", "cat")
	spec.Stdin, spec.StdinOnce = true, true
	n.start(spec)
	n.changedAtLeast("a", 1)
	n.stopKeeper(syscall.SIGKILL)
	var out screen
	check(t, n.Attach(t.Context(), "a", provider.Streams{Stdin: strings.NewReader("still here\n"), Stdout: &out}))
	wantText(t, out.String(), "still here\n")
}

func TestUnseenExitIsLost(t *testing.T) {
	n := newNode(t)
	spec := n.shell("a", "sleep 1000 & echo $! >child; "+awaitFile("go")+"echo last words")
	main := must(proc.Lookup(n.start(spec).PID)).Identity
	child := n.process("child")
	n.stopKeeper(syscall.SIGKILL)
	n.touch("go")
	eventually(t, "the task's end", main.Gone)
	n.start(spec)
	if state := n.exited("a"); !state.Lost || state.ExitCode == 0 || !state.FinishedAt.IsZero() {
		t.Errorf("got %+v, want a lost exit", state)
	}
	wantText(t, n.output("a", provider.Stdout), "last words\n")
	wantEnded(t, child)
}

func (n *node) record(id, file, boot string, process proc.Identity) {
	dir := n.store.Task(id)
	check(n.t, os.Mkdir(string(dir), 0o700))
	check(n.t, dir.WriteIntent(RunRecord{BootID: boot, Process: process, StartedAt: time.Now(), LogPath: n.logPath(id)}))
	check(n.t, os.Rename(dir.Path(IntentFile), dir.Path(file)))
}

func TestStrangersAreNeverAdopted(t *testing.T) {
	n := newNode(t)
	stranger := bystander(t)
	n.record("rebooted", RunningFile, "another boot", stranger)
	n.record("rebooted-early", IntentFile, "another boot", stranger)
	n.record("reused", RunningFile, n.store.BootID, proc.Identity{PID: stranger.PID, Start: stranger.Start - 1})
	if state := must(n.State("rebooted")); state.Phase != Exited {
		t.Errorf("with no keeper, a task of another boot is %+v", state)
	}
	for _, id := range must(n.List()) {
		check(t, n.Signal(t.Context(), id, syscall.SIGKILL))
		n.start(n.spec(id, "touch", "ran"))
		if state := n.exited(id); !state.Lost || !state.FinishedAt.IsZero() {
			t.Errorf("%s: got %+v, want a lost exit", id, state)
		}
		check(t, n.Remove(t.Context(), id))
	}
	if _, err := os.Stat(filepath.Join(n.work, "ran")); err == nil || !stranger.Running() {
		t.Error("a task ran again, or the stranger was killed")
	}
}

func TestKeeperDiesBeforeOpeningGate(t *testing.T) {
	n := newNode(t)
	n.record("a", IntentFile, n.store.BootID, proc.Identity{PID: os.Getpid()})
	gateIn, gate, err := os.Pipe()
	check(t, err)
	dirLock := must(n.store.Task("a").Lock(0))
	launcher := exec.Command(must(os.Executable()), CommandName, "launch")
	launcher.ExtraFiles = []*os.File{gateIn, nil, dirLock}
	check(t, launcher.Start())
	procio.Close(gateIn, dirLock)

	n.run()
	procio.Close(gate)
	n.start(n.shell("a", "echo ran"))
	n.wantExit("a", 0)
	wantText(t, n.output("a", provider.Stdout), "ran\n")
	wantError(t, launcher.Wait(), "128")
}

func TestKeeperDiesAfterOpeningGate(t *testing.T) {
	n := newNode(t)
	spec := n.spec("a", "sleep", "1000")
	before := n.start(spec)
	n.stopKeeper(syscall.SIGKILL)
	check(t, os.Rename(n.store.Task("a").Path(RunningFile), n.store.Task("a").Path(IntentFile)))
	if after := n.start(spec); after != before {
		t.Errorf("state went from %+v to %+v", before, after)
	}
}

func TestNewerRecordsAreLeftAlone(t *testing.T) {
	n := newNode(t)
	const record = `{"format":2,"exitCode":{}}`
	dir := n.store.Task("a")
	check(t, errors.Join(os.Mkdir(string(dir), 0o700), os.WriteFile(dir.Path(ExitFile), []byte(record), 0o600)))
	wantError(t, n.Start(t.Context(), n.spec("a", "true")), "format 2")
	wantError(t, n.Remove(t.Context(), "a"), "format 2")
	wantText(t, string(must(os.ReadFile(dir.Path(ExitFile))))+dir.damage(), record)

	check(t, os.WriteFile(dir.Path(ExitFile), []byte(`{"format":1,"exitCode":4,"novelty":true}`), 0o600))
	n.wantExit("a", 4)
}

func TestLongSocketPath(t *testing.T) {
	t.Parallel()
	n := nodeAt(t, filepath.Join(t.TempDir(), strings.Repeat("long", 40)))
	n.start(n.shell("a", "exit 2"))
	n.wantExit("a", 2)
}

func TestKeeperExitsOnlyWhenIdle(t *testing.T) {
	n := newNode(t)
	busy := nodeAt(t, t.TempDir())
	busy.start(busy.spec("a", "sleep", "1000"))
	watched := nodeAt(t, t.TempDir())
	watched.run()
	first := watched.keeperPID()

	n.start(n.spec("a", "true"))
	eventually(t, "the idle keeper to be reaped", must(proc.Lookup(n.keeperPID())).Gone)
	if !busy.keeperRuns() || watched.keeperPID() != first {
		t.Error("a keeper with a task or an agent has exited")
	}
	n.start(n.spec("b", "true"))
	n.wantExit("b", 0)
}

func TestForegroundKeeperTakesOver(t *testing.T) {
	n := newNode(t)
	n.start(n.shell("a", awaitFile("go")+"echo later; exec sleep 1000"))
	next := n.foregroundKeeper("")
	n.stopKeeper(syscall.SIGTERM)
	n.touch("go")
	n.printed("a", "later")
	if parent := must(proc.Lookup(n.keeperPID())).Parent; parent != next.Process.Pid {
		t.Errorf("the keeper is a child of %d, want %d", parent, next.Process.Pid)
	}
	check(t, next.Process.Signal(syscall.SIGTERM))
	check(t, next.Wait())
}

func TestKeeperEndsWithItsStateDirectory(t *testing.T) {
	n := newNode(t)
	task := must(proc.Lookup(n.start(n.spec("a", "sleep", "1000")).PID)).Identity
	keeper := must(proc.Lookup(n.keeperPID())).Identity
	check(t, os.RemoveAll(n.stateDir))
	eventually(t, "the keeper's end", keeper.Gone)
	wantEnded(t, task)
}

func TestDeletedSocketCostsNoTask(t *testing.T) {
	n := newNode(t)
	task := must(proc.Lookup(n.start(n.spec("a", "sleep", "1000")).PID)).Identity
	check(t, os.Remove(n.store.Path(SocketFile)))
	n.start(n.spec("b", "true"))
	if !task.Running() {
		t.Error("the task has ended")
	}
}

func TestKeeperStartFailureIsReported(t *testing.T) {
	n := newNode(t)
	check(t, os.Mkdir(n.store.Path(LockFile), 0o700))
	wantError(t, n.Start(t.Context(), n.spec("a", "true")), "lock: is a directory")
}

func TestKeeperOfAnotherVersion(t *testing.T) {
	n := newNode(t)
	listener := must(unixsocket.Listen(n.store.Dir, SocketFile))
	defer func() { _ = listener.Close() }()
	go func() {
		for conn, err := listener.Accept(); err == nil; conn, err = listener.Accept() {
			_ = json.NewEncoder(conn).Encode(Hello{Version: ProtocolVersion + 1})
			_ = conn.Close()
		}
	}()
	wantError(t, n.Start(t.Context(), n.spec("a", "true")), "the keeper speaks version 2 and the agent version 1")
	wantError(t, n.Run(t.Context()), "the keeper speaks version 2")
}

func TestRequestsOfAnotherVersion(t *testing.T) {
	n := newNode(t)
	n.run()
	for line, want := range map[string]string{
		`{"version":2,"op":"remove","id":"a"}`:                "the agent version 2",
		`{"version":1,"op":"checkpoint"}`:                     `does not know the request "checkpoint"`,
		`{"version":1,"op":"start","id":"a"}`:                 "no task",
		`{"version":1,"op":"remove","id":".."}`:               "task ID",
		`nonsense`:                                            "read the request",
		`{"version":1,"op":"signal","id":"a","novelty":true}`: "not found",
	} {
		conn := NewConn(must(n.dial(t.Context())))
		must(conn.Write([]byte(line + "\n")))
		var answer Reply
		check(t, errors.Join(conn.Decode(&Hello{}), conn.Decode(&answer), conn.Close()))
		wantError(t, answer.err(), want)
	}
}
