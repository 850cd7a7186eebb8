package keeper

import (
	"encoding/json"
	"errors"
	"fmt"
	"io"
	"log/slog"
	"os"
	"sync/atomic"
	"syscall"
)

// mainProcess is a task's main process, however it was launched. The rest of
// the keeper records, watches and logs a task through this alone.
type mainProcess interface {
	// ended delivers once.
	ended() <-chan ending
	// signal does nothing to a process that has ended.
	signal(syscall.Signal) error
	// sweep ends what the main process left behind.
	sweep()
}

// ending is how a main process ended.
type ending struct {
	code int
	lost bool
}

// launch is a main process that exists, and has yet to run its command.
type launch interface {
	mainProcess
	// release lets the command run, and returns the reason if it cannot.
	// The process has then ended.
	release() (startError string)
	// abandon ends the process without running the command.
	abandon()
}

// host launches tasks as plain processes, and finds their descendants.
type host struct {
	reaper *reaper
	killer *killer
	log    *slog.Logger
	// sharesOrphans is set by the first container: from then on, an orphan may be
	// a runtime's or a container's.
	sharesOrphans atomic.Bool
}

// launch starts a trampoline, which inherits dirLock.
func (h *host) launch(spec *taskSpec, stdio [3]*os.File, dirLock *os.File) (*child, error) {
	self, err := executable()
	if err != nil {
		return nil, err
	}
	gateIn, gate, err := os.Pipe()
	if err != nil {
		return nil, err
	}
	defer closeFiles(gateIn)
	failure, failureOut, err := os.Pipe()
	if err != nil {
		closeFiles(gate)
		return nil, err
	}
	defer closeFiles(failureOut)

	pid, endings, err := h.reaper.spawn(self, []string{os.Args[0], commandName, launchMode}, &syscall.ProcAttr{
		Files: []uintptr{
			stdio[0].Fd(), stdio[1].Fd(), stdio[2].Fd(),
			gateFD: gateIn.Fd(), failureFD: failureOut.Fd(), taskDirFD: dirLock.Fd(),
		},
		Sys: &syscall.SysProcAttr{Setsid: true, Setctty: spec.TTY},
	})
	if err != nil {
		closeFiles(gate, failure)
		return nil, err
	}
	setOOMScore(pid, 0)
	started := &child{host: h, marker: spec.Marker, endings: endings, command: &spec.Command, gate: gate, failure: failure}
	info, err := lookUpProcess(pid)
	if err != nil {
		started.abandon()
		return nil, err
	}
	started.id = info.identity
	return started, nil
}

// setOOMScore keeps a command from inheriting what spares the keeper and the
// agent when memory runs out. A system that has no such setting has nothing to change.
func setOOMScore(pid, adjustment int) {
	_ = os.WriteFile(fmt.Sprintf("/proc/%d/oom_score_adj", pid), fmt.Append(nil, adjustment), 0)
}

// child is a main process that this keeper launched.
type child struct {
	host    *host
	id      identity
	marker  string
	endings <-chan ending

	command       *command
	gate, failure *os.File
}

func (c *child) ended() <-chan ending { return c.endings }
func (c *child) sweep()               { c.host.sweep(c.id, c.marker, true) }

func (c *child) release() string {
	defer closeFiles(c.failure)
	err := json.NewEncoder(c.gate).Encode(c.command)
	closeFiles(c.gate)
	c.command = nil
	if err != nil {
		<-c.endings
		return "the process ended before it could run the command"
	}
	reason, _ := io.ReadAll(c.failure)
	if len(reason) > 0 {
		<-c.endings
	}
	return string(reason)
}

func (c *child) abandon() {
	closeFiles(c.gate, c.failure)
	<-c.endings
}

func (c *child) signal(sig syscall.Signal) error {
	send := func(sig syscall.Signal) error { return c.host.reaper.signal(c.id.PID, sig) }
	if sig == syscall.SIGKILL && !hasSubreaper {
		return c.host.killTree(c.id, send)
	}
	return send(sig)
}

// killTree is for a main process whose orphans would not come to this keeper:
// it holds the process still while its descendants can be told by their parents.
func (h *host) killTree(main identity, send func(syscall.Signal) error) error {
	if err := send(syscall.SIGSTOP); err != nil {
		return err
	}
	err := h.killer.killAll(func(table *processTable) []processInfo {
		if !table.has(main) {
			return nil
		}
		return table.subtrees(func(p processInfo) bool { return p.parent == main.PID }, nil)
	})
	return errors.Join(err, send(syscall.SIGKILL))
}

// sweep ends what an ended main process left: the orphans that this keeper
// inherited, the carriers of its marker and, if bySession, its session.
func (h *host) sweep(main identity, marker string, bySession bool) {
	self := os.Getpid()
	isOtherTask := func(p processInfo) bool { return p.parent == self && h.reaper.spawned(p.PID) }
	isLeftover := func(p processInfo) bool {
		return p.parent == self && !h.sharesOrphans.Load() ||
			p.Start >= main.Start && (bySession && p.session == main.PID || p.carries(marker))
	}
	for range maxSweeps {
		strays := h.reaper.straysReaped()
		if err := h.killer.killAll(func(table *processTable) []processInfo {
			return table.subtrees(isLeftover, isOtherTask)
		}); err != nil {
			h.log.Warn("Could not end all processes of a task", "pid", main.PID, "err", err)
			return
		}
		// A stray that ended during a scan may have left a child that the scan missed.
		h.reaper.collect()
		if h.reaper.straysReaped() == strays {
			return
		}
	}
}

// maxSweeps keeps the strays of other tasks from prolonging a sweep for ever.
const maxSweeps = 20
