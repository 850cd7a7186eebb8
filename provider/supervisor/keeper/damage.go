package keeper

import (
	"errors"
	"fmt"
	"os"
	"path/filepath"
	"strings"
)

// Whoever finds a record damaged, agent or keeper, sets it aside and puts what is
// still known in its place. A keeper of any version can then go on with the task.

// damagedDir is where in a task's folder its damaged records go.
const damagedDir = "damaged"

var errDamaged = errors.New("the record is damaged")

// damage returns the path of a record that was set aside, if there is one.
func (d taskDir) damage() string {
	entries, _ := os.ReadDir(d.path(damagedDir))
	if len(entries) == 0 {
		return ""
	}
	return filepath.Join(d.path(damagedDir), entries[0].Name())
}

// setAside leaves the record in place too, as without one the task could run again.
// After a failure, as on a full disk, the next reader tries again.
func (d taskDir) setAside(name string) {
	_ = os.Mkdir(d.path(damagedDir), 0o700)
	_ = os.Link(d.path(name), filepath.Join(d.path(damagedDir), name))
}

// processPrefix begins the name of an empty file that repeats who a task's main
// process is. No damage to a file's content can touch that.
func (s store) processPrefix() string { return "process." + s.bootID + "." }

const processSuffix = "%d.%d"

func (s store) markProcess(id string, process identity) {
	name := s.processPrefix() + fmt.Sprintf(processSuffix, process.PID, process.Start)
	_ = os.WriteFile(s.task(id).path(name), nil, 0o600)
}

// findProcess needs no record. It returns the zero identity if the task had no process in this boot.
func (s store) findProcess(id string) identity {
	var latest identity
	entries, _ := os.ReadDir(string(s.task(id)))
	for _, entry := range entries {
		if suffix, ok := strings.CutPrefix(entry.Name(), s.processPrefix()); ok {
			var marked identity
			// A launch that was withdrawn leaves its mark too.
			if _, err := fmt.Sscanf(suffix, processSuffix, &marked.PID, &marked.Start); err == nil && marked.Start >= latest.Start {
				latest = marked
			}
		}
	}
	if latest != (identity{}) {
		return latest
	}
	// Older keepers make no marks.
	return s.task(id).findWriter()
}

// findWriter returns the oldest session leader whose output goes to the task's FIFOs. It needs /proc.
func (d taskDir) findWriter() (oldest identity) {
	dir, err := filepath.EvalSymlinks(string(d))
	if err != nil {
		return oldest
	}
	all, _ := listProcesses()
	for _, p := range all {
		if p.session != p.PID || oldest.PID != 0 && oldest.Start <= p.Start {
			continue
		}
		for _, fd := range []int{1, 2} {
			if target, _ := os.Readlink(fmt.Sprintf("/proc/%d/fd/%d", p.PID, fd)); filepath.Dir(target) == dir {
				oldest = p.identity
			}
		}
	}
	return oldest
}

// salvageRun replaces a run record. With no process, it reads as one from an earlier boot.
func (s store) salvageRun(id, name string) *runRecord {
	dir := s.task(id)
	run := &runRecord{recordHeader: currentHeader(), Process: s.findProcess(id)}
	if run.Process != (identity{}) {
		run.BootID = s.bootID
	}
	if info, err := os.Stat(dir.path(name)); err == nil {
		run.StartedAt = info.ModTime()
	}
	run.Container = dir.has(runtimeFile)
	dir.setAside(name)
	_ = replaceRecord(dir, name, *run)
	return run
}

func (s store) salvageInit(id string) *initRecord {
	created := &initRecord{currentHeader(), s.findProcess(id)}
	s.task(id).setAside(initFile)
	_ = replaceRecord(s.task(id), initFile, *created)
	return created
}

// salvageExit returns nil if the task has not ended after all.
func (s store) salvageExit(id string) (*exitRecord, error) {
	dir := s.task(id)
	dir.setAside(exitFile)
	run, _, err := s.readRun(id)
	if err != nil {
		return nil, err
	}
	exit := exitRecord{ExitCode: lostCode, Lost: true}.stamped()
	if run != nil {
		if run.BootID == s.bootID && run.Process.running() {
			_ = os.Remove(dir.path(exitFile))
			return nil, nil
		}
		exit.StartedAt = run.StartedAt
	}
	if noted := dir.notedEnd(); noted != nil {
		exit = *noted
	}
	_ = replaceRecord(dir, exitFile, exit)
	return &exit, nil
}

// restoreRun gives the next keeper what a salvaged record lacks, such as the log's path.
func (s *server) restoreRun(t *task) {
	if run, _, _ := s.store.readRun(t.id); run != nil && run.LogPath != t.run.LogPath {
		if err := replaceRecord(t.dir, runningFile, t.run); err != nil {
			t.log.Error("Could not restore a damaged record", "err", err)
		}
	}
}
