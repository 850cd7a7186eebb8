package daemon

import (
	"context"
	"errors"
	"fmt"
	"os"
	"syscall"
	"time"

	"github.com/vkubelet/vkubelet/provider/supervisor/keeper"
	"github.com/vkubelet/vkubelet/provider/supervisor/proc"
	"github.com/vkubelet/vkubelet/provider/supervisor/procio"
)

// containerInit is a main process that an OCI runtime created and left to this keeper.
type containerInit struct {
	runtime *runtimeClient
	dirLock *os.File
	// failure is why there is no init.
	failure error
	id      proc.Identity
	exits   <-chan proc.Exit
}

// launchContainer creates and records the container. If the runtime fails, that is not an error
// here: start reports it.
func (s *server) launchContainer(t *task, spec *keeper.TaskRequest, dirLock *os.File) (createdProcess, error) {
	s.processes.hasContainers.Store(true)
	c := &containerInit{dirLock: dirLock, runtime: &runtimeClient{processes: s.processes, task: t, config: keeper.RuntimeRecord{
		Args: spec.Command.Args, Env: spec.Command.Env, Bundle: spec.Bundle, Timeout: spec.RuntimeTimeout,
	}}}
	if err := keeper.ReplaceRecord(t.dir, keeper.RuntimeFile, c.runtime.config); err != nil {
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
	// The disk and the runtime work at the same time.
	recorded := make(chan error, 1)
	go func() {
		defer s.acquireDisk()()
		recorded <- t.dir.WriteIntent(t.run)
	}()
	c.failure = c.create(spec, stdio)
	if err = <-recorded; err == nil && c.failure == nil {
		s.store.MarkProcess(t.id, c.id)
		err = keeper.ReplaceRecord(t.dir, keeper.InitFile, keeper.InitRecord{Process: c.id})
	}
	if err != nil {
		c.abort()
		c.runtime.discard()
		return nil, err
	}
	return c, nil
}

func (c *containerInit) create(spec *keeper.TaskRequest, stdio [3]*os.File) error {
	r := c.runtime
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
	if err := c.claimInit(); err != nil || !spec.TTY {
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

// claimInit is called before the start, so that the reaper cannot miss the command's exit.
func (c *containerInit) claimInit() error {
	pid, err := proc.ReadPIDFile(c.runtime.inBundle(pidFile))
	if err != nil {
		return fmt.Errorf("the runtime's PID file: %w", err)
	}
	if c.id, c.exits, err = c.runtime.processes.reaper.claim(pid); errors.Is(err, syscall.ESRCH) {
		return errors.New("the container's process ended before it could run the command; is its memory limit too low?")
	}
	return err
}

func (c *containerInit) exited() <-chan proc.Exit { return c.exits }

// killLeftovers leaves the rest of the cgroup to the runtime's delete command.
func (c *containerInit) killLeftovers() {}

func (c *containerInit) signal(sig syscall.Signal) error {
	return c.runtime.processes.reaper.signal(c.id.PID, sig)
}

func (c *containerInit) start() string {
	r := c.runtime
	err := c.failure
	if err == nil {
		// Whatever has been written so far is the runtime's.
		r.task.io.dropOutput()
		err = r.runLogged(runtimeCall{args: []string{"start", r.task.id}, dirLock: c.dirLock})
	}
	if err != nil {
		c.abort()
		return err.Error()
	}
	return ""
}

func (c *containerInit) abort() {
	if c.exits == nil {
		return
	}
	_ = c.signal(syscall.SIGKILL)
	select {
	case <-c.exits:
	case <-time.After(proc.KillTimeout):
	}
}
