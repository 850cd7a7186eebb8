package keeper

import (
	"cmp"
	"errors"
	"fmt"
	"io/fs"
	"log/slog"
	"os"
	"syscall"
	"time"
)

var errStopping = errors.New("the keeper is stopping")

// task is a claim on an ID, held to start, adopt, supervise or remove it.
type task struct {
	id  string
	dir taskDir
	log *slog.Logger

	// running is closed once the fields below are set and the records say
	// Running. It never is if the claim ends first.
	running chan struct{}
	main    mainProcess
	console *console
	run     runRecord
	// adopted says that an earlier keeper launched the task, and foundGone that it had ended by then.
	adopted, foundGone bool

	// heldOutput is set when a keeper that stops leaves a child running.
	heldOutput heldOutput

	// released is closed when the claim ends.
	released chan struct{}
}

// runs waits until the task runs or is released, and reports which.
func (t *task) runs() bool {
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
func (s *server) start(id string, spec *taskSpec) error {
	t, mine, err := s.claim(id)
	for ; err == nil && !mine; t, mine, err = s.claim(id) {
		if t.runs() {
			return nil
		}
	}
	if err != nil {
		return err
	}
	if state, err := s.store.state(id); err != nil || state.Phase != Absent {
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
			startError = withhold(startError)
		}
		return s.finish(t, exitRecord{StartedAt: t.run.StartedAt, FinishedAt: time.Now(), ExitCode: StartErrorCode, StartError: startError})
	}
	t.console.begin()
	return s.confirm(t)
}

// launch makes the task's process, records it, and only then releases it. After an error the command has not run.
func (s *server) launch(t *task, spec *taskSpec) (startError string, err error) {
	if err := os.Mkdir(string(t.dir), 0o700); err != nil && !errors.Is(err, fs.ErrExist) {
		return "", err
	}
	dirLock, err := t.dir.lock(killTimeout)
	if err != nil {
		return "", fmt.Errorf("wait for an earlier start: %w", err)
	}
	defer closeFiles(dirLock)
	if earlier, _, err := s.store.readRun(t.id); earlier != nil || err != nil {
		return "", errors.Join(errors.New("an earlier start may have run the command"), err)
	}

	t.run = runRecord{
		recordHeader: currentHeader(),
		BootID:       s.store.bootID, StartedAt: time.Now(), Marker: spec.Marker, StdinOnce: spec.StdinOnce, TTY: spec.TTY,
		LogPath: spec.LogPath, LogMaxSize: spec.LogMaxSize, LogMaxFiles: spec.LogMaxFiles,
		Container: spec.Bundle != "", Confidential: spec.Confidential,
	}
	var main launch
	if err = t.console.openLog(&t.run); err != nil {
		err = fmt.Errorf("open the log: %w", err)
	} else if t.run.Container {
		main, err = s.launchContainer(t, spec, dirLock)
	} else {
		main, err = s.launchProcess(t, spec, dirLock)
	}
	if err != nil {
		t.console.flush()
		_ = t.dir.remove()
		return "", err
	}
	t.main = main
	if t.run.Container {
		return main.release(), nil
	}
	return releaseWithin(main, cmp.Or(spec.RuntimeTimeout, runtimeTimeout)), nil
}

func (s *server) launchProcess(t *task, spec *taskSpec, dirLock *os.File) (launch, error) {
	defer s.useDisk()()
	stdio, err := t.console.create(spec)
	defer closeFiles(stdio[:]...)
	if err != nil {
		return nil, err
	}
	main, err := s.host.launch(spec, stdio, dirLock)
	if err != nil {
		return nil, err
	}
	t.run.Process = main.id
	s.store.markProcess(t.id, main.id)
	if err := t.dir.writeIntent(t.run); err != nil {
		_ = main.signal(syscall.SIGKILL)
		go main.abandon()
		return nil, err
	}
	return main, nil
}

// releaseWithin gives up on a trampoline that hangs, as on a dead mount. Once
// killed it runs nothing, even if it cannot end.
func releaseWithin(main launch, patience time.Duration) (startError string) {
	released := make(chan string, 1)
	go func() { released <- main.release() }()
	select {
	case startError = <-released:
		return startError
	case <-time.After(patience):
		_ = main.signal(syscall.SIGKILL)
		return fmt.Sprintf("the command did not start in %s", patience)
	}
}

// confirm records that the command runs, and supervises it from then on.
func (s *server) confirm(t *task) error {
	err := s.persist(t, t.dir.confirmRun)
	s.supervise(t)
	return err
}

// supervise announces the task, and waits in the background for its end or the keeper's.
func (s *server) supervise(t *task) {
	close(t.running)
	s.subscribers.publish(t.id)
	go func() {
		defer s.release(t)
		var end ending
		select {
		case end = <-t.main.ended():
		case <-s.stopping:
			select {
			case end = <-t.main.ended():
			default:
				s.restoreRun(t)
				if !t.adopted {
					t.heldOutput = t.dir.holdOutput()
				}
				t.console.flush()
				t.console.dismiss(errStopping)
				return
			}
		}
		exit := t.noteEnd(end)
		t.main.sweep()
		_ = s.finish(t, exit)
	}()
}

// noteEnd returns the task's exit record, and leaves a draft of it.
func (t *task) noteEnd(end ending) exitRecord {
	exit := exitRecord{StartedAt: t.run.StartedAt, FinishedAt: time.Now(), ExitCode: end.code, Lost: end.lost}
	if t.adopted {
		if noted := t.dir.awaitNotedEnd(t.run.Process); noted != nil {
			return *noted
		}
	}
	if t.foundGone {
		exit.FinishedAt = time.Time{}
	}
	if end.lost {
		exit.ExitCode = lostCode
	} else {
		t.dir.noteEnd(exit)
	}
	return exit
}

// finish completes the log, and only then records the end.
func (s *server) finish(t *task, exit exitRecord) error {
	done := s.useDisk()
	t.console.endInput()
	t.console.flush()
	done()
	err := s.persist(t, func() error { return t.dir.writeExit(exit) })
	if err != nil {
		t.log.Error("Gave up on a task's exit record", "exitCode", exit.ExitCode, "err", err)
	}
	t.console.dismiss(nil)
	s.subscribers.publish(t.id)
	return err
}

// persist repeats a write until it succeeds, the task's folder is gone or the keeper stops.
func (s *server) persist(t *task, write func() error) error {
	for attempt := 0; ; attempt++ {
		done := s.useDisk()
		err := write()
		done()
		if err == nil || errors.Is(err, fs.ErrNotExist) || isClosed(s.stopping) {
			return err
		}
		if attempt == 0 {
			t.log.Error("Could not write a task's record; will keep trying", "err", err)
		}
		select {
		case <-time.After(50 * time.Millisecond << min(attempt, 5)):
		case <-s.stopping:
		}
	}
}
