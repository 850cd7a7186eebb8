package daemon

import (
	"errors"
	"fmt"
	"io/fs"
	"log/slog"
	"os"
	"time"

	"k8s.io/apimachinery/pkg/util/wait"

	"github.com/vkubelet/vkubelet/provider/supervisor/keeper"
	"github.com/vkubelet/vkubelet/provider/supervisor/proc"
	"github.com/vkubelet/vkubelet/provider/supervisor/procio"
)

var errStopping = errors.New("the keeper is stopping")

// task is an exclusive claim on an ID, held while the keeper starts, adopts, supervises or removes it.
type task struct {
	id  string
	dir keeper.TaskDir
	log *slog.Logger

	// running is closed once the fields below are set and the records say
	// Running. It never is if the claim ends first.
	running chan struct{}
	main    *mainProcess
	io      *taskIO
	run     keeper.RunRecord

	// heldOutput is set when a keeper that stops leaves a child running.
	heldOutput heldOutput

	// released is closed when the claim ends.
	released chan struct{}
}

// awaitRunning waits until the task runs or is released, and reports whether it runs.
func (t *task) awaitRunning() bool {
	select {
	case <-t.running:
		return !isClosed(t.released)
	case <-t.released:
		return false
	}
}

func isClosed(c <-chan struct{}) bool {
	select {
	case <-c:
		return true
	default:
		return false
	}
}

// start returns once the records say Running or Exited.
func (s *server) start(id string, spec *keeper.TaskRequest) error {
	t, mine, err := s.claim(id)
	for ; err == nil && !mine; t, mine, err = s.claim(id) {
		if t.awaitRunning() {
			return nil
		}
	}
	if err != nil {
		return err
	}
	if state, err := s.store.State(id); err != nil || state.Phase != keeper.Absent {
		s.release(t)
		return err
	}
	startError, err := s.launch(t, spec)
	if err != nil {
		s.release(t)
		return err
	}
	if startError != "" {
		defer s.release(t)
		if spec.Confidential {
			startError = proc.Withhold(startError)
		}
		return s.finish(t, keeper.ExitRecord{StartedAt: t.run.StartedAt, FinishedAt: time.Now(), ExitCode: proc.StartErrorCode, StartError: startError})
	}
	t.io.startPumps()
	return s.confirm(t)
}

// startFunc lets a process that is on record run its command. If the command cannot run, it returns
// the reason, and the process has ended.
type startFunc func() (startError string)

// launch creates the task's process, records it, and only then starts its command. After an error
// the command has not run.
func (s *server) launch(t *task, spec *keeper.TaskRequest) (startError string, err error) {
	if err := os.Mkdir(string(t.dir), 0o700); err != nil && !errors.Is(err, fs.ErrExist) {
		return "", err
	}
	dirLock, err := t.dir.Lock(proc.KillTimeout)
	if err != nil {
		return "", fmt.Errorf("wait for an earlier start: %w", err)
	}
	defer procio.Close(dirLock)
	if earlier, _, err := s.store.ReadRun(t.id); earlier != nil || err != nil {
		return "", errors.Join(errors.New("an earlier start may have run the command"), err)
	}

	t.run = keeper.RunRecord{
		BootID: s.store.BootID, StartedAt: time.Now(), Marker: spec.Marker, StdinOnce: spec.StdinOnce, TTY: spec.TTY,
		LogPath: spec.LogPath, LogMaxSize: spec.LogMaxSize, LogMaxFiles: spec.LogMaxFiles,
		Container: spec.Bundle != "", Confidential: spec.Confidential,
	}
	create := s.createProcess
	if t.run.Container {
		create = s.createContainer
	}
	var start startFunc
	if err = t.io.openLog(&t.run); err != nil {
		err = fmt.Errorf("open the log: %w", err)
	} else {
		start, err = create(t, spec, dirLock)
	}
	if err != nil {
		t.io.flush()
		_ = t.dir.Remove()
		return "", err
	}
	return start(), nil
}

// confirm records that the command runs, and supervises it from then on.
func (s *server) confirm(t *task) error {
	err := s.retryWrite(t, t.dir.ConfirmRun)
	s.supervise(t)
	return err
}

// supervise notifies subscribers that the task runs. It then waits in the background until the task
// exits or the keeper stops.
func (s *server) supervise(t *task) {
	close(t.running)
	s.subscribers.publish(t.id)
	go func() {
		defer s.release(t)
		var end proc.Exit
		select {
		case end = <-t.main.exits:
		case <-s.stopping:
			select {
			case end = <-t.main.exits:
			default:
				s.restoreRun(t)
				if !t.main.adopted {
					t.heldOutput = holdOutput(t.dir)
				}
				t.io.flush()
				t.io.clients.End(errStopping)
				return
			}
		}
		exit := t.prepareExit(end)
		t.main.killLeftovers()
		_ = s.finish(t, exit)
	}()
}

// prepareExit returns the task's exit record, and saves a draft of it.
func (t *task) prepareExit(end proc.Exit) keeper.ExitRecord {
	exit := keeper.ExitRecord{StartedAt: t.run.StartedAt, FinishedAt: time.Now(), ExitCode: end.Code, Lost: end.Lost}
	if t.main.adopted {
		if drafted := awaitExitDraft(t.dir, t.run.Process); drafted != nil {
			return *drafted
		}
	}
	if t.main.foundGone {
		exit.FinishedAt = time.Time{}
	}
	if end.Lost {
		exit.ExitCode = keeper.LostCode
	} else {
		t.dir.WriteExitDraft(exit)
	}
	return exit
}

// finish completes the log, and only then records the end.
func (s *server) finish(t *task, exit keeper.ExitRecord) error {
	done := s.acquireDisk()
	t.io.endInput()
	t.io.flush()
	done()
	err := s.retryWrite(t, func() error { return t.dir.WriteExit(exit) })
	if err != nil {
		t.log.Error("gave up on a task's exit record", "exitCode", exit.ExitCode, "error", err)
	}
	t.io.clients.End(nil)
	s.subscribers.publish(t.id)
	return err
}

// retryWrite repeats a write until it succeeds, the task's directory is gone or the keeper stops.
func (s *server) retryWrite(t *task, write func() error) error {
	backoff := wait.Backoff{Duration: 50 * time.Millisecond, Factor: 2, Steps: 5}
	for first := true; ; first = false {
		done := s.acquireDisk()
		err := write()
		done()
		if err == nil || errors.Is(err, fs.ErrNotExist) || isClosed(s.stopping) {
			return err
		}
		if first {
			t.log.Error("could not write a task's record; will keep trying", "error", err)
		}
		select {
		case <-time.After(backoff.Step()):
		case <-s.stopping:
		}
	}
}

// restoreRun rewrites a salvaged record with what only this keeper knows, such as the log's path.
func (s *server) restoreRun(t *task) {
	if run, _, _ := s.store.ReadRun(t.id); run != nil && run.LogPath != t.run.LogPath {
		if err := keeper.ReplaceRecord(t.dir, keeper.RunningFile, t.run); err != nil {
			t.log.Error("could not restore a damaged record", "error", err)
		}
	}
}
