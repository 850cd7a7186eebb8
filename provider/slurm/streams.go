package slurm

import (
	"context"
	"errors"
	"fmt"
	"io"
	"path/filepath"
	"slices"
	"time"

	v1 "k8s.io/api/core/v1"
	"k8s.io/apimachinery/pkg/types"
	"k8s.io/apimachinery/pkg/util/wait"

	"github.com/vkubelet/vkubelet/provider"
	"github.com/vkubelet/vkubelet/provider/podspec"
	"github.com/vkubelet/vkubelet/provider/slurm/link"
	"github.com/vkubelet/vkubelet/provider/slurm/spool"
	"github.com/vkubelet/vkubelet/provider/supervisor/crilog"
)

const (
	// reconnectTimeout is how long a stream waits for a running job's link, as after a restart of the agent.
	reconnectTimeout = 15 * time.Second
	// lateLogTimeout is how long a log may take to show in the shared folder.
	lateLogTimeout = 5 * time.Second
	// recheckPeriod is how often a stream that waits looks again.
	recheckPeriod = 200 * time.Millisecond
)

// Exec implements provider.Executor.
func (p *slurmProvider) Exec(ctx context.Context, container provider.ContainerRef, command []string, streams provider.Streams) error {
	job, err := p.linkToContainer(ctx, container)
	if err != nil {
		return err
	}
	return job.Exec(ctx, container, command, streams)
}

// Attach implements provider.Attacher.
func (p *slurmProvider) Attach(ctx context.Context, container provider.ContainerRef, streams provider.Streams) error {
	job, err := p.linkToContainer(ctx, container)
	if err != nil {
		return err
	}
	return job.Attach(ctx, container, streams)
}

// Dial implements provider.Dialer.
func (p *slurmProvider) Dial(ctx context.Context, uid types.UID, port int32) (io.ReadWriteCloser, error) {
	job, err := p.linkToPod(ctx, uid)
	if err != nil {
		return nil, err
	}
	return job.Dial(ctx, uid, port)
}

func (p *slurmProvider) linkToContainer(ctx context.Context, container provider.ContainerRef) (*link.Job, error) {
	if _, err := p.viewWithContainer(container); err != nil {
		return nil, err
	}
	return p.linkToPod(ctx, container.Pod)
}

// linkToPod returns the link of a job that runs, or says why there is none.
func (p *slurmProvider) linkToPod(ctx context.Context, uid types.UID) (*link.Job, error) {
	for deadline := time.Now().Add(reconnectTimeout); ; {
		view, known := p.view(uid)
		switch {
		case !known:
			return nil, fmt.Errorf("pod %s: %w", uid, provider.ErrNotFound)
		case view.ended:
			return nil, fmt.Errorf("%w: the pod's Slurm job has ended", provider.ErrNotRunning)
		case view.link != nil:
			return view.link, nil
		case !slices.ContainsFunc(view.containerStatuses(), hasStarted):
			return nil, fmt.Errorf("%w: %s", provider.ErrNotRunning, view.explain("the pod has not started"))
		case view.status.Reason != "" || time.Now().After(deadline):
			return nil, fmt.Errorf("%w: %s", provider.ErrUnreachable, view.explain("the pod's job is not connected to the agent"))
		}
		select {
		case <-ctx.Done():
			return nil, ctx.Err()
		case <-time.After(recheckPeriod):
		}
	}
}

func (p *slurmProvider) viewWithContainer(container provider.ContainerRef) (podView, error) {
	view, known := p.view(container.Pod)
	if !known {
		return podView{}, fmt.Errorf("pod %s: %w", container.Pod, provider.ErrNotFound)
	}
	if !view.hasContainer(container.Name) {
		return podView{}, fmt.Errorf("container %q: %w", container.Name, provider.ErrNotFound)
	}
	return view, nil
}

func (v podView) hasContainer(name string) bool {
	return slices.ContainsFunc(podspec.Containers(v.pod), func(c podspec.Container) bool { return c.Name == name })
}

func (v podView) containerStatuses() []v1.ContainerStatus {
	return slices.Concat(v.status.InitContainers, v.status.Containers, v.status.EphemeralContainers)
}

