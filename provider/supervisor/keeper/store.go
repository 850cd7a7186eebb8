package keeper

import (
	"context"
	"errors"
	"fmt"
	"io/fs"
	"net"
	"os"
	"path/filepath"
	"strings"

	"github.com/vkubelet/vkubelet/provider/supervisor/proc"
	"github.com/vkubelet/vkubelet/provider/unixsocket"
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
	return unixsocket.Dial(ctx, s.Dir, SocketFile)
}

// When the agent or the keeper finds a damaged record, it keeps a copy and rewrites the record
// from what is still known. A keeper of any version can then go on with the task.

// damagedDir is where in a task's directory its damaged records go.
const damagedDir = "damaged"

// ErrDamaged is the error for a record that no version of the keeper can have written.
var ErrDamaged = errors.New("the record is damaged")

// damage returns the path of a record that was set aside, if there is one.
func (d TaskDir) damage() string {
	entries, _ := os.ReadDir(d.Path(damagedDir))
	if len(entries) == 0 {
		return ""
	}
	return filepath.Join(d.Path(damagedDir), entries[0].Name())
}

// SetAside keeps a copy of a damaged record. The record stays in place too, because without one the
// task could run again. After a failure, as on a full disk, the next reader tries again.
func (d TaskDir) SetAside(name string) {
	_ = os.Mkdir(d.Path(damagedDir), 0o700)
	_ = os.Link(d.Path(name), filepath.Join(d.Path(damagedDir), name))
}

// processPrefix begins the name of the file that MarkProcess creates. A name survives any damage to
// the content of files.
func (s TaskStore) processPrefix() string { return "process." + s.BootID + "." }

const processSuffix = "%d.%d"

// MarkProcess records a task's main process in the name of an empty file.
func (s TaskStore) MarkProcess(id string, process proc.Identity) {
	name := s.processPrefix() + fmt.Sprintf(processSuffix, process.PID, process.Start)
	_ = os.WriteFile(s.Task(id).Path(name), nil, 0o600)
}

// findProcess identifies a task's main process without its records. It returns the zero identity
// if the task had no process in this boot.
func (s TaskStore) findProcess(id string) proc.Identity {
	var latest proc.Identity
	entries, _ := os.ReadDir(string(s.Task(id)))
	for _, entry := range entries {
		if suffix, ok := strings.CutPrefix(entry.Name(), s.processPrefix()); ok {
			var marked proc.Identity
			// An aborted launch leaves such a file too, so the latest one counts.
			if _, err := fmt.Sscanf(suffix, processSuffix, &marked.PID, &marked.Start); err == nil && marked.Start >= latest.Start {
				latest = marked
			}
		}
	}
	if latest != (proc.Identity{}) {
		return latest
	}
	// Older keepers create no such files.
	return s.Task(id).findWriter()
}

// findWriter returns the oldest session leader whose output goes to the task's FIFOs. It needs /proc.
func (d TaskDir) findWriter() (oldest proc.Identity) {
	dir, err := filepath.EvalSymlinks(string(d))
	if err != nil {
		return oldest
	}
	all, _ := proc.List()
	for _, p := range all {
		if p.Session != p.PID || oldest.PID != 0 && oldest.Start <= p.Start {
			continue
		}
		for _, fd := range []int{1, 2} {
			if target, _ := os.Readlink(fmt.Sprintf("/proc/%d/fd/%d", p.PID, fd)); filepath.Dir(target) == dir {
				oldest = p.Identity
			}
		}
	}
	return oldest
}

// salvageRun replaces a damaged run record. If it finds no process, it leaves BootID empty, so the
// task counts as lost in a reboot.
func (s TaskStore) salvageRun(id, name string) *RunRecord {
	dir := s.Task(id)
	run := &RunRecord{Process: s.findProcess(id)}
	if run.Process != (proc.Identity{}) {
		run.BootID = s.BootID
	}
	if info, err := os.Stat(dir.Path(name)); err == nil {
		run.StartedAt = info.ModTime()
	}
	run.Container = dir.Has(RuntimeFile)
	dir.SetAside(name)
	_ = ReplaceRecord(dir, name, *run)
	return run
}

func (s TaskStore) salvageInit(id string) *InitRecord {
	created := &InitRecord{Process: s.findProcess(id)}
	s.Task(id).SetAside(InitFile)
	_ = ReplaceRecord(s.Task(id), InitFile, *created)
	return created
}

// salvageExit returns nil if the task has not ended after all.
func (s TaskStore) salvageExit(id string) (*ExitRecord, error) {
	dir := s.Task(id)
	dir.SetAside(ExitFile)
	run, _, err := s.ReadRun(id)
	if err != nil {
		return nil, err
	}
	exit := ExitRecord{ExitCode: LostCode, Lost: true}
	if run != nil {
		if run.BootID == s.BootID && run.Process.Running() {
			_ = os.Remove(dir.Path(ExitFile))
			return nil, nil
		}
		exit.StartedAt = run.StartedAt
	}
	if draft := dir.ReadExitDraft(); draft != nil {
		exit = *draft
	}
	_ = ReplaceRecord(dir, ExitFile, exit)
	return &exit, nil
}
