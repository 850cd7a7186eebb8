// Package keeper runs processes that outlive the agent.
//
// One keeper process serves a state directory. It starts tasks, holds their
// stdio, writes their logs and records their ends. The agent drives it through a
// Client, and learns each task's state from the records alone.
package keeper

import (
	"errors"
	"fmt"
	"path/filepath"
	"slices"
	"strings"
	"time"

	"github.com/vkubelet/vkubelet/provider/supervisor/crilog"
)

// Spec describes one run of one command.
type Spec struct {
	// ID names the task: letters, digits, '.', '_' and '-'. It never runs twice.
	ID string
	// Args[0] is looked up in Env's PATH, relative to Dir, as the target user.
	Args []string
	// Env is the whole environment. The keeper stores none of it but Marker.
	Env []string
	// Dir is the working directory; empty means "/".
	Dir string
	// User is who the command runs as; nil means the keeper's own user.
	User *User
	// NoNewPrivileges makes setuid programs powerless. Only Linux can.
	NoNewPrivileges bool

	// Stdin keeps an input open for Attach; StdinOnce closes it when the input
	// of the first attach ends. TTY gives the task a terminal.
	Stdin, StdinOnce, TTY bool

	// Confidential says that the program's name holds a Secret's value, so that no
	// record, log or error may quote it.
	Confidential bool

	LogPath   string
	LogLimits crilog.Limits

	// Marker is a NAME=value of Env that is unique to this task. Any process that
	// carries it ends with the task.
	Marker string

	// Bundle makes the task an OCI container named ID. It is a private folder that
	// holds config.json, whose process.terminal equals TTY. Args is then the
	// runtime's command prefix and Env its environment, both of which the keeper
	// stores; Dir, User, NoNewPrivileges and Marker are unused. Once the task is
	// Exited, the caller's `delete --force` ends what its init left behind.
	Bundle string

	// ConsoleSocket is for Exec with a terminal. It names a socket to make in Dir, to
	// which the command sends the terminal, as `crun exec --console-socket` does.
	// Without it crun relays the terminal, and may drop the last output.
	ConsoleSocket string
	// Detached is for Exec with a Bundle. It says that Args has the runtime's --detach.
	Detached bool
	// OOMScoreAdj is for Exec. Older versions of crun apply none to what they exec.
	OOMScoreAdj int
	// ExecRecords is for Exec. It names a folder in which the command is on record
	// while it runs, for EndRecordedExecs.
	ExecRecords string
	// Launcher is for Exec. If set, it starts the command that the other fields describe.
	Launcher *Launcher
}

// User is a numeric identity.
type User struct {
	UID uint32 `json:"uid"`
	GID uint32 `json:"gid"`
	// Groups are all of the supplementary groups.
	Groups []uint32 `json:"groups,omitempty"`
}

// Phase is where a task stands. It only moves forward, until Remove.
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
	// FinishedAt is zero if nobody saw the end.
	StartedAt, FinishedAt time.Time
	// ExitCode is 128 plus the signal's number for a task that was killed.
	ExitCode int
	// Lost says that the task has ended and nobody saw how: ExitCode is then 137.
	Lost bool
	// StartError says why the command could not be executed.
	StartError string
	// Damage is the path to which a damaged record of the task was set aside.
	Damage string
}

const (
	// StartErrorCode is the exit code that container runtimes give a failed start.
	StartErrorCode = 128
	// lostCode is the kubelet's for an unknown end, and keeps one from passing for success.
	lostCode = 137
)

// maxIDLength is the longest file name of common file systems.
const maxIDLength = 255

func validateID(id string) error {
	foreign := func(r rune) bool {
		return (r < 'a' || r > 'z') && (r < 'A' || r > 'Z') && (r < '0' || r > '9') && !strings.ContainsRune("._-", r)
	}
	if id == "" || id == "." || id == ".." || len(id) > maxIDLength || strings.ContainsFunc(id, foreign) {
		return fmt.Errorf("task ID %q is not a file name of up to %d letters, digits, '.', '_' and '-'", id, maxIDLength)
	}
	return nil
}

func (s *Spec) validate() error {
	if err := validateID(s.ID); err != nil {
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
