// Package keeper is the client of the keeper, a process that runs containers so that they outlive
// the agent. It plays the part of a containerd shim.
//
// One keeper serves a state directory. It starts tasks, holds their stdio, writes their logs and
// records their exits. A task is one run of one container, and a [Spec] describes it.
//
// Most providers only fill in a Spec, and hand it to package keeperruntime. That uses a [Client],
// which sends requests over a Unix socket and reads each task's [State] from the records on disk.
// The Client starts the keeper by running the current program again, so the program must offer
// the command in package daemon.
//
// All other names are the protocol and the records, which are exported only for package daemon. A
// keeper outlives upgrades, so both must stay compatible with every released version.
package keeper

import (
	"encoding/json"
	"errors"
	"fmt"
	"os"
	"path/filepath"
	"slices"
	"strings"
	"time"

	"github.com/vkubelet/vkubelet/provider/supervisor/crilog"
	"github.com/vkubelet/vkubelet/provider/supervisor/proc"
)

// Spec describes a task: a host process or, with Bundle, an OCI container. A host process needs only
// ID, Args and LogPath.
type Spec struct {
	// ID names the task: letters, digits, '.', '_' and '-'. The keeper starts an ID at most
	// once, until it is removed.
	ID string
	// Args[0] is looked up in Env's PATH, relative to Dir, as the target user.
	Args []string
	// Env is the whole environment. The keeper stores none of it but Marker.
	Env []string
	// Dir is the working directory; empty means "/".
	Dir string
	// User is who the command runs as; nil means the keeper's own user.
	User *proc.User
	// NoNewPrivileges sets no_new_privs, as allowPrivilegeEscalation: false does. macOS ignores it.
	NoNewPrivileges bool

	// Stdin keeps an input open for Attach; StdinOnce closes it when the input
	// of the first attach ends. TTY gives the task a terminal.
	Stdin, StdinOnce, TTY bool

	// Confidential says that the program's name holds a Secret's value, so that no
	// record, log or error may quote it.
	Confidential bool

	// LogPath is the absolute path of the task's log, which is in the CRI format and is rotated
	// within LogLimits.
	LogPath   string
	LogLimits crilog.Limits

	// Marker is a NAME=value of Env that is unique to this task. Any process that
	// has it in its environment is killed when the task ends.
	Marker string

	// Bundle makes the task an OCI container named ID. It is a private directory that
	// holds config.json, whose process.terminal equals TTY. Args is then the
	// runtime's command prefix and Env its environment, both of which the keeper
	// stores; Dir, User, NoNewPrivileges and Marker are unused. Once the task is
	// Exited, the caller's `delete --force` ends what its init left behind.
	Bundle string
}

// Phase is a task's stage of life. It only moves forward, until Remove.
type Phase int

const (
	// Absent says that the task's command has not run.
	Absent Phase = iota
	// Running says that the task has started and no end is on record.
	Running
	// Exited says that nothing of the task runs, and that its log is complete.
	Exited
)

func (p Phase) String() string { return [...]string{"Absent", "Running", "Exited"}[p] }

// State is what the records say of a task.
type State struct {
	Phase Phase
	// PID is that of the main process, while it is Running.
	PID int
	// FinishedAt is zero if the task ended while no keeper was watching it.
	StartedAt, FinishedAt time.Time
	// ExitCode is 128 plus the signal's number for a task that was killed.
	ExitCode int
	// Lost says that the task has ended with an unknown exit code. ExitCode is then LostCode.
	Lost bool
	// StartError says why the command could not be executed.
	StartError string
	// Damage is the path to which a damaged record of the task was set aside.
	Damage string
}

// LostCode is the exit code that the kubelet reports for a container whose real one is unknown.
const LostCode = 137

// maxIDLength is the longest file name of common file systems.
const maxIDLength = 255

// ValidateID checks that a task's ID is safe as a file name.
func ValidateID(id string) error {
	foreign := func(r rune) bool {
		return (r < 'a' || r > 'z') && (r < 'A' || r > 'Z') && (r < '0' || r > '9') && !strings.ContainsRune("._-", r)
	}
	if id == "" || id == "." || id == ".." || len(id) > maxIDLength || strings.ContainsFunc(id, foreign) {
		return fmt.Errorf("task ID %q is not a file name of up to %d letters, digits, '.', '_' and '-'", id, maxIDLength)
	}
	return nil
}

func (s *Spec) validate() error {
	if err := ValidateID(s.ID); err != nil {
		return err
	}
	if !filepath.IsAbs(s.LogPath) {
		return fmt.Errorf("log path %q is not absolute", s.LogPath)
	}
	if s.Bundle != "" && (!filepath.IsAbs(s.Bundle) || len(s.Args) == 0) {
		return fmt.Errorf("bundle %q needs an absolute path and a runtime", s.Bundle)
	}
	if s.Marker != "" && (!strings.Contains(s.Marker, "=") || !slices.Contains(s.Env, s.Marker)) {
		return errors.New("the marker is not a NAME=value of the task's environment")
	}
	return nil
}

// RuntimeError returns the error that crun or runc wrote with
// `--log FILE --log-format json`, or "" if there is none.
func RuntimeError(logFile string) string {
	data, _ := os.ReadFile(logFile)
	var last string
	for line := range strings.Lines(string(data)) {
		var entry struct{ Level, Msg string }
		if json.Unmarshal([]byte(line), &entry) == nil && (entry.Level == "error" || entry.Level == "fatal") {
			last = entry.Msg
		}
	}
	// runc prefixes the cause with each step that failed.
	for _, layer := range []string{
		"runc create failed: ", "exec failed: ", "unable to start container process: ", "error during container init: ",
	} {
		last = strings.TrimPrefix(last, layer)
	}
	return strings.TrimSpace(last)
}
