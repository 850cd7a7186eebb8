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

	"github.com/vkubelet/vkubelet/provider/supervisor/proc"
	"github.com/vkubelet/vkubelet/provider/supervisor/procio"
)

// recordFormat changes only when an older reader would misread a record. New
// fields do not change it.
const recordFormat = 1

// The files of a task's directory.
const (
	// IntentFile is durable before the command may run. It becomes RunningFile
	// once the command does.
	IntentFile  = "intent.json"
	RunningFile = "running.json"
	ExitFile    = "exit.json"
	// A container's launch writes RuntimeFile before `create` and InitFile before
	// `start`. Neither means anything after a reboot, so neither is synced.
	RuntimeFile = "runtime.json"
	InitFile    = "init.json"

	StdinFile  = "stdin"
	StdoutFile = "stdout"
	StderrFile = "stderr"

	DraftSuffix = ".tmp"
)

// recordHeader begins every record.
type recordHeader struct {
	Format formatVersion `json:"format"`
}

// formatVersion is always written as recordFormat, so that no writer can forget to set it.
type formatVersion int

func (formatVersion) MarshalJSON() ([]byte, error) { return json.Marshal(recordFormat) }

// anyRecord is the content of one of a task's files.
type anyRecord interface {
	RunRecord | ExitRecord | RuntimeRecord | InitRecord
}

// RunRecord is all that another keeper needs to adopt a task.
type RunRecord struct {
	recordHeader
	BootID      string        `json:"bootID"`
	Process     proc.Identity `json:"process"`
	StartedAt   time.Time     `json:"startedAt"`
	Marker      string        `json:"marker,omitempty"`
	StdinOnce   bool          `json:"stdinOnce,omitempty"`
	TTY         bool          `json:"tty,omitempty"`
	LogPath     string        `json:"logPath"`
	LogMaxSize  int64         `json:"logMaxSize"`
	LogMaxFiles int           `json:"logMaxFiles"`
	// Container says that Process is in InitFile instead.
	Container    bool `json:"container,omitempty"`
	Confidential bool `json:"confidential,omitempty"`
}

// ExitRecord says how a task ended.
type ExitRecord struct {
	recordHeader
	StartedAt  time.Time `json:"startedAt"`
	FinishedAt time.Time `json:"finishedAt"`
	ExitCode   int       `json:"exitCode"`
	Lost       bool      `json:"lost,omitempty"`
	StartError string    `json:"startError,omitempty"`
}

// TaskDir is the directory of one task.
type TaskDir string

// Path returns the path of one of the task's files.
func (d TaskDir) Path(name string) string { return filepath.Join(string(d), name) }

// Has reports whether the file exists.
func (d TaskDir) Has(name string) bool {
	_, err := os.Lstat(d.Path(name))
	return err == nil
}

// ReadRecord returns nil if there is no such file, and ErrDamaged for one that no version wrote.
func ReadRecord[R anyRecord](dir TaskDir, name string) (*R, error) {
	data, err := os.ReadFile(dir.Path(name))
	switch {
	case errors.Is(err, fs.ErrNotExist):
		return nil, nil
	case errors.Is(err, syscall.EIO):
		return nil, ErrDamaged
	case err != nil:
		return nil, err
	}
	var header recordHeader
	var record R
	if err = json.Unmarshal(data, &header); err == nil && header.Format > recordFormat {
		return nil, fmt.Errorf("%s has format %d, and this version reads format %d", dir.Path(name), header.Format, recordFormat)
	}
	if header.Format != recordFormat || json.Unmarshal(data, &record) != nil {
		return nil, ErrDamaged
	}
	return &record, nil
}

// WriteIntent durably records that the command is about to run. It also reserves space for the exit
// record, so that a task can end, and have its log deleted, on a disk that has filled up since.
func (d TaskDir) WriteIntent(run RunRecord) error {
	if err := os.WriteFile(d.Path(ExitFile+DraftSuffix), make([]byte, 1024), 0o600); err != nil {
		return err
	}
	if err := writeRecord(d, IntentFile, run); err != nil {
		return err
	}
	return syncDir(filepath.Dir(string(d)))
}

// ConfirmRun records that the command runs. It needs no sync, because after a reboot an intent
// means the same.
func (d TaskDir) ConfirmRun() error { return os.Rename(d.Path(IntentFile), d.Path(RunningFile)) }

