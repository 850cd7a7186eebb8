package keeper

import (
	"context"
	"errors"
	"fmt"
	"io/fs"
	"net"
	"os"
	"path/filepath"

	"github.com/vkubelet/vkubelet/provider/supervisor/proc"
	"github.com/vkubelet/vkubelet/provider/supervisor/procio"
)

// The files in a TaskStore's directory.
const (
	SocketFile = "keeper.sock"
	// LockFile holds the PID of the keeper that has it locked.
	LockFile = "lock"
	LogFile  = "keeper.log"
)

// TaskStore is the keeper's directory, which both the keeper and its clients read.
type TaskStore struct {
	Dir    string
	BootID string
}

// OpenTaskStore locates the keeper's directory in stateDir. It does not create it.
func OpenTaskStore(stateDir string) (TaskStore, error) {
	if !filepath.IsAbs(stateDir) {
		return TaskStore{}, fmt.Errorf("state directory %q is not absolute", stateDir)
	}
	boot, err := proc.BootID()
	if err != nil {
		return TaskStore{}, fmt.Errorf("read the boot ID: %w", err)
	}
	return TaskStore{Dir: filepath.Join(stateDir, "keeper"), BootID: boot}, nil
}

// Create creates the directory, for its owner alone.
func (s TaskStore) Create() error {
	if err := os.MkdirAll(s.Path("tasks"), 0o700); err != nil {
		return err
	}
	return os.Chmod(s.Dir, 0o700)
}

// Path returns the path of one of the keeper's own files.
func (s TaskStore) Path(name string) string { return filepath.Join(s.Dir, name) }

// Task returns a task's directory, which need not exist.
func (s TaskStore) Task(id string) TaskDir { return TaskDir(filepath.Join(s.Dir, "tasks", id)) }

// List returns the IDs of the tasks that have a directory.
func (s TaskStore) List() ([]string, error) {
	entries, err := os.ReadDir(s.Path("tasks"))
	if err != nil && !errors.Is(err, fs.ErrNotExist) {
		return nil, err
	}
	var ids []string
	for _, entry := range entries {
		if entry.IsDir() && ValidateID(entry.Name()) == nil {
			ids = append(ids, entry.Name())
		}
	}
	return ids, nil
}

// ReadRun returns a task's RunRecord, or nil if it has none. confirmed is false while the record is
// only an intent.
func (s TaskStore) ReadRun(id string) (run *RunRecord, confirmed bool, err error) {
	for _, name := range []string{RunningFile, IntentFile} {
		if run, err = ReadRecord[RunRecord](s.Task(id), name); errors.Is(err, ErrDamaged) {
			run, err = s.salvageRun(id, name), nil
		}
		if confirmed = name == RunningFile; run != nil || err != nil {
			break
		}
	}
	if run == nil || !run.Container || run.BootID != s.BootID {
		return run, confirmed, err
	}
	created, err := ReadRecord[InitRecord](s.Task(id), InitFile)
	if errors.Is(err, ErrDamaged) {
		created, err = s.salvageInit(id), nil
	}
	if created != nil {
		run.Process = created.Process
	}
	return run, confirmed, err
}

// readExit returns nil if there is no record.
func (s TaskStore) readExit(id string) (*ExitRecord, error) {
	dir := s.Task(id)
	exit, err := ReadRecord[ExitRecord](dir, ExitFile)
	if errors.Is(err, ErrDamaged) {
		return s.salvageExit(id)
	}
	if exit != nil && exit.StartError != "" && dir.Has(confidentialFile) {
		if withheld := proc.Withhold(exit.StartError); withheld != exit.StartError {
			exit.StartError = withheld
			_ = ReplaceRecord(dir, ExitFile, *exit)
		}
	}
	return exit, err
}

// State derives a task's state from its records.
func (s TaskStore) State(id string) (State, error) {
	state, err := s.recordedState(id)
	if state.Phase != Absent {
		state.Damage = s.Task(id).damage()
	}
	return state, err
}

func (s TaskStore) recordedState(id string) (State, error) {
	if exit, err := s.readExit(id); err != nil {
		return State{}, err
	} else if exit != nil {
		return exit.state(), nil
	}
	run, confirmed, err := s.ReadRun(id)
	switch {
	case err != nil || run == nil:
		return State{}, err
	case run.BootID != s.BootID:
		if exit := s.Task(id).ReadExitDraft(); exit != nil {
			return exit.state(), nil
		}
		return State{Phase: Exited, StartedAt: run.StartedAt, ExitCode: LostCode, Lost: true}, nil
	case confirmed:
		return State{Phase: Running, PID: run.Process.PID, StartedAt: run.StartedAt}, nil
	default:
		// A start is under way or was cut short; Start finds out which.
		return State{}, nil
	}
}

func (e ExitRecord) state() State {
	return State{
		Phase: Exited, StartedAt: e.StartedAt, FinishedAt: e.FinishedAt,
		ExitCode: e.ExitCode, Lost: e.Lost, StartError: e.StartError,
	}
}

func (s TaskStore) connect(ctx context.Context) (net.Conn, error) {
	return procio.Dial(ctx, s.Dir, SocketFile)
}
