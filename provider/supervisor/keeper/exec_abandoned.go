package keeper

import (
	"errors"
	"fmt"
	"os"
	"path/filepath"
	"slices"
	"strconv"
	"strings"
)

// An agent that is killed leaves its execs running, with nobody to time them out.
// The next agent ends them, before it starts any of its own.

// recordExec makes a symbolic link in dir, named after the process. A disk that
// has no room for it must not fail the command.
func recordExec(dir string, pid int) (forget func()) {
	link := filepath.Join(dir, strconv.Itoa(pid))
	if dir == "" || os.Symlink(birthOf(pid), link) != nil {
		return func() {}
	}
	return func() { _ = os.Remove(link) }
}

// birthOf tells a process from any other that has its PID, in any boot. It is empty if there is none.
func birthOf(pid int) string {
	info, err := lookUpProcess(pid)
	if err != nil {
		return ""
	}
	boot, _ := BootID()
	return fmt.Sprint(boot, "-", info.Start)
}

// EndRecordedExecs kills the commands that are on record in dir, a Spec's
// ExecRecords, with their sessions. It leaves dir an empty folder.
func EndRecordedExecs(dir string) error {
	// What cannot be read is no record.
	records, _ := os.ReadDir(dir)
	sessions := sessionSet{}
	for _, record := range records {
		pid, _ := strconv.Atoi(record.Name())
		if birth, err := os.Readlink(filepath.Join(dir, record.Name())); err == nil && birth == birthOf(pid) {
			sessions.add(pid)
		}
	}
	var err error
	if len(sessions) > 0 {
		err = new(killer).killAll(sessions.members)
	}
	return errors.Join(err, os.RemoveAll(dir), os.Mkdir(dir, 0o700))
}

// EndRuntimeExecs kills each OCI runtime's exec whose PID file is below dir, with
// its command. One that is stopped would keep its container from ever ending.
func EndRuntimeExecs(dir string) error {
	isExec := func(pid int) bool {
		line, _ := os.ReadFile(fmt.Sprintf("/proc/%d/cmdline", pid))
		args := strings.Split(string(line), "\x00")
		return slices.Contains(args, "exec") && slices.ContainsFunc(args, func(arg string) bool {
			return strings.HasPrefix(arg, dir+"/") && filepath.Base(arg) == ExecPIDFile
		})
	}
	sessions := sessionSet{}
	return new(killer).killAll(func(table *processTable) []processInfo {
		for _, p := range table.byPID {
			if p.session == p.PID && isExec(p.PID) {
				sessions.add(p.PID)
			}
		}
		return sessions.members(table)
	})
}
