// Package launch starts the process provider's commands on Linux.
//
// The keeper outlives upgrades, so it cannot be relied on to know of cgroups, user
// names or confinement. It runs this binary as a launcher instead, which sets those
// up. The launcher then becomes the command or, if that is confined, stays as its
// parent and its broker.
package launch

import (
	"bytes"
	"context"
	"encoding/gob"
	"fmt"
	"io"
	"os"
	"syscall"
	"time"

	"github.com/vkubelet/vkubelet/provider"
	"github.com/vkubelet/vkubelet/provider/process/confine"
	"github.com/vkubelet/vkubelet/provider/supervisor/keeper"
	"github.com/vkubelet/vkubelet/provider/supervisor/podexec"
	"github.com/vkubelet/vkubelet/provider/supervisor/proc"
)

// Command is the hidden command that Main serves.
const Command = "launch"

// Plan says how a command is started. It is stored as gob, because JSON would mangle a value that
// is not UTF-8. Keep its field names: gob matches by name, and running containers have stored plans.
type Plan struct {
	Args, Env       []string
	Dir             string
	User            *proc.User
	NoNewPrivileges bool
	Marker          string
	Confidential    bool

	// Pod is the same for all commands that may signal each other.
	Pod string
	// Cgroups are the directories of the cgroups that the command joins.
	Cgroups []string
	// Account, if set, is the user's entry in /etc/passwd, in the command's own mount namespace.
	Account *Account
	// Policy is nil for a command that is not confined.
	Policy *confine.Policy
}

// Account is a user's entry in /etc/passwd.
type Account struct {
	// Name is made up if it is empty and the host has none either.
	Name, Home string
}

func (p *Plan) encode() ([]byte, error) {
	var data bytes.Buffer
	err := gob.NewEncoder(&data).Encode(p)
	return data.Bytes(), err
}

func decode(from io.Reader) (*Plan, error) {
	plan := new(Plan)
	return plan, gob.NewDecoder(from).Decode(plan)
}

// Load reads the plan that Task stored.
func Load(path string) (*Plan, error) {
	file, err := os.Open(path)
	if err != nil {
		return nil, err
	}
	defer file.Close()
	plan, err := decode(file)
	if err != nil {
		return nil, fmt.Errorf("%s is damaged: %w", path, err)
	}
	return plan, nil
}

func (p *Plan) command() proc.Command {
	return proc.Command{Args: p.Args, Env: p.Env, Dir: p.Dir, User: p.User, NoNewPrivileges: p.NoNewPrivileges}
}

// NeedsLauncher is false for a plan that the keeper can carry out by itself.
func (p *Plan) NeedsLauncher() bool { return len(p.Cgroups) > 0 || p.Account != nil || p.Policy != nil }

// launcherEnv holds none of the pod's variables, which could steer the launcher's Go runtime.
func (p *Plan) launcherEnv() []string { return []string{p.Marker, "GOMAXPROCS=2"} }

// Task stores the plan at path, and returns what the keeper is to run. binary is this program's path.
func (p *Plan) Task(binary, path string) (keeper.Spec, error) {
	data, err := p.encode()
	if err != nil {
		return keeper.Spec{}, err
	}
	task := keeper.Spec{
		Args: p.Args, Env: p.Env, Dir: p.Dir, User: p.User,
		NoNewPrivileges: p.NoNewPrivileges, Marker: p.Marker, Confidential: p.Confidential,
	}
	if p.NeedsLauncher() {
		// An upgrade may have removed the file for a moment. This error makes the container wait,
		// whereas a failed start could fail its pod.
		if _, err := os.Stat(binary); err != nil {
			return keeper.Spec{}, fmt.Errorf("the agent's binary is needed to start a container: %w", err)
		}
		task = keeper.Spec{Args: []string{binary, Command, p.Pod, path}, Env: p.launcherEnv(), Marker: p.Marker}
	}
	return task, os.WriteFile(path, data, 0o600)
}

// failureFile is locked from when it appears until the launcher has started the command, or has ended.
func failureFile(path string) string { return path + ".failure" }

// CommandRuns reports whether the launcher of the plan at path has started its command.
func CommandRuns(path string) bool {
	file, err := os.Open(failureFile(path))
	if err != nil {
		return false
	}
	defer file.Close()
	return syscall.Flock(int(file.Fd()), syscall.LOCK_SH|syscall.LOCK_NB) == nil && StartError(path) == ""
}

// StartError says why the command of the plan at path did not run. It is empty if it did.
func StartError(path string) string {
	reason, _ := os.ReadFile(failureFile(path))
	return string(reason)
}

// Exec returns what a podexec.Executor is to run.
func (p *Plan) Exec() (podexec.Spec, error) {
	spec := podexec.Spec{Command: p.command()}
	if !p.NeedsLauncher() {
		return spec, nil
	}
	data, err := p.encode()
	spec.Launcher = &podexec.Launcher{Args: []string{Command, p.Pod}, Env: p.launcherEnv(), Input: data}
	return spec, err
}

// Try runs a shell that exits at once under this plan, to learn whether the host allows the plan.
func (p Plan) Try(ctx context.Context) error {
	ctx, cancel := context.WithTimeout(ctx, time.Minute)
	defer cancel()
	p.Args = []string{"/bin/sh", "-c", ":"}
	p.Pod, p.Marker = "trial", "TRIAL=1"
	spec, err := p.Exec()
	if err != nil {
		return err
	}
	return new(podexec.Executor).Exec(ctx, spec, provider.Streams{})
}
