package daemon

import (
	"cmp"
	"context"
	"encoding/json"
	"errors"
	"fmt"
	"os"
	"path/filepath"
	"slices"
	"syscall"
	"time"

	"github.com/vkubelet/vkubelet/provider/supervisor/keeper"
	"github.com/vkubelet/vkubelet/provider/supervisor/proc"
	"github.com/vkubelet/vkubelet/provider/supervisor/procio"
)

// The keeper's files in a bundle.
const (
	pidFile           = "init.pid"
	runtimeLogFile    = "runtime.log"
	consoleSocketFile = "console.sock"
)

// runtimeClient calls crun or runc for one task.
type runtimeClient struct {
	config    keeper.RuntimeRecord
	processes *processManager
	task      *task
}

// runtimeCall is one run of the runtime.
type runtimeCall struct {
	args []string
	// dir is the working directory; empty means "/".
	dir string
	// A nil file stands for /dev/null.
	stdio [3]*os.File
	// dirLock is held until the call ends, even if the keeper dies. A call without it dies with the keeper.
	dirLock *os.File
}

// marker is in the environment of the runtime's processes, but not of the container's command.
func (r *runtimeClient) marker() string { return "VKUBELET_RUNTIME_OF=" + string(r.task.dir) }

func (r *runtimeClient) inBundle(name string) string { return filepath.Join(r.config.Bundle, name) }

// runLogged is run, but reports a failure with the message from the runtime's log.
func (r *runtimeClient) runLogged(call runtimeCall) error {
	log, verb := r.inBundle(runtimeLogFile), call.args[0]
	_ = os.Remove(log)
	call.args = append([]string{"--log", log, "--log-format", "json"}, call.args...)
	if err := r.run(call); err != nil {
		return fmt.Errorf("OCI runtime %s failed: %s", verb, cmp.Or(keeper.RuntimeError(log), err.Error()))
	}
	return nil
}

func (r *runtimeClient) run(call runtimeCall) error {
	cmd := proc.Command{Args: slices.Concat([]string(r.config.Args), call.args), Env: append(slices.Clone(r.config.Env), r.marker()), Dir: cmp.Or(call.dir, "/")}
	if err := cmd.Check(); err != nil {
		return err
	}
	null, err := os.OpenFile(os.DevNull, os.O_RDWR, 0)
	if err != nil {
		return err
	}
	defer procio.Close(null)
	attr := &syscall.ProcAttr{Dir: cmd.Dir, Env: cmd.Env, Sys: &syscall.SysProcAttr{Setsid: true}}
	for _, file := range call.stdio {
		attr.Files = append(attr.Files, cmp.Or(file, null).Fd())
	}
	if call.dirLock != nil {
		attr.Files = append(attr.Files, call.dirLock.Fd())
	} else {
		proc.DieWithParent(attr.Sys)
	}
	var pid int
	var exits <-chan proc.Exit
	if err := cmd.Search(func(path string) (err error) {
		pid, exits, err = r.processes.reaper.spawn(path, cmd.Args, attr)
		return err
	}); err != nil {
		return err
	}
	select {
	case end := <-exits:
		if end.Code != 0 {
			return fmt.Errorf("%s ended with code %d", cmd.Args[0], end.Code)
		}
		return nil
	case <-time.After(r.config.Timeout):
		r.killCalls()
		return errors.Join(fmt.Errorf("%s did not finish in %s", cmd.Args[0], r.config.Timeout), r.processes.reaper.signal(pid, syscall.SIGKILL))
	}
}

// killCalls ends what is left of calls that were cut short. The runtime cannot
// delete an init that it had no time to record.
func (r *runtimeClient) killCalls() {
	marker := r.marker()
	if err := r.processes.killer.KillAll(func(table *proc.Table) []proc.Info {
		return table.Subtrees(func(p proc.Info) bool { return p.HasEnv(marker) }, nil)
	}); err != nil {
		r.task.log.Warn("could not end the runtime's processes", "error", err)
	}
}

