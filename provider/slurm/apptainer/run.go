//go:build linux

package apptainer

import (
	"log/slog"
	"os"
	"sync"
	"sync/atomic"
	"syscall"
	"time"

	"github.com/vkubelet/vkubelet/provider/supervisor"
	"github.com/vkubelet/vkubelet/provider/supervisor/cgroup"
	"github.com/vkubelet/vkubelet/provider/supervisor/proc"
	"github.com/vkubelet/vkubelet/provider/supervisor/procio"
)

const (
	killedCode = 128 + int(syscall.SIGKILL)
	// killTimeout is how long Apptainer has to end by itself after its container was killed.
	killTimeout = 500 * time.Millisecond
)

// run is one run of a container. Only its state and its flags change once it is on record.
type run struct {
	plan      *plan
	stdio     *stdio
	log       *slog.Logger
	apptainer *process
	// main is the container's PID 1.
	main proc.Identity
	// helpers serve its root file system.
	helpers []proc.Identity
	// procfs and devpts are the container's /proc and /dev/pts.
	procfs, devpts *os.File

	// earlierOOMKills is how many the job had before the run.
	earlierOOMKills uint64
	// killed says that this process sent SIGKILL.
	killed    atomic.Bool
	oomKilled atomic.Bool

	mu    sync.Mutex
	state supervisor.State
}

func (r *run) inspect() supervisor.State {
	r.mu.Lock()
	defer r.mu.Unlock()
	return r.state
}

func (r *run) signal(signal syscall.Signal) error {
	if r.inspect().Phase != supervisor.Running {
		return nil
	}
	if signal == syscall.SIGKILL {
		r.killed.Store(true)
		// A process that waits for a hung FUSE helper ends only with that.
		time.AfterFunc(killTimeout, r.apptainer.kill)
	}
	return r.main.Signal(signal)
}

// awaitExit returns once the run shows as Exited.
func (r *run) awaitExit() {
	code := r.apptainer.wait()
	finishedAt := time.Now()
	// The kernel does not say whom it killed, and nobody else has a reason to.
	if code == killedCode && !r.killed.Load() && cgroup.OwnOOMKills() > r.earlierOOMKills {
		r.oomKilled.Store(true)
	}
	if words := r.apptainer.words(); words != "" {
		r.log.Warn("apptainer reported an error", "error", words)
	}
	r.release()
	r.mu.Lock()
	defer r.mu.Unlock()
	r.state.Phase = supervisor.Exited
	r.state.ExitCode = code
	r.state.FinishedAt = finishedAt
}

// release completes the log, after Apptainer's end.
func (r *run) release() {
	procio.Close(r.procfs, r.devpts)
	r.stdio.close()
}
