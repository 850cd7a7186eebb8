package keeper

import (
	"errors"
	"fmt"
	"os"
	"strconv"
	"strings"
	"syscall"
	"time"
)

// initRecord names a container's init. It is written once the intent is
// durable, and a container without it has never been started.
type initRecord struct {
	recordHeader
	Process identity `json:"process"`
}

// container is a main process that an OCI runtime made, and left to this keeper.
type container struct {
	runtime *ociRuntime
	dirLock *os.File
	// failure is why there is no init.
	failure error
	id      identity
	endings <-chan ending
}

// launchContainer creates and records the container. A runtime's refusal is no
// error: release reports it.
func (s *server) launchContainer(t *task, spec *taskSpec, dirLock *os.File) (launch, error) {
	s.host.sharesOrphans.Store(true)
	c := &container{dirLock: dirLock, runtime: &ociRuntime{host: s.host, task: t, runtimeRecord: runtimeRecord{
		recordHeader: currentHeader(),
		Args:         spec.Command.Args, Env: spec.Command.Env, Bundle: spec.Bundle, Patience: spec.RuntimeTimeout,
	}}}
	if err := replaceRecord(t.dir, runtimeFile, c.runtime.runtimeRecord); err != nil {
		return nil, err
	}
	var stdio [3]*os.File
	var err error
	if !spec.TTY {
		stdio, err = t.console.createFIFOs(spec)
		defer closeFiles(stdio[:]...)
		if err != nil {
			return nil, err
		}
	}
	// The disk and the runtime work at the same time.
	recorded := make(chan error, 1)
	go func() {
		defer s.useDisk()()
		recorded <- t.dir.writeIntent(t.run)
	}()
	c.failure = c.create(spec, stdio)
	if err = <-recorded; err == nil && c.failure == nil {
		s.store.markProcess(t.id, c.id)
		err = replaceRecord(t.dir, initFile, initRecord{currentHeader(), c.id})
	}
	if err != nil {
		c.abandon()
		c.runtime.discard()
		return nil, err
	}
	return c, nil
}

func (c *container) create(spec *taskSpec, stdio [3]*os.File) error {
	r := c.runtime
	args := []string{"create", "--bundle", r.Bundle, "--pid-file", r.inBundle(pidFile)}
	var socket *consoleSocket
	if spec.TTY {
		var err error
		if socket, err = listenForTerminal(r.Bundle, consoleSocketFile); err != nil {
			return err
		}
		defer socket.close()
		// The whole path may be too long for a socket's address.
		args = append(args, "--console-socket", consoleSocketFile)
	}
	if err := r.runLogged(runtimeCall{args: append(args, r.task.id), dir: r.Bundle, stdio: stdio}); err != nil {
		return err
	}
	if err := c.claimInit(); err != nil || !spec.TTY {
		return err
	}
	master, slave, err := socket.receive()
	if err != nil {
		return fmt.Errorf("receive the container's terminal: %w", err)
	}
	r.task.console.useTerminal(master, slave, spec.Stdin)
	return nil
}

// claimInit comes before the start, so that the reaper misses no exit of the command.
func (c *container) claimInit() error {
	pid, err := readPID(c.runtime.inBundle(pidFile))
	if err != nil {
		return fmt.Errorf("the runtime's PID file: %w", err)
	}
	if c.id, c.endings, err = c.runtime.host.reaper.claim(pid); errors.Is(err, syscall.ESRCH) {
		return errors.New("the container's process ended before it could run the command; is its memory limit too low?")
	}
	return err
}

func readPID(path string) (int, error) {
	text, err := os.ReadFile(path)
	if err != nil {
		return 0, err
	}
	return strconv.Atoi(strings.TrimSpace(string(text)))
}

func (c *container) ended() <-chan ending { return c.endings }

// sweep leaves the rest of the cgroup to the runtime's delete.
func (c *container) sweep() {}

func (c *container) signal(sig syscall.Signal) error {
	return c.runtime.host.reaper.signal(c.id.PID, sig)
}

func (c *container) release() string {
	r, err := c.runtime, c.failure
	if err == nil {
		// Whatever has been written so far is the runtime's.
		r.task.console.dropOutput()
		err = r.runLogged(runtimeCall{args: []string{"start", r.task.id}, dirLock: c.dirLock})
	}
	if err != nil {
		c.abandon()
		return err.Error()
	}
	return ""
}

func (c *container) abandon() {
	if c.endings == nil {
		return
	}
	_ = c.signal(syscall.SIGKILL)
	select {
	case <-c.endings:
	case <-time.After(killTimeout):
	}
}
