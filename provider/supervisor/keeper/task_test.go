package keeper

import (
	"bytes"
	"encoding/base64"
	"errors"
	"io/fs"
	"os"
	"path/filepath"
	"strings"
	"sync"
	"syscall"
	"testing"

	"github.com/google/go-cmp/cmp"

	"github.com/vkubelet/vkubelet/provider"
	"github.com/vkubelet/vkubelet/provider/supervisor/crilog"
	"github.com/vkubelet/vkubelet/provider/supervisor/proc"
)

func TestExitCodesAndSignals(t *testing.T) {
	n := newNode(t)
	n.run()
	n.start(n.shell("zero", "true"))
	n.start(n.shell("seven", "exit 7"))
	n.start(n.shell("trap", "trap 'exit 3' TERM; echo ready; "+awaitFile("never")))
	n.start(n.spec("term", "sleep", "1000"))
	n.start(n.spec("kill", "sleep", "1000"))
	n.printed("trap", "ready")
	for id, sig := range map[string]syscall.Signal{"trap": syscall.SIGTERM, "term": syscall.SIGTERM, "kill": syscall.SIGKILL} {
		check(t, n.Signal(t.Context(), id, sig))
	}
	for id, code := range map[string]int{"zero": 0, "seven": 7, "trap": 3, "term": 143, "kill": 137} {
		n.wantExit(id, code)
		check(t, n.Signal(t.Context(), id, syscall.SIGTERM))
	}
	if state := n.exited("seven"); state.StartedAt.IsZero() || state.FinishedAt.Before(state.StartedAt) {
		t.Errorf("times of %+v", state)
	}
	if err := n.Signal(t.Context(), "unknown", syscall.SIGTERM); !errors.Is(err, provider.ErrNotFound) {
		t.Errorf("signal to an unknown task: %v", err)
	}
}

func TestChangedAnnouncesStartAndEnd(t *testing.T) {
	n := newNode(t)
	n.run()
	n.start(n.shell("a", awaitFile("go")))
	n.changedAtLeast("a", 1)
	n.touch("go")
	n.changedAtLeast("a", 2)
	if state := must(n.State("a")); state.Phase != Exited {
		t.Errorf("after the second change: %+v", state)
	}
}

func TestStartErrors(t *testing.T) {
	n := newNode(t)
	n.touch("plain")
	for id, c := range map[string]struct {
		change func(*Spec)
		want   string
	}{
		"missing": {func(s *Spec) { s.Args = []string{"no-such"} }, `exec: "no-such": executable file not found in $PATH`},
		"path":    {func(s *Spec) { s.Env[0] = "PATH=/nowhere" }, `exec: "true": executable file not found in $PATH`},
		"mode":    {func(s *Spec) { s.Args = []string{"./plain"} }, `exec: "./plain": permission denied`},
		"dir":     {func(s *Spec) { s.Dir = "/nowhere" }, `working directory "/nowhere": no such file or directory`},
		"empty":   {func(s *Spec) { s.Args = nil }, "no command specified"},
		"nul":     {func(s *Spec) { s.Env = append(s.Env, "KEY=se\x00cret") }, `environment variable "KEY" contains a NUL byte`},
	} {
		spec := n.spec(id, "true")
		c.change(&spec)
		if state := n.start(spec); state.Phase != Exited || state.ExitCode != 128 || state.StartError != c.want {
			t.Errorf("%s: got %+v, want %s", id, state, c.want)
		}
		wantText(t, n.output(id, provider.Stderr), "")
		wantError(t, runExec(t.Context(), spec, provider.Streams{}), c.want)
	}
}

func TestBadSpecsAreRefused(t *testing.T) {
	n := newNode(t)
	for _, id := range []string{"", ".", "..", "a/b", "é", strings.Repeat("a", 256)} {
		wantError(t, n.Start(t.Context(), n.spec(id, "true")), "task ID")
		wantError(t, n.Remove(t.Context(), id), "task ID")
	}
	spec := n.spec("a", "true")
	spec.Marker = "OTHER=1"
	wantError(t, n.Start(t.Context(), spec), "marker")

	n.touch("logs")
	wantError(t, n.Start(t.Context(), n.spec("a", "true")), "open the log")
	check(t, os.Remove(filepath.Join(n.work, "logs")))
	n.start(n.spec("a", "true"))
	n.wantExit("a", 0)
}

func TestPathSearchSkipsWhatCannotRun(t *testing.T) {
	n := newNode(t)
	for dir, mode := range map[string]fs.FileMode{"first": 0o644, "second": 0o755} {
		check(t, os.Mkdir(filepath.Join(n.work, dir), 0o755))
		check(t, os.WriteFile(filepath.Join(n.work, dir, "source"), []byte("#!/bin/sh\necho "+dir), mode))
	}
	// A copy made by another process is not open for writing in any child of this one.
	check(t, runExec(t.Context(), n.shell("", "cp -p first/source first/tool; cp -p second/source second/tool"), provider.Streams{}))
	spec := n.spec("a", "tool")
	spec.Env[0] = "PATH=first:second"
	n.start(spec)
	n.wantExit("a", 0)
	wantText(t, n.output("a", provider.Stdout), "second\n")
	var out screen
	check(t, runExec(t.Context(), spec, provider.Streams{Stdout: &out}))
	wantText(t, out.String(), "second\n")
}

