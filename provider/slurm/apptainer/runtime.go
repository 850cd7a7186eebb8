//go:build linux

package apptainer

import (
	"context"
	"fmt"
	"log/slog"
	"os"
	"path/filepath"
	"sync"
	"syscall"

	v1 "k8s.io/api/core/v1"

	"github.com/vkubelet/vkubelet/provider"
	"github.com/vkubelet/vkubelet/provider/slurm/sandbox"
	"github.com/vkubelet/vkubelet/provider/slurm/spool"
	"github.com/vkubelet/vkubelet/provider/supervisor"
	"github.com/vkubelet/vkubelet/provider/supervisor/podexec"
	"github.com/vkubelet/vkubelet/provider/supervisor/proc"
	"github.com/vkubelet/vkubelet/provider/supervisor/procio"
)

// Options are what a Runtime is made of.
type Options struct {
	Sandbox *sandbox.Sandbox
	Site    spool.Site
	Job     spool.JobDir
	// MemoryDir is the job's private folder on a tmpfs.
	MemoryDir string
	// Binary is the path of this program.
	Binary string
	// GPUs is the job's CUDA_VISIBLE_DEVICES.
	GPUs string
	// Image returns a container's image. An error that is a *supervisor.WaitError gives the reason to show.
	Image func(*v1.Container) (*spool.Image, error)
	// Event records a warning about a container.
	Event func(provider.Event)
	Log   *slog.Logger
}

// Runtime runs one pod's containers under Apptainer.
type Runtime struct {
	*sandbox.Sandbox
	options            Options
	apptainer, nsenter string
	stagingDir         string
	// binary is this program. A container can reopen it through /proc, so it is on a read-only mount.
	binary *os.File

	executor podexec.Executor
	buffers  procio.BufferPool
	// exited wakes Watch.
	exited chan struct{}

	mu   sync.Mutex
	runs map[string]*run
}

// The supervisor finds these by type assertion, which a changed signature would silently fail.
var _ interface {
	supervisor.Runtime
	supervisor.Checker
	supervisor.Sandboxer
	supervisor.VolumePreparer
	supervisor.LogLocator
	supervisor.ExitReader
	supervisor.Cleaner
	supervisor.Executor
	supervisor.Attacher
	supervisor.UsageReader
} = (*Runtime)(nil)

// New fails if the compute node lacks a program. The caller is root of a user namespace, with a mount namespace of its own.
func New(options Options) (*Runtime, error) {
	r := &Runtime{
		Sandbox:    options.Sandbox,
		options:    options,
		stagingDir: filepath.Join(options.MemoryDir, "apptainer"),
		exited:     make(chan struct{}, 1),
		runs:       map[string]*run{},
	}
	var err error
	if r.apptainer, err = findProgram("apptainer", options.Site.Path); err != nil {
		return nil, err
	}
	if r.nsenter, err = findProgram("nsenter", options.Site.Path); err != nil {
		return nil, err
	}
	if err := os.MkdirAll(r.stagingDir, 0o700); err != nil {
		return nil, err
	}
	if r.binary, err = openReadOnly(options.Binary, filepath.Join(r.stagingDir, "binary")); err != nil {
		return nil, err
	}
	return r, nil
}

func findProgram(name, path string) (string, error) {
	if file, found := proc.LookPath(name, path); found {
		return file, nil
	}
	return "", fmt.Errorf("the compute node has no %s on the agent's PATH", name)
}

// Check accepts every pod. The agent has checked it, and each ephemeral container, before the job sees either.
func (*Runtime) Check(*v1.Pod) error { return nil }

// LogDir implements supervisor.LogLocator.
func (r *Runtime) LogDir(*v1.Pod) string { return r.options.Job.Logs() }

// RemoveLogs does nothing, as the logs outlive the job. The agent removes them with the pod.
func (*Runtime) RemoveLogs(*v1.Pod) error { return nil }

// run returns nil for an ID that has not started.
func (r *Runtime) run(id string) *run {
	r.mu.Lock()
	defer r.mu.Unlock()
	return r.runs[id]
}

// Signal implements supervisor.Runtime.
func (r *Runtime) Signal(_ context.Context, id string, signal syscall.Signal) error {
	if run := r.run(id); run != nil {
		return run.signal(signal)
	}
	return nil
}

// Inspect implements supervisor.Runtime.
func (r *Runtime) Inspect(_ context.Context, id string) (supervisor.State, error) {
	if run := r.run(id); run != nil {
		return run.inspect(), nil
	}
	return supervisor.State{}, nil
}

// Watch implements supervisor.Runtime. It names no run, as one pod has few.
func (r *Runtime) Watch(ctx context.Context, changed func(id string)) error {
	for {
		select {
		case <-r.exited:
			changed("")
		case <-ctx.Done():
			return nil
		}
	}
}

func (r *Runtime) reportExit() {
	select {
	case r.exited <- struct{}{}:
	default:
	}
}

// Forget implements supervisor.Runtime.
func (r *Runtime) Forget(_ context.Context, id string) error {
	r.mu.Lock()
	defer r.mu.Unlock()
	delete(r.runs, id)
	return nil
}

// ExitInfo implements supervisor.ExitReader.
func (r *Runtime) ExitInfo(c supervisor.Container) supervisor.ExitInfo {
	run := r.run(c.ID)
	return supervisor.ExitInfo{MessageFile: r.MessageFile(c), OOMKilled: run != nil && run.oomKilled.Load()}
}

// RemoveContainer implements supervisor.Cleaner.
func (r *Runtime) RemoveContainer(_ context.Context, c supervisor.Container) error {
	return r.Release(c)
}
