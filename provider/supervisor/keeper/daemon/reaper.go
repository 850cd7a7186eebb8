package daemon

import (
	"errors"
	"fmt"
	"os"
	"os/signal"
	"sync"
	"syscall"

	"github.com/vkubelet/vkubelet/provider/supervisor/proc"
)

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
