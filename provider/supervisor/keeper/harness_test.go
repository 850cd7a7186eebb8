package keeper

import (
	"bytes"
	"context"
	"crypto/rand"
	"errors"
	"io/fs"
	"log/slog"
	"os"
	"path/filepath"
	"strconv"
	"strings"
	"sync"
	"syscall"
	"testing"
	"time"

	"github.com/vkubelet/vkubelet/provider"
	"github.com/vkubelet/vkubelet/provider/supervisor/podexec"
	"github.com/vkubelet/vkubelet/provider/supervisor/proc"
	"github.com/vkubelet/vkubelet/provider/supervisor/procio"
)

const testPath = "PATH=/usr/bin:/bin:/usr/sbin:/sbin"

// node is a state directory with a client, and a folder for tasks to work in.
type node struct {
	*Client
	t    *testing.T
	work string

	mu      sync.Mutex
	changes map[string]int
}

func newNode(t *testing.T) *node {
	t.Helper()
	t.Parallel()
	return nodeAt(t, t.TempDir())
}

func nodeAt(t *testing.T, stateDir string) *node {
	t.Helper()
	n := &node{t: t, work: t.TempDir(), changes: map[string]int{}}
	n.Client = must(Open(Config{StateDir: stateDir, Log: slog.New(slog.DiscardHandler), Changed: func(id string) {
		n.mu.Lock()
		defer n.mu.Unlock()
		n.changes[id]++
	}}))
	t.Cleanup(func() {
		for _, id := range must(n.List()) {
			if state, _ := n.State(id); state.Phase == Running {
				check(t, n.Signal(context.Background(), id, syscall.SIGKILL))
				n.exited(id)
			}
		}
		if n.keeperRuns() {
			n.stopKeeper(syscall.SIGKILL)
		}
	})
	return n
}

// run calls Run until the test ends, and waits for its subscription.
func (n *node) run() {
	n.t.Helper()
	done := make(chan error)
	go func() { done <- n.Run(n.t.Context()) }()
	n.t.Cleanup(func() { check(n.t, <-done) })
	n.changedAtLeast("", 1)
}

func (n *node) changedAtLeast(id string, times int) {
	n.t.Helper()
	eventually(n.t, "a change of "+strconv.Quote(id), func() bool {
		n.mu.Lock()
		defer n.mu.Unlock()
		return n.changes[id] >= times
	})
}

func (n *node) spec(id string, args ...string) Spec {
	marker := "TASK=" + rand.Text()
	return Spec{ID: id, Args: args, Env: []string{testPath, marker}, Marker: marker, Dir: n.work, LogPath: n.logPath(id)}
}

func (n *node) shell(id, script string) Spec { return n.spec(id, "sh", "-c", script) }

func (n *node) start(spec Spec) State {
	n.t.Helper()
	check(n.t, n.Start(n.t.Context(), spec))
	state := must(n.State(spec.ID))
	if state.Phase == Absent {
		n.t.Fatalf("%s is Absent after Start", spec.ID)
	}
	return state
}

func (n *node) exited(id string) (state State) {
	n.t.Helper()
	eventually(n.t, "the end of "+id, func() bool {
		state = must(n.State(id))
		return state.Phase == Exited
	})
	return state
}

func (n *node) wantExit(id string, code int) {
	n.t.Helper()
	if state := n.exited(id); state.ExitCode != code || state.Lost || state.StartError != "" {
		n.t.Fatalf("%s ended as %+v, want code %d; stderr: %s", id, state, code, n.output(id, provider.Stderr))
	}
}

func (n *node) logPath(id string) string { return filepath.Join(n.work, "logs", id+".log") }

// output is one stream of a task's log, as the task wrote it.
func (n *node) output(id string, stream provider.LogStream) string {
	var out strings.Builder
	for line := range strings.Lines(string(must(os.ReadFile(n.logPath(id))))) {
		if fields := strings.SplitN(line, " ", 4); len(fields) == 4 && fields[1] == string(stream) {
			if fields[2] == "P" {
				fields[3] = strings.TrimSuffix(fields[3], "\n")
			}
			out.WriteString(fields[3])
		}
	}
	return out.String()
}

func (n *node) printed(id, text string) {
	n.t.Helper()
	eventually(n.t, id+" to print "+text, func() bool { return strings.Contains(n.output(id, provider.Stdout), text) })
}

// awaitFile is shell that waits for touch.
func awaitFile(name string) string { return "until [ -e " + name + " ]; do sleep 0.02; done; " }

