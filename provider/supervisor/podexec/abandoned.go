package podexec

import (
	"errors"
	"fmt"
	"os"
	"path/filepath"
	"slices"
	"strconv"
	"strings"

	"github.com/vkubelet/vkubelet/provider/supervisor/proc"
)

// An agent that is killed leaves its execs running, with nobody to time them out.
// The next agent ends them, before it starts any of its own.

// recordExec makes a symbolic link in dir, named after the process. A disk that
// has no room for it must not fail the command.
func recordExec(dir string, pid int) (forget func()) {
	link := filepath.Join(dir, strconv.Itoa(pid))
	if dir == "" || os.Symlink(incarnation(pid), link) != nil {
		return func() {}
	}
	return func() { _ = os.Remove(link) }
}

// incarnation tells a process from any other that has its PID, in any boot. It is empty if there is
// no such process.
func incarnation(pid int) string {
	info, err := proc.Lookup(pid)
	if err != nil {
		return ""
	}
	boot, _ := proc.BootID()
	return fmt.Sprint(boot, "-", info.Start)
}

// KillRecorded kills the commands that are recorded in dir, a Spec's RecordDir, with their
// sessions. It leaves dir empty.
func KillRecorded(dir string) error {
	// What cannot be read is no record.
	records, _ := os.ReadDir(dir)
	sessions := sessionSet{}
	for _, record := range records {
		pid, _ := strconv.Atoi(record.Name())
		if recorded, err := os.Readlink(filepath.Join(dir, record.Name())); err == nil && recorded == incarnation(pid) {
			sessions.add(pid)
		}
	}
	var err error
	if len(sessions) > 0 {
		err = new(proc.Killer).KillAll(sessions.members)
	}
	return errors.Join(err, os.RemoveAll(dir), os.Mkdir(dir, 0o700))
}

// KillRuntimeExecs kills each OCI runtime's exec whose PID file is below dir, with its command. A
// stopped one would keep its container from ever ending.
func KillRuntimeExecs(dir string) error {
	isExec := func(pid int) bool {
		line, _ := os.ReadFile(fmt.Sprintf("/proc/%d/cmdline", pid))
		args := strings.Split(string(line), "\x00")
		return slices.Contains(args, "exec") && slices.ContainsFunc(args, func(arg string) bool {
			return strings.HasPrefix(arg, dir+"/") && filepath.Base(arg) == PIDFile
		})
	}
	sessions := sessionSet{}
	return new(proc.Killer).KillAll(func(table *proc.Table) []proc.Info {
		for _, p := range table.ByPID {
			if p.Session == p.PID && isExec(p.PID) {
				sessions.add(p.PID)
			}
		}
		return sessions.members(table)
	})
}