func TestAnIDRunsOnceUntilRemoved(t *testing.T) {
	n := newNode(t)
	spec := n.shell("a", "echo ran; "+awaitFile("go"))
	var starts sync.WaitGroup
	for range 8 {
		starts.Go(func() {
			if err := n.Start(t.Context(), spec); err != nil {
				t.Error(err)
			}
		})
	}
	starts.Wait()
	wantError(t, n.Remove(t.Context(), "a"), "is running")
	n.touch("go")
	n.wantExit("a", 0)
	n.stopKeeper(syscall.SIGKILL)
	n.start(spec)
	n.wantExit("a", 0)
	wantText(t, n.output("a", provider.Stdout), "ran\n")
	if diff := cmp.Diff([]string{"a"}, must(n.List())); diff != "" {
		t.Error(diff)
	}

	check(t, n.Remove(t.Context(), "a"))
	check(t, n.Remove(t.Context(), "a"))
	if state, ids := must(n.State("a")), must(n.List()); state.Phase != Absent || len(ids) > 0 {
		t.Errorf("after Remove: %+v, %q", state, ids)
	}
}

func TestOutputIsCompleteAtExit(t *testing.T) {
	n := newNode(t)
	n.start(n.shell("a", "seq 1 50000; seq 1 1000 >&2; printf end"))
	n.wantExit("a", 0)
	wantText(t, n.output("a", provider.Stdout), sequence(50000)+"end")
	wantText(t, n.output("a", provider.Stderr), sequence(1000))
}

func TestEnvironmentIsExactAndNeverStored(t *testing.T) {
	n := newNode(t)
	spec := n.spec("a", "env")
	spec.Env = append(spec.Env, "SECRET=hunter2\xff\xfe")
	n.start(spec)
	n.wantExit("a", 0)
	wantText(t, n.output("a", provider.Stdout), strings.Join(spec.Env, "\n")+"\n")
	check(t, filepath.WalkDir(n.store.Dir, func(path string, entry fs.DirEntry, err error) error {
		if err == nil && entry.Type().IsRegular() {
			onWire := base64.StdEncoding.AppendEncode(nil, []byte("SECRET"))
			if data := must(os.ReadFile(path)); bytes.Contains(data, []byte("hunter2")) || bytes.Contains(data, onWire) {
				t.Errorf("%s holds the secret", path)
			}
		}
		return err
	}))
	if mode := must(os.Stat(n.store.Dir)).Mode().Perm(); mode != 0o700 {
		t.Errorf("the keeper's folder has mode %o", mode)
	}
}

func TestAnotherUserReopensItsStdio(t *testing.T) {
	needRoot(t)
	n := newNode(t)
	const want = "54321 54322 54322 54323\n"
	spec := n.shell("fifo", "echo $(id -u) $(id -g) $(id -G) >/dev/stdout && : >/dev/stderr")
	spec.Dir, spec.User = "/", &proc.User{UID: 54321, GID: 54322, Groups: []uint32{54323}}
	n.start(spec)
	n.wantExit("fifo", 0)
	wantText(t, n.output("fifo", provider.Stdout), want)

	var out screen
	check(t, runExec(t.Context(), spec, provider.Streams{Stdout: &out}))
	wantText(t, out.String(), want)

	spec.ID, spec.LogPath, spec.TTY = "tty", n.logPath("tty"), true
	n.start(spec)
	n.wantExit("tty", 0)
	wantText(t, n.output("tty", provider.Stdout), strings.ReplaceAll(want, "\n", "\r\n"))
}

func TestExitRecordIsRetried(t *testing.T) {
	n := newNode(t)
	n.start(n.shell("a", awaitFile("go")+"exit 9"))
	draft := n.store.Task("a").Path(ExitFile + DraftSuffix)
	check(t, errors.Join(os.Remove(draft), os.Mkdir(draft, 0o700)))
	n.touch("go")
	eventually(t, "a failed write", func() bool {
		return bytes.Contains(must(os.ReadFile(n.store.Path(LogFile))), []byte("will keep trying"))
	})
	check(t, os.Remove(draft))
	n.wantExit("a", 9)
}

func TestFloodIsBoundedOnDiskWhileAnotherTaskCompletes(t *testing.T) {
	n := newNode(t)
	flood := n.spec("flood", "yes")
	flood.LogLimits = crilog.Limits{MaxSize: 256 << 10, MaxFiles: 3}
	n.start(flood)
	// A rotation makes its new file before it removes the oldest.
	most := flood.LogLimits.MaxSize * int64(flood.LogLimits.MaxFiles)
	size := func() int64 {
		size := must(crilog.Size(flood.LogPath))
		if size > most+flood.LogLimits.MaxSize {
			t.Fatalf("the flood's log has %d bytes", size)
		}
		return size
	}
	eventually(t, "the flood to fill its files", func() bool { return size() > most/2 })

	n.start(n.shell("other", "seq 20000"))
	eventually(t, "the other task's end", func() bool { size(); return must(n.State("other")).Phase == Exited })
	n.wantExit("other", 0)
	if lines := strings.Count(n.output("other", provider.Stdout), "\n"); lines != 20000 {
		t.Errorf("the other task's log has %d lines", lines)
	}
}
