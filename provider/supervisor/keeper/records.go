package keeper

import (
	"encoding/json"
	"errors"
	"fmt"
	"io/fs"
	"os"
	"path/filepath"
	"syscall"
	"time"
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

func currentHeader() recordHeader { return recordHeader{Format: recordFormat} }

// anyRecord is the content of one of a task's files.
type anyRecord interface {
	runRecord | exitRecord | runtimeRecord | initRecord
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
	Container    bool `json:"container,omitempty"`
	Confidential bool `json:"confidential,omitempty"`
}

type exitRecord struct {
	recordHeader
	StartedAt  time.Time `json:"startedAt"`
	FinishedAt time.Time `json:"finishedAt"`
	ExitCode   int       `json:"exitCode"`
	Lost       bool      `json:"lost,omitempty"`
	StartError string    `json:"startError,omitempty"`
}

func (e exitRecord) stamped() exitRecord {
	e.recordHeader = currentHeader()
	return e
}

// taskDir is the folder of one task.
type taskDir string

func (d taskDir) path(name string) string { return filepath.Join(string(d), name) }

func (d taskDir) has(name string) bool {
	_, err := os.Lstat(d.path(name))
	return err == nil
}

// readRecord returns nil if there is no such file, and errDamaged for one that no version wrote.
func readRecord[R anyRecord](dir taskDir, name string) (*R, error) {
	data, err := os.ReadFile(dir.path(name))
	switch {
	case errors.Is(err, fs.ErrNotExist):
		return nil, nil
	case errors.Is(err, syscall.EIO):
		return nil, errDamaged
	case err != nil:
		return nil, err
	}
	var header recordHeader
	var record R
	if err = json.Unmarshal(data, &header); err == nil && header.Format > recordFormat {
		return nil, fmt.Errorf("%s has format %d, and this version reads format %d", dir.path(name), header.Format, recordFormat)
	}
	if header.Format != recordFormat || json.Unmarshal(data, &record) != nil {
		return nil, errDamaged
	}
	return &record, nil
}

// writeIntent also sets aside the exit record's space, so that a task can end,
// and have its log deleted, on a disk that has filled up since.
func (d taskDir) writeIntent(run runRecord) error {
	if err := os.WriteFile(d.path(exitFile+draftSuffix), make([]byte, 1024), 0o600); err != nil {
		return err
	}
	if err := writeRecord(d, intentFile, run); err != nil {
		return err
	}
	return syncDir(filepath.Dir(string(d)))
}

// confirmRun needs no sync: after a reboot both names mean the same.
func (d taskDir) confirmRun() error { return os.Rename(d.path(intentFile), d.path(runningFile)) }

func (d taskDir) writeExit(exit exitRecord) error { return writeRecord(d, exitFile, exit.stamped()) }

// noteEnd puts an end in the exit record's draft, for the next keeper to find if
// this one does not get to complete the record.
func (d taskDir) noteEnd(exit exitRecord) {
	if draft, err := d.openDraft(exitFile); err == nil {
		_ = writeDraft(draft, exit.stamped())
		closeFiles(draft)
	}
}

// notedEnd returns nil if the draft holds no end.
func (d taskDir) notedEnd() *exitRecord {
	exit, _ := readRecord[exitRecord](d, exitFile+draftSuffix)
	return exit
}

func (d taskDir) openDraft(name string) (*os.File, error) {
	return os.OpenFile(d.path(name+draftSuffix), os.O_WRONLY|os.O_CREATE, 0o600)
}

// writeDraft overwrites a draft in place, which takes no new block.
func writeDraft[R anyRecord](draft *os.File, record R) error {
	data, err := json.Marshal(record)
	if err != nil {
		return err
	}
	_, err = draft.Write(data)
	return errors.Join(err, draft.Truncate(int64(len(data))))
}

// writeRecord is atomic and durable.
func writeRecord[R runRecord | exitRecord](dir taskDir, name string, record R) error {
	draft, err := dir.openDraft(name)
	if err != nil {
		return err
	}
	if err = errors.Join(writeDraft(draft, record), draft.Sync(), draft.Close()); err != nil {
		return err
	}
	if err = os.Rename(draft.Name(), dir.path(name)); err != nil {
		return err
	}
	return syncDir(string(dir))
}

// replaceRecord is atomic, even with several writers, but not durable.
func replaceRecord[R anyRecord](dir taskDir, name string, record R) error {
	draft, err := os.CreateTemp(string(dir), name+".*"+draftSuffix)
	if err != nil {
		return err
	}
	if err = errors.Join(writeDraft(draft, record), draft.Close()); err == nil {
		err = os.Rename(draft.Name(), dir.path(name))
	}
	if err != nil {
		_ = os.Remove(draft.Name())
	}
	return err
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
func (d taskDir) lock(patience time.Duration) (*os.File, error) {
	dir, err := os.Open(string(d))
	if err != nil {
		return nil, err
	}
	if err := flockWithin(dir, patience); err != nil {
		return nil, errors.Join(err, dir.Close())
	}
	return dir, nil
}

// awaitLaunch waits out the launch of an earlier keeper, and calls kill if that hangs.
// What has been killed does nothing more, even if it cannot end.
func (d taskDir) awaitLaunch(patience time.Duration, kill func()) error {
	dirLock, err := d.lock(patience)
	if errors.Is(err, syscall.EWOULDBLOCK) {
		kill()
		return nil
	}
	closeFiles(dirLock)
	return err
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