// status is "created", "running" or "stopped", as the OCI defines them.
func (r *runtimeClient) status() (string, error) {
	out, err := os.OpenFile(r.inBundle("state.out"), os.O_RDWR|os.O_CREATE|os.O_TRUNC, 0o600)
	if err != nil {
		return "", err
	}
	defer procio.Close(out)
	if err := r.runLogged(runtimeCall{args: []string{"state", r.task.id}, stdio: [3]*os.File{1: out}}); err != nil {
		return "", err
	}
	var state struct{ Status string }
	data, err := os.ReadFile(out.Name())
	if err == nil {
		err = json.Unmarshal(data, &state)
	}
	return state.Status, err
}

// createContainer creates and records a container. A failure of the runtime is not an error here,
// but the task's start error.
func (s *server) createContainer(t *task, spec *keeper.TaskRequest, dirLock *os.File) (startFunc, error) {
	s.processes.hasContainers.Store(true)
	r := &runtimeClient{processes: s.processes, task: t, config: keeper.RuntimeRecord{
		Args: spec.Command.Args, Env: spec.Command.Env, Bundle: spec.Bundle, Timeout: spec.RuntimeTimeout,
	}}
	if err := keeper.ReplaceRecord(t.dir, keeper.RuntimeFile, r.config); err != nil {
		return nil, err
	}
	var stdio [3]*os.File
	var err error
	if !spec.TTY {
		stdio, err = t.io.createFIFOs(spec)
		defer procio.Close(stdio[:]...)
		if err != nil {
			return nil, err
		}
	}
	// The intent is synced while the runtime creates the container, which saves time.
	recorded := make(chan error, 1)
	go func() {
		defer s.acquireDisk()()
		recorded <- t.dir.WriteIntent(t.run)
	}()
	failure := r.create(spec, stdio)
	if err = <-recorded; err == nil && failure == nil {
		s.store.MarkProcess(t.id, t.main.id)
		err = keeper.ReplaceRecord(t.dir, keeper.InitFile, keeper.InitRecord{Process: t.main.id})
	}
	if err != nil {
		r.killInit()
		r.discard()
		return nil, err
	}
	return func() string {
		if failure == nil {
			// Any output so far is the runtime's, not the container's.
			t.io.dropOutput()
			failure = r.runLogged(runtimeCall{args: []string{"start", t.id}, dirLock: dirLock})
		}
		if failure != nil {
			r.killInit()
			return failure.Error()
		}
		return ""
	}, nil
}

func (r *runtimeClient) create(spec *keeper.TaskRequest, stdio [3]*os.File) error {
	args := []string{"create", "--bundle", r.config.Bundle, "--pid-file", r.inBundle(pidFile)}
	var socket *procio.ConsoleSocket
	if spec.TTY {
		var err error
		if socket, err = procio.ListenForTerminal(r.config.Bundle, consoleSocketFile); err != nil {
			return err
		}
		defer socket.Close()
		// The whole path may be too long for a socket's address.
		args = append(args, "--console-socket", consoleSocketFile)
	}
	if err := r.runLogged(runtimeCall{args: append(args, r.task.id), dir: r.config.Bundle, stdio: stdio}); err != nil {
		return err
	}
	if err := r.claimInit(); err != nil || !spec.TTY {
		return err
	}
	ctx, cancel := context.WithTimeout(context.Background(), procio.TerminalTimeout)
	defer cancel()
	master, slave, err := socket.Receive(ctx)
	if err != nil {
		return fmt.Errorf("receive the container's terminal: %w", err)
	}
	r.task.io.useTerminal(master, slave, spec.Stdin)
	return nil
}

// claimInit sets the task's main process. It is called before the start, so that the reaper cannot
// miss the command's exit.
func (r *runtimeClient) claimInit() error {
	pid, err := proc.ReadPIDFile(r.inBundle(pidFile))
	if err != nil {
		return fmt.Errorf("the runtime's PID file: %w", err)
	}
	id, exits, err := r.processes.reaper.claim(pid)
	if errors.Is(err, syscall.ESRCH) {
		return errors.New("the container's process ended before it could run the command; is its memory limit too low?")
	} else if err != nil {
		return err
	}
	r.task.main = &mainProcess{processes: r.processes, id: id, exits: exits, container: true}
	return nil
}

// killInit ends the container's init, if the runtime got as far as creating one.
func (r *runtimeClient) killInit() {
	if r.task.main == nil {
		return
	}
	_ = r.task.main.signal(syscall.SIGKILL)
	select {
	case <-r.task.main.exits:
	case <-time.After(proc.KillTimeout):
	}
}