// explain adds the status's message, which names the job and says where it stands.
func (v podView) explain(problem string) string {
	if v.status.Message == "" {
		return problem
	}
	return problem + " (" + v.status.Message + ")"
}

// Logs implements provider.LogReader. The job serves them while it can, because another
// host's writes show late in the shared folder.
func (p *slurmProvider) Logs(ctx context.Context, container provider.ContainerRef, opts provider.LogOptions, w io.Writer) error {
	view, err := p.viewWithContainer(container)
	if err != nil {
		return err
	}
	if view.link != nil && !view.ended {
		out := &notingWriter{Writer: w}
		err := view.link.Logs(ctx, container, opts, out)
		// A job that is just starting or ending does not hold its pod.
		if out.written || !errors.Is(err, link.ErrBroken) && !errors.Is(err, provider.ErrNotFound) {
			return err
		}
	}
	return folderLogs(ctx, func() (podView, bool) { return p.view(container.Pod) }, container.Name, opts, w)
}

type notingWriter struct {
	io.Writer
	written bool
}

func (w *notingWriter) Write(p []byte) (int, error) {
	w.written = true
	return w.Writer.Write(p)
}

// folderLogs reads a log from the shared folder. latest returns the pod as it is at the time.
func folderLogs(ctx context.Context, latest func() (podView, bool), container string, opts provider.LogOptions, w io.Writer) error {
	view, known := latest()
	if !known {
		return provider.ErrNotFound
	}
	run, err := view.loggedRun(container, opts.Previous)
	if err != nil {
		return err
	}
	ctx, cancel := context.WithCancel(ctx)
	defer cancel()
	ended := make(chan struct{})
	if opts.Follow = opts.Follow && run.alive; opts.Follow {
		go func() {
			defer close(ended)
			_ = wait.PollUntilContextCancel(ctx, recheckPeriod, false, func(context.Context) (bool, error) {
				view, known := latest()
				now, _ := view.loggedRun(container, false)
				return !known || !now.alive || now.attempt != run.attempt, nil
			})
		}()
	}

	path := filepath.Join(view.dir.Logs(), container, fmt.Sprintf("%d.log", run.attempt))
	for deadline := time.Now().Add(lateLogTimeout); ; time.Sleep(recheckPeriod) {
		spool.Revalidate(string(view.dir))
		spool.Revalidate(view.dir.Logs())
		err := crilog.Read(ctx, path, opts, ended, w)
		switch {
		case ctx.Err() != nil:
			return ctx.Err()
		case !errors.Is(err, provider.ErrNotFound) || !run.started:
			return err
		case time.Now().After(deadline):
			return fmt.Errorf("the log is not in the shared folder, which may have been full or purged: %s", path)
		}
	}
}

// containerRun is one run of a container, as a status shows it.
type containerRun struct {
	attempt int32
	// started says that the run had a process, and so a log.
	started bool
	alive   bool
}

// loggedRun picks the run as the supervisor does: while a container waits to restart, its last
// run is both the current and the previous one.
func (v podView) loggedRun(container string, previous bool) (containerRun, error) {
	var status v1.ContainerStatus
	for _, candidate := range v.containerStatuses() {
		if candidate.Name == container {
			status = candidate
		}
	}
	last := status.LastTerminationState.Terminated
	awaitsRestart := status.State.Waiting != nil && last != nil && last.ContainerID == status.ContainerID
	switch {
	case awaitsRestart:
		return endedRun(status.RestartCount, last), nil
	case previous && (last == nil || status.RestartCount == 0):
		return containerRun{}, fmt.Errorf("previous run of container %q: %w", container, provider.ErrNotFound)
	case previous:
		return endedRun(status.RestartCount-1, last), nil
	case !hasStarted(status):
		return containerRun{}, provider.ErrNotStarted
	case status.State.Terminated != nil:
		return endedRun(status.RestartCount, status.State.Terminated), nil
	}
	return containerRun{attempt: status.RestartCount, started: true, alive: !v.ended}, nil
}

func endedRun(attempt int32, exit *v1.ContainerStateTerminated) containerRun {
	return containerRun{attempt: attempt, started: !exit.StartedAt.IsZero() && exit.Reason != "StartError"}
}
