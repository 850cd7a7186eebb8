// Package proc starts, identifies, lists and kills the host's processes, on Linux and macOS.
//
// It reads /proc through prometheus/procfs, except for a process's environment, which procfs
// reads in pieces that an execve can cut short.
package proc

import (
	"errors"
	"fmt"
	"os"
	"slices"
	"strconv"
	"strings"
	"syscall"
)

// Identity names a process for a whole boot. A PID alone does not, because PIDs are reused.
type Identity struct {
	PID int `json:"pid"`
	// Start is in the system's own unit, and greater for a later process.
	Start uint64 `json:"start"`
}

// Gone reports whether the process is known not to exist any more. A zombie still exists.
func (id Identity) Gone() bool {
	info, err := Lookup(id.PID)
	return errors.Is(err, syscall.ESRCH) || err == nil && info.Identity != id
}

// Running reports whether the process exists and is not a zombie.
func (id Identity) Running() bool {
	info, _ := Lookup(id.PID)
	return !info.Zombie && !id.Gone()
}

// AwaitsExec reports whether the process is alive and has executed nothing since its fork.
func (id Identity) AwaitsExec() bool {
	info, err := Lookup(id.PID)
	return err == nil && info.Identity == id && info.forkedOnly && !info.Zombie
}

// Signal signals the process, and does nothing if it is gone.
func (id Identity) Signal(sig syscall.Signal) error {
	info, err := Lookup(id.PID)
	if err == nil && info.Identity == id {
		err = syscall.Kill(id.PID, sig)
	}
	if errors.Is(err, syscall.ESRCH) {
		return nil
	}
	return err
}

// Info is one entry of the process table.
type Info struct {
	Identity
	Parent, Session    int
	Zombie, forkedOnly bool
}

// HasEnv reports whether the process is alive and has marker, a NAME=value, in its environment.
func (p Info) HasEnv(marker string) bool {
	return marker != "" && !p.Zombie && slices.Contains(environment(p.PID), marker)
}

// Exit is how a process ended. Lost says that its exit code could not be learned.
type Exit struct {
	Code int
	Lost bool
}

// StartErrorCode is the exit code that container runtimes give a failed start.
const StartErrorCode = 128

// ExitCode returns the exit code as a shell does: 128 plus the signal's number for a killed process.
func ExitCode(status syscall.WaitStatus) int {
	if status.Signaled() {
		return 128 + int(status.Signal())
	}
	return status.ExitStatus()
}

// ReadPIDFile reads a file that holds one PID.
func ReadPIDFile(path string) (int, error) {
	text, err := os.ReadFile(path)
	if err != nil {
		return 0, err
	}
	return strconv.Atoi(strings.TrimSpace(string(text)))
}

// SetOOMScoreAdj keeps a command from inheriting the score that protects the keeper and the agent
// from the OOM killer. It does nothing on a system that has no such score.
func SetOOMScoreAdj(pid, adjustment int) {
	_ = os.WriteFile(fmt.Sprintf("/proc/%d/oom_score_adj", pid), fmt.Append(nil, adjustment), 0)
}

// Wait calls wait4(2) for a child, or for any if pid is -1, and retries if a signal interrupts it.
func Wait(pid, options int) (child int, status syscall.WaitStatus, err error) {
	for {
		if child, err = syscall.Wait4(pid, &status, options, nil); !errors.Is(err, syscall.EINTR) {
			return child, status, os.NewSyscallError("wait", err)
		}
	}
}
