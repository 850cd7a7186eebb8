package keeper

import (
	"errors"
	"fmt"
	"io/fs"
	"os"
	"path/filepath"
)

// store is the keeper's folder, as both the keeper and its clients see it.
type store struct {
	dir    string
	bootID string
}

func openStore(stateDir string) (store, error) {
	if !filepath.IsAbs(stateDir) {
		return store{}, fmt.Errorf("state directory %q is not absolute", stateDir)
	}
	boot, err := BootID()
	if err != nil {
		return store{}, fmt.Errorf("read the boot ID: %w", err)
	}
	return store{dir: filepath.Join(stateDir, "keeper"), bootID: boot}, nil
}

func (s store) create() error {
	if err := os.MkdirAll(s.path("tasks"), 0o700); err != nil {
		return err
	}
	return os.Chmod(s.dir, 0o700)
}

func (s store) path(name string) string { return filepath.Join(s.dir, name) }

func (s store) task(id string) taskDir { return taskDir(filepath.Join(s.dir, "tasks", id)) }

func (s store) list() ([]string, error) {
	entries, err := os.ReadDir(s.path("tasks"))
	if err != nil && !errors.Is(err, fs.ErrNotExist) {
		return nil, err
	}
	var ids []string
	for _, entry := range entries {
		if entry.IsDir() && validateID(entry.Name()) == nil {
			ids = append(ids, entry.Name())
		}
	}
	return ids, nil
}

// readRun returns nil if there is no record; confirmed is false for an intent.
func (s store) readRun(id string) (run *runRecord, confirmed bool, err error) {
	for _, name := range []string{runningFile, intentFile} {
		if run, err = readRecord[runRecord](s.task(id), name); errors.Is(err, errDamaged) {
			run, err = s.salvageRun(id, name), nil
		}
		if confirmed = name == runningFile; run != nil || err != nil {
			break
		}
	}
	if run == nil || !run.Container || run.BootID != s.bootID {
		return run, confirmed, err
	}
	created, err := readRecord[initRecord](s.task(id), initFile)
	if errors.Is(err, errDamaged) {
		created, err = s.salvageInit(id), nil
	}
	if created != nil {
		run.Process = created.Process
	}
	return run, confirmed, err
}

// readExit returns nil if there is no record.
func (s store) readExit(id string) (*exitRecord, error) {
	dir := s.task(id)
	exit, err := readRecord[exitRecord](dir, exitFile)
	if errors.Is(err, errDamaged) {
		return s.salvageExit(id)
	}
	if exit != nil && exit.StartError != "" && dir.has(confidentialFile) {
		if withheld := withhold(exit.StartError); withheld != exit.StartError {
			exit.StartError = withheld
			_ = replaceRecord(dir, exitFile, *exit)
		}
	}
	return exit, err
}

func (s store) state(id string) (State, error) {
	state, err := s.recordedState(id)
	if state.Phase != Absent {
		state.Damage = s.task(id).damage()
	}
	return state, err
}

func (s store) recordedState(id string) (State, error) {
	if exit, err := s.readExit(id); err != nil {
		return State{}, err
	} else if exit != nil {
		return exit.state(), nil
	}
	run, confirmed, err := s.readRun(id)
	switch {
	case err != nil || run == nil:
		return State{}, err
	case run.BootID != s.bootID:
		if exit := s.task(id).notedEnd(); exit != nil {
			return exit.state(), nil
		}
		return State{Phase: Exited, StartedAt: run.StartedAt, ExitCode: lostCode, Lost: true}, nil
	case confirmed:
		return State{Phase: Running, PID: run.Process.PID, StartedAt: run.StartedAt}, nil
	default:
		// A start is under way or was cut short; Start finds out which.
		return State{}, nil
	}
}

func (e exitRecord) state() State {
	return State{
		Phase: Exited, StartedAt: e.StartedAt, FinishedAt: e.FinishedAt,
		ExitCode: e.ExitCode, Lost: e.Lost, StartError: e.StartError,
	}
}