func (n *node) touch(name string) { check(n.t, os.WriteFile(filepath.Join(n.work, name), nil, 0o600)) }

// process waits for a script to write a PID to a file.
func (n *node) process(file string) proc.Identity {
	n.t.Helper()
	var data []byte
	eventually(n.t, "the PID in "+file, func() bool {
		data, _ = os.ReadFile(filepath.Join(n.work, file))
		return bytes.HasSuffix(data, []byte("\n"))
	})
	id := must(proc.Lookup(must(strconv.Atoi(string(bytes.TrimSpace(data)))))).Identity
	n.t.Cleanup(func() {
		if id.Running() {
			_ = syscall.Kill(id.PID, syscall.SIGKILL)
		}
	})
	return id
}

func (n *node) keeperPID() int {
	data, _ := os.ReadFile(n.store.Path(LockFile))
	pid, _ := strconv.Atoi(string(bytes.TrimSpace(data)))
	return pid
}

func (n *node) keeperRuns() bool {
	lock, err := os.Open(n.store.Path(LockFile))
	if errors.Is(err, fs.ErrNotExist) {
		return false
	}
	defer procio.Close(lock)
	defer func() { _ = procio.Flock(lock, syscall.LOCK_UN) }()
	return procio.Flock(lock, syscall.LOCK_EX|syscall.LOCK_NB) != nil
}

func (n *node) stopKeeper(sig syscall.Signal) {
	n.t.Helper()
	keeper := must(proc.Lookup(n.keeperPID())).Identity
	check(n.t, syscall.Kill(keeper.PID, sig))
	eventually(n.t, "the keeper's end", func() bool {
		// One that stops in order may linger.
		return !keeper.Running() || sig != syscall.SIGKILL && (!n.keeperRuns() || n.keeperPID() != keeper.PID)
	})
}

// reboot makes the tasks' records those of an earlier boot, for the client.
func (n *node) reboot() { n.store.BootID = rand.Text() }

func eventually(t *testing.T, what string, holds func() bool) {
	t.Helper()
	for deadline := time.Now().Add(time.Minute); !holds(); time.Sleep(5 * time.Millisecond) {
		if time.Now().After(deadline) {
			t.Fatalf("gave up waiting for %s", what)
		}
	}
}

func check(t *testing.T, err error) {
	t.Helper()
	if err != nil {
		t.Fatal(err)
	}
}

func must[T any](value T, err error) T {
	if err != nil {
		panic(err)
	}
	return value
}

func wantError(t *testing.T, err error, text string) {
	t.Helper()
	if err == nil || !strings.Contains(err.Error(), text) {
		t.Errorf("got error %v, want one with %q", err, text)
	}
}

func wantText(t *testing.T, got, want string) {
	t.Helper()
	if got != want {
		t.Errorf("got %.300q (%d bytes), want %.300q (%d bytes)", got, len(got), want, len(want))
	}
}

func wantEnded(t *testing.T, processes ...proc.Identity) {
	t.Helper()
	for i, p := range processes {
		if p.Running() {
			t.Errorf("process %d of %d still runs", i+1, len(processes))
		}
	}
}

func needRoot(t *testing.T) {
	t.Helper()
	if os.Geteuid() != 0 {
		t.Skip("needs root")
	}
}

// sequence is what `seq 1 last` prints.
func sequence(last int) string {
	var out []byte
	for i := 1; i <= last; i++ {
		out = append(strconv.AppendInt(out, int64(i), 10), '\n')
	}
	return string(out)
}

// screen is a buffer that a test may read while it is written.
type screen struct {
	mu   sync.Mutex
	text strings.Builder
}

func (s *screen) Write(data []byte) (int, error) {
	s.mu.Lock()
	defer s.mu.Unlock()
	return s.text.Write(data)
}

func (s *screen) String() string {
	s.mu.Lock()
	defer s.mu.Unlock()
	return s.text.String()
}

func (s *screen) shows(t *testing.T, text string) {
	t.Helper()
	eventually(t, "the output "+strconv.Quote(text), func() bool { return strings.Contains(s.String(), text) })
}

// asExec is the command of a task, or the runtime's call if the task has a bundle.
func asExec(spec Spec) podexec.Spec {
	return podexec.Spec{Command: spec.taskRequest().Command, OCIRuntime: spec.Bundle != ""}
}

func runExec(ctx context.Context, spec Spec, streams provider.Streams) error {
	return new(podexec.Executor).Exec(ctx, asExec(spec), streams)
}
