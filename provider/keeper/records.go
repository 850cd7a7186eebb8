package keeper

import (
	"encoding/json"
	"errors"
	"fmt"
	"io/fs"
	"os"
	"path/filepath"
	"time"

	"golang.org/x/sys/unix"
)

// recordFormat changes only when an older reader would misread a record. New
// fields do not change it.
const recordFormat = 1

// The files of a task's folder.
const (
	// intentFile is durable before the command may run. It becomes runningFile
	// once the command does.
	intentFile  = "intent.json"
	runningFile = "running.json"
	exitFile    = "exit.json"
	// A container's launch writes runtimeFile before `create` and initFile before
	// `start`. Neither means anything after a reboot, so neither is synced.
	runtimeFile = "runtime.json"
	initFile    = "init.json"

	stdinFile  = "stdin"
	stdoutFile = "stdout"
	stderrFile = "stderr"

	draftSuffix = ".tmp"
)

type recordHeader struct {
	Format int `json:"format"`
}

// runRecord is all that another keeper needs to adopt a task.
type runRecord struct {
	recordHeader
	BootID      string    `json:"bootID"`
	Process     identity  `json:"process"`
	StartedAt   time.Time `json:"startedAt"`
	Marker      string    `json:"marker,omitempty"`
	StdinOnce   bool      `json:"stdinOnce,omitempty"`
	TTY         bool      `json:"tty,omitempty"`
	LogPath     string    `json:"logPath"`
	LogMaxSize  int64     `json:"logMaxSize"`
	LogMaxFiles int       `json:"logMaxFiles"`
	// Container says that Process is in initFile instead.
	Container bool `json:"container,omitempty"`
}

type exitRecord struct {
	recordHeader
	StartedAt  time.Time `json:"startedAt"`
	FinishedAt time.Time `json:"finishedAt"`
	ExitCode   int       `json:"exitCode"`
	Lost       bool      `json:"lost,omitempty"`
	StartError string    `json:"startError,omitempty"`
}

// taskDir is the folder of one task.
type taskDir string

func (d taskDir) path(name string) string { return filepath.Join(string(d), name) }

// readRun returns nil if there is no record; confirmed is false for an intent.
func (d taskDir) readRun() (run *runRecord, confirmed bool, err error) {
	if run, err = readRecord[runRecord](d, runningFile); run != nil || err != nil {
		return run, true, err
	}
	run, err = readRecord[runRecord](d, intentFile)
	return run, false, err
}

// readInit completes a container's record from this boot.
func (d taskDir) readInit(run *runRecord) error {
	if !run.Container {
		return nil
	}
	created, err := readRecord[initRecord](d, initFile)
	if created != nil {
		run.Process = created.Process
	}
	return err
}

// readRecord returns nil if there is no such file.
func readRecord[R runRecord | exitRecord | runtimeRecord | initRecord](dir taskDir, name string) (*R, error) {
	data, err := os.ReadFile(dir.path(name))
	if errors.Is(err, fs.ErrNotExist) {
		return nil, nil
	} else if err != nil {
		return nil, err
	}
	var header recordHeader
	var record R
	if err = json.Unmarshal(data, &header); err == nil && header.Format != recordFormat {
		return nil, fmt.Errorf("%s has format %d, and this version reads format %d", dir.path(name), header.Format, recordFormat)
	}
	if err = json.Unmarshal(data, &record); err != nil {
		return nil, fmt.Errorf("%s is damaged: %w", dir.path(name), err)
	}
	return &record, nil
}

// writeIntent also sets aside the exit record's space, so that a task can end,
// and have its log deleted, on a disk that has filled up since.
func (d taskDir) writeIntent(run runRecord) error {
	if err := os.WriteFile(d.path(exitFile+draftSuffix), make([]byte, 1024), 0o600); err != nil {
		return err
	}
	run.Format = recordFormat
	if err := writeRecord(d, intentFile, run); err != nil {
		return err
	}
	return syncDir(filepath.Dir(string(d)))
}

// confirmRun needs no sync: after a reboot both names mean the same.
func (d taskDir) confirmRun() error { return os.Rename(d.path(intentFile), d.path(runningFile)) }

func (d taskDir) writeExit(exit exitRecord) error {
	exit.Format = recordFormat
	return writeRecord(d, exitFile, exit)
}

// writeRecord is atomic and durable. It overwrites a draft in place, which
// takes no new block.
func writeRecord[R runRecord | exitRecord](dir taskDir, name string, record R) error {
	data, err := json.Marshal(record)
	if err != nil {
		return err
	}
	draft, err := os.OpenFile(dir.path(name+draftSuffix), os.O_WRONLY|os.O_CREATE, 0o600)
	if err != nil {
		return err
	}
	_, err = draft.Write(data)
	if err = errors.Join(err, draft.Truncate(int64(len(data))), draft.Sync(), draft.Close()); err != nil {
		return err
	}
	if err = os.Rename(draft.Name(), dir.path(name)); err != nil {
		return err
	}
	return syncDir(string(dir))
}

// writeBootRecord is atomic, but not durable.
func writeBootRecord[R runtimeRecord | initRecord](dir taskDir, name string, record R) error {
	data, err := json.Marshal(record)
	if err != nil {
		return err
	}
	if err := os.WriteFile(dir.path(name+draftSuffix), data, 0o600); err != nil {
		return err
	}
	return os.Rename(dir.path(name+draftSuffix), dir.path(name))
}

func syncDir(path string) error {
	dir, err := os.Open(path)
	if err != nil {
		return err
	}
	return errors.Join(dir.Sync(), dir.Close())
}

// lock waits until no launch of the task is under way. A launch holds the lock
// until it has run the command or given up, even if its keeper has died.
func (d taskDir) lock() (*os.File, error) {
	dir, err := os.Open(string(d))
	if err != nil {
		return nil, err
	}
	if err := flock(dir, unix.LOCK_EX); err != nil {
		return nil, errors.Join(err, dir.Close())
	}
	return dir, nil
}

// remove deletes the exit record last, so that no crash revives the task.
func (d taskDir) remove() error {
	for _, name := range []string{intentFile, runningFile} {
		if err := os.Remove(d.path(name)); err != nil && !errors.Is(err, fs.ErrNotExist) {
			return err
		}
	}
	return os.RemoveAll(string(d))
}
