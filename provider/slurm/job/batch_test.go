//go:build linux

package job

import (
	"log/slog"
	"os"
	"path/filepath"
	"slices"
	"strings"
	"testing"

	v1 "k8s.io/api/core/v1"

	"github.com/vkubelet/vkubelet/provider/slurm/spool"
)

func must(t *testing.T, err error) {
	t.Helper()
	if err != nil {
		t.Fatal(err)
	}
}

func newJobDir(t *testing.T) spool.JobDir {
	t.Helper()
	node, err := spool.Open(t.TempDir(), "cluster", "node")
	must(t, err)
	must(t, node.Job("uid").WriteManifest(&spool.Manifest{Revision: 1, Pod: &v1.Pod{}}))
	return node.Job("uid")
}

func TestOnlyOneRunOfOneJobGetsThePod(t *testing.T) {
	dir := newJobDir(t)
	for _, run := range []struct {
		id, restarts string
		gets         bool
	}{{"6", "1", false}, {"7", "", true}, {"8", "0", false}, {"7", "1", false}} {
		step := batchStep{terminated: t.Context()}
		if _, err := step.claim([]string{string(dir), run.id, run.restarts, "", "", "", ""}); (err == nil) != run.gets {
			t.Errorf("%+v: %v", run, err)
		}
	}
}

func TestASweepRemovesOnlyWhatKilledJobsOfThisHostLeft(t *testing.T) {
	parent, log := t.TempDir(), slog.New(slog.DiscardHandler)
	open := func(host string) *scratch {
		s, err := newScratch("", allocation{JobID: "1", Host: host, TempDir: parent})
		must(t, err)
		return s
	}
	live, killed, elsewhere, sweeper := open("n1"), open("n1"), open("n10"), open("n1")
	must(t, os.MkdirAll(filepath.Join(killed.path, "cache", "module"), 0o700))
	must(t, os.Chmod(filepath.Join(killed.path, "cache"), 0))
	killed.lock.Close()
	elsewhere.lock.Close()
	link := filepath.Join(parent, sweeper.prefix+"link")
	must(t, os.Symlink(elsewhere.path, link))

	sweeper.sweep(log)
	sweeper.remove(log)
	left, _ := filepath.Glob(parent + "/*")
	if want := slices.Sorted(slices.Values([]string{live.path, elsewhere.path, link})); !slices.Equal(left, want) {
		t.Errorf("left are %v, want %v", left, want)
	}
	live.remove(log)
}

// stuckFile takes nothing until it is released.
type stuckFile struct {
	released chan struct{}
	text     strings.Builder
}

func (f *stuckFile) Write(p []byte) (int, error) {
	<-f.released
	return f.text.Write(p)
}

func TestOutputIsBoundedAndWaitsForNoFile(t *testing.T) {
	file := &stuckFile{released: make(chan struct{})}
	out := newOutput(file)
	for range 10 * maxQueuedWrites {
		_, _ = out.Write(make([]byte, 32<<10))
	}
	close(file.released)
	out.flush()
	<-out.flushed
	if got := file.text.String(); len(got) != maxOutputSize+len(outputFull) || !strings.HasSuffix(got, outputFull) {
		t.Errorf("the file has %d bytes", len(got))
	}
}
