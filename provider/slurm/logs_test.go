package slurm

import (
	"context"
	"errors"
	"fmt"
	"io"
	"path/filepath"
	"strings"
	"sync/atomic"
	"testing"
	"testing/synctest"
	"time"

	v1 "k8s.io/api/core/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"

	"github.com/vkubelet/vkubelet/provider"
	"github.com/vkubelet/vkubelet/provider/slurm/link"
	"github.com/vkubelet/vkubelet/provider/slurm/spool"
	"github.com/vkubelet/vkubelet/provider/supervisor/crilog"
)

func appendToLog(t *testing.T, dir spool.JobDir, attempt int, text string) {
	t.Helper()
	log, err := crilog.OpenWriter(filepath.Join(dir.Logs(), "main", fmt.Sprint(attempt, ".log")), crilog.Limits{MaxSize: 1})
	if err == nil {
		err = errors.Join(log.Write(provider.Stdout, []byte(text)), log.Close())
	}
	if err != nil {
		t.Error(err)
	}
}

func viewOfSecondRun(dir spool.JobDir, state, last v1.ContainerState) podView {
	return podView{dir: dir, status: provider.Status{Containers: []v1.ContainerStatus{
		{Name: "main", ContainerID: "second", RestartCount: 1, State: state, LastTerminationState: last},
	}}}
}

func TestFolderLogsPickTheRunThatTheStatusShows(t *testing.T) {
	dir := spool.JobDir(t.TempDir())
	appendToLog(t, dir, 0, "first")
	appendToLog(t, dir, 1, "second")
	exit := func(id string) v1.ContainerState {
		return v1.ContainerState{Terminated: &v1.ContainerStateTerminated{ContainerID: id, StartedAt: metav1.Now()}}
	}
	waiting := v1.ContainerState{Waiting: &v1.ContainerStateWaiting{}}
	for name, test := range map[string]struct {
		view              podView
		current, previous string
	}{
		"queued":         {podView{dir: dir}, provider.ErrNotStarted.Error(), `previous run of container "main": not found`},
		"running":        {viewOfSecondRun(dir, v1.ContainerState{Running: &v1.ContainerStateRunning{}}, exit("first")), "second", "first"},
		"in its hook":    {viewOfSecondRun(dir, waiting, exit("first")), "second", "first"},
		"backing off":    {viewOfSecondRun(dir, waiting, exit("second")), "second", "second"},
		"ended for good": {viewOfSecondRun(dir, exit("second"), exit("first")), "second", "first"},
	} {
		for previous, want := range map[bool]string{false: test.current, true: test.previous} {
			var got strings.Builder
			if err := folderLogs(t.Context(), func() (podView, bool) { return test.view, true }, "main", provider.LogOptions{Previous: previous}, &got); err != nil {
				got.WriteString(err.Error())
			}
			if got.String() != want {
				t.Errorf("%s, previous %v: got %q, want %q", name, previous, &got, want)
			}
		}
	}
}

type logReceiver func(text string)

func (r logReceiver) Write(p []byte) (int, error) {
	r(string(p))
	return len(p), nil
}

func TestFolderLogsAwaitALateFileAndFollowItToTheJobsEnd(t *testing.T) {
	t.Parallel()
	dir := spool.JobDir(t.TempDir())
	var ended atomic.Bool
	latest := func() (podView, bool) {
		view := viewOfSecondRun(dir, v1.ContainerState{Running: &v1.ContainerStateRunning{}}, v1.ContainerState{})
		view.ended = ended.Load()
		return view, true
	}
	time.AfterFunc(recheckPeriod, func() { appendToLog(t, dir, 1, "late\n") })
	var got string
	err := folderLogs(t.Context(), latest, "main", provider.LogOptions{Follow: true}, logReceiver(func(text string) {
		if got += text; got == "late\n" {
			appendToLog(t, dir, 1, "last\n")
			ended.Store(true)
		}
	}))
	if err != nil || got != "late\nlast\n" {
		t.Errorf("got %q, %v", got, err)
	}
}

func TestBrokenLogGoesOnOnlyWhereItBrokeOff(t *testing.T) {
	for inFolder, want := range map[string]string{
		"one |two |three": "one two three",
		"one t|wo th|ree": "one two three",
		"one two ":        "one two ",
		"two |three four": "one two (broken)",
		"one ":            "one two (broken)",
	} {
		var got strings.Builder
		log := &resumableLog{w: &got}
		_, _ = io.WriteString(log, "one two ")
		err := log.resume(func(w io.Writer) error {
			for part := range strings.SplitSeq(inFolder, "|") {
				if _, err := io.WriteString(w, part); err != nil {
					return err
				}
			}
			return nil
		})
		if errors.Is(err, link.ErrBroken) {
			got.WriteString("(broken)")
		}
		if got.String() != want {
			t.Errorf("with %q in the folder: got %q, %v; want %q", inFolder, &got, err, want)
		}
	}
}

func TestLogsAreRefusedWhileAbandonedReadsHang(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		var reads folderReads
		clients, giveUp := context.WithCancel(t.Context())
		hanging := make(chan struct{})
		for range maxFolderCalls {
			go func() { _ = reads.run(clients, func() error { <-hanging; return nil }) }()
		}
		expect := func(when string, want error) {
			synctest.Wait()
			if err := reads.run(t.Context(), func() error { return nil }); !errors.Is(err, want) {
				t.Errorf("%s: got %v, want %v", when, err, want)
			}
		}
		expect("beside followers", nil)
		giveUp()
		expect("once those have given up", provider.ErrUnreachable)
		close(hanging)
		expect("once the folder answers", nil)
	})
}
