package keeper

import (
	"errors"
	"fmt"
	"io/fs"
	"os"
	"path/filepath"
	"time"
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

func (s store) state(id string) (State, error) {
	dir := s.task(id)
	if exit, err := readRecord[exitRecord](dir, exitFile); err != nil {
		return State{}, err
	} else if exit != nil {
		return State{
			Phase: Exited, StartedAt: exit.StartedAt, FinishedAt: exit.FinishedAt,
			ExitCode: exit.ExitCode, Lost: exit.Lost, StartError: exit.StartError,
		}, nil
	}
	run, confirmed, err := dir.readRun()
	switch {
	case err != nil || run == nil:
		return State{}, err
	case run.BootID != s.bootID:
		return State{Phase: Exited, StartedAt: run.StartedAt, FinishedAt: run.lastSignOfLife(), ExitCode: lostCode, Lost: true}, nil
	case confirmed:
		if err := dir.readInit(run); err != nil {
			return State{}, err
		}
		return State{Phase: Running, PID: run.Process.PID, StartedAt: run.StartedAt}, nil
	default:
		// A start is under way or was cut short; Start finds out which.
		return State{}, nil
	}
}

func (r *runRecord) lastSignOfLife() time.Time {
	if log, err := os.Stat(r.LogPath); err == nil && log.ModTime().After(r.StartedAt) {
		return log.ModTime()
	}
	return r.StartedAt
}