// WriteExit durably records the task's exit.
func (d TaskDir) WriteExit(exit ExitRecord) error { return writeRecord(d, ExitFile, exit) }

// WriteExitDraft saves an exit for the next keeper to find, in case this one does not get to call WriteExit.
func (d TaskDir) WriteExitDraft(exit ExitRecord) {
	if draft, err := d.OpenDraft(ExitFile); err == nil {
		_ = WriteDraft(draft, exit)
		procio.Close(draft)
	}
}

// ReadExitDraft returns nil if the exit record's draft holds no exit.
func (d TaskDir) ReadExitDraft() *ExitRecord {
	exit, _ := ReadRecord[ExitRecord](d, ExitFile+DraftSuffix)
	return exit
}

// OpenDraft opens the file in which a record is written before it is renamed into place.
func (d TaskDir) OpenDraft(name string) (*os.File, error) {
	return os.OpenFile(d.Path(name+DraftSuffix), os.O_WRONLY|os.O_CREATE, 0o600)
}

// WriteDraft overwrites a draft in place, so that it works on a full disk.
func WriteDraft[R anyRecord](draft *os.File, record R) error {
	data, err := json.Marshal(record)
	if err != nil {
		return err
	}
	_, err = draft.Write(data)
	return errors.Join(err, draft.Truncate(int64(len(data))))
}

// writeRecord is atomic and durable.
func writeRecord[R RunRecord | ExitRecord](dir TaskDir, name string, record R) error {
	draft, err := dir.OpenDraft(name)
	if err != nil {
		return err
	}
	if err = errors.Join(WriteDraft(draft, record), draft.Sync(), draft.Close()); err != nil {
		return err
	}
	if err = os.Rename(draft.Name(), dir.Path(name)); err != nil {
		return err
	}
	return syncDir(string(dir))
}

// ReplaceRecord writes a record atomically, even with several writers, but not durably.
func ReplaceRecord[R anyRecord](dir TaskDir, name string, record R) error {
	draft, err := os.CreateTemp(string(dir), name+".*"+DraftSuffix)
	if err != nil {
		return err
	}
	if err = errors.Join(WriteDraft(draft, record), draft.Close()); err == nil {
		err = os.Rename(draft.Name(), dir.Path(name))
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

// Lock waits until no launch of the task is under way. A launch holds the lock
// until it has run the command or given up, even if its keeper has died.
func (d TaskDir) Lock(timeout time.Duration) (*os.File, error) {
	dir, err := os.Open(string(d))
	if err != nil {
		return nil, err
	}
	if err := procio.FlockWithin(dir, timeout); err != nil {
		return nil, errors.Join(err, dir.Close())
	}
	return dir, nil
}

// AwaitLaunch waits for a launch by an earlier keeper, and calls kill if that hangs. A killed
// process does nothing more, even if it cannot end.
func (d TaskDir) AwaitLaunch(timeout time.Duration, kill func()) error {
	dirLock, err := d.Lock(timeout)
	if errors.Is(err, syscall.EWOULDBLOCK) {
		kill()
		return nil
	}
	procio.Close(dirLock)
	return err
}

// Remove deletes the directory, and the exit record last, so that no crash makes the task look alive.
func (d TaskDir) Remove() error {
	for _, name := range []string{IntentFile, RunningFile} {
		if err := os.Remove(d.Path(name)); err != nil && !errors.Is(err, fs.ErrNotExist) {
			return err
		}
	}
	return os.RemoveAll(string(d))
}

// InitRecord names a container's init. It is written once the intent is
// durable, and a container without it has never been started.
type InitRecord struct {
	recordHeader
	Process proc.Identity `json:"process"`
}

// RuntimeRecord is all that a keeper needs to call a container's runtime.
type RuntimeRecord struct {
	recordHeader
	Args    proc.RawStrings `json:"args"`
	Env     proc.RawStrings `json:"env"`
	Bundle  string          `json:"bundle"`
	Timeout time.Duration   `json:"patience"`
}

// confidentialFile marks a task whose start error the reader must withhold, because an older keeper
// records it in full.
const confidentialFile = "confidential"

func (d TaskDir) markConfidential() error {
	if err := os.Mkdir(string(d), 0o700); err != nil && !errors.Is(err, fs.ErrExist) {
		return err
	}
	return os.WriteFile(d.Path(confidentialFile), nil, 0o600)
}
