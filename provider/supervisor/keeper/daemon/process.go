package daemon

import (
	"errors"
	"fmt"
	"log/slog"
	"os"
	"os/signal"
	"sync"
	"sync/atomic"
	"syscall"
	"time"

	"github.com/vkubelet/vkubelet/provider/supervisor/keeper"
	"github.com/vkubelet/vkubelet/provider/supervisor/proc"
)

// processManager starts, adopts and kills the processes of all tasks.
type processManager struct {
	reaper *reaper
	killer *proc.Killer
	log    *slog.Logger
	// hasContainers is set by the first container: from then on, an orphan may be
	// a runtime's or a container's.
	hasContainers atomic.Bool
}

// mainProcess is a task's main process: a host process or a container's init.
type mainProcess struct {
	processes *processManager
	id        proc.Identity
	// exits delivers one value.
	exits  <-chan proc.Exit
	marker string
	// container says that the runtime's delete command kills the descendants, so the keeper need not.
	container bool
	// adopted says that an earlier keeper launched the process, and foundGone that it had ended by
	// the time this one looked.
	adopted, foundGone bool
}

// adopt watches the process of a record from this boot.
func (m *processManager) adopt(run *keeper.RunRecord) *mainProcess {
	exits := make(chan proc.Exit, 1)
	p := &mainProcess{processes: m, id: run.Process, exits: exits, marker: run.Marker, container: run.Container, adopted: true}
	// The watch comes first: only then does the check below prove that it watches the right process.
	watch, err := proc.WatchExit(p.id.PID)
	if p.foundGone = p.id.Gone(); p.foundGone {
		if err == nil {
			watch.Close()
		}
		exits <- proc.Exit{Lost: true}
		return p
	}
	go func() {
		if err == nil {
			defer watch.Close()
			exits <- watch.Wait()
			return
		}
		m.log.Warn("cannot watch an adopted process, so checking on it every second", "pid", p.id.PID, "error", err)
		for p.id.Running() {
			time.Sleep(time.Second)
		}
		exits <- proc.Exit{Lost: true}
	}()
	return p
}

// signal does nothing to a process that has ended.
func (p *mainProcess) signal(sig syscall.Signal) error {
	send := func(sig syscall.Signal) error { return p.processes.reaper.signal(p.id.PID, sig) }
	if p.adopted {
		send = p.id.Signal
	}
	inheritsOrphans := proc.HasSubreaper && !p.adopted
	if sig != syscall.SIGKILL || p.container || inheritsOrphans {
		return send(sig)
	}
	// The descendants must be killed first, while they can still be found by their parents.
	if err := send(syscall.SIGSTOP); err != nil {
		return err
	}
	err := p.processes.killer.KillAll(func(table *proc.Table) []proc.Info {
		if !table.Has(p.id) {
			return nil
		}
		return table.Subtrees(func(other proc.Info) bool { return other.Parent == p.id.PID }, nil)
	})
	return errors.Join(err, send(syscall.SIGKILL))
}

// killLeftovers kills what a host process has left behind: the orphans that this keeper inherited,
// the processes with its marker, and its session.
func (p *mainProcess) killLeftovers() {
	if p.container {
		return
	}
	m, self := p.processes, os.Getpid()
	isOtherTask := func(other proc.Info) bool { return other.Parent == self && m.reaper.tracks(other.PID) }
	isLeftover := func(other proc.Info) bool {
		// The PID of a process that was found gone, and so its session's ID, may have been reused.
		inSession := !p.foundGone && other.Session == p.id.PID
		return other.Parent == self && !m.hasContainers.Load() ||
			other.Start >= p.id.Start && (inSession || other.HasEnv(p.marker))
	}
	for range maxLeftoverScans {
		orphans := m.reaper.collect()
		if err := m.killer.KillAll(func(table *proc.Table) []proc.Info {
			return table.Subtrees(isLeftover, isOtherTask)
		}); err != nil {
			m.log.Warn("could not end all processes of a task", "pid", p.id.PID, "error", err)
			return
		}
		// An orphan that ended during a scan may have left a child that the scan missed.
		if m.reaper.collect() == orphans {
			return
		}
	}
}

// maxLeftoverScans bounds killLeftovers while other tasks keep leaving orphans.
const maxLeftoverScans = 20

// reaper waits for all of the keeper's children, so that none needs a thread.
// Nothing else in the keeper's process may fork or wait.
type reaper struct {
	// mu is held across each fork and each wait, so that a PID in children is never a reused one.
	mu       sync.Mutex
	children map[int]chan<- proc.Exit
	orphans  uint64
}

// startReaper returns a reaper that works until the process ends.
func startReaper() *reaper {
	r := &reaper{children: map[int]chan<- proc.Exit{}}
	exits := make(chan os.Signal, 1)
	signal.Notify(exits, syscall.SIGCHLD)
	go func() {
		for range exits {
			r.collect()
		}
	}()
	return r
}

func (r *reaper) spawn(path string, args []string, attr *syscall.ProcAttr) (int, <-chan proc.Exit, error) {
	r.mu.Lock()
	defer r.mu.Unlock()
	pid, err := syscall.ForkExec(path, args, attr)
	if err != nil {
		return 0, nil, os.NewSyscallError("fork", err)
	}
	ended := make(chan proc.Exit, 1)
	r.children[pid] = ended
	return pid, ended, nil
}

// claim waits for a child that the keeper inherited as for one that it spawned.
// It returns ESRCH if that has been reaped.
func (r *reaper) claim(pid int) (proc.Identity, <-chan proc.Exit, error) {
	// This can wait on a process that hangs, so it comes before the lock.
	info, err := proc.Lookup(pid)
	if err != nil {
		return proc.Identity{}, nil, err
	}
	r.mu.Lock()
	defer r.mu.Unlock()
	if err := syscall.Kill(pid, 0); errors.Is(err, syscall.ESRCH) {
		return proc.Identity{}, nil, err
	}
	if info.Parent != os.Getpid() || r.children[pid] != nil {
		return proc.Identity{}, nil, fmt.Errorf("process %d was not left to the keeper", pid)
	}
	ended := make(chan proc.Exit, 1)
	r.children[pid] = ended
	return info.Identity, ended, nil
}

// collect reaps every child that has ended, and returns how many orphans have been reaped so far.
func (r *reaper) collect() (orphans uint64) {
	r.mu.Lock()
	defer r.mu.Unlock()
	for {
		pid, status, _ := proc.Wait(-1, syscall.WNOHANG)
		if pid <= 0 {
			return r.orphans
		}
		if ended, ok := r.children[pid]; ok {
			delete(r.children, pid)
			ended <- proc.Exit{Code: proc.ExitCode(status)}
		} else {
			r.orphans++
		}
	}
}

// stop leaves the children to the program that this process executes next, and reports whether
// there are any. It never unlocks mu, so that this program neither forks nor reaps again.
func (r *reaper) stop() bool {
	r.mu.Lock()
	return len(r.children) > 0
}

// tracks reports whether pid is a child that the keeper spawned or claimed, not an inherited orphan.
func (r *reaper) tracks(pid int) bool {
	r.mu.Lock()
	defer r.mu.Unlock()
	return r.children[pid] != nil
}

func (r *reaper) signal(pid int, sig syscall.Signal) error {
	r.mu.Lock()
	defer r.mu.Unlock()
	if r.children[pid] == nil {
		return nil
	}
	if err := syscall.Kill(pid, sig); !errors.Is(err, syscall.ESRCH) {
		return os.NewSyscallError("kill", err)
	}
	return nil
}
