package slurm

import (
	"context"
	"errors"
	"fmt"
	"hash/crc32"
	"io"
	"path/filepath"
	"sync/atomic"
	"time"

	v1 "k8s.io/api/core/v1"
	"k8s.io/apimachinery/pkg/util/wait"

	"github.com/vkubelet/vkubelet/provider"
	"github.com/vkubelet/vkubelet/provider/slurm/link"
	"github.com/vkubelet/vkubelet/provider/supervisor/crilog"
	"github.com/vkubelet/vkubelet/provider/supervisor/netfs"
)

// lateLogTimeout is how long a log may take to show in the shared folder.
const lateLogTimeout = 5 * time.Second

// Logs implements provider.LogReader. The job serves them while it can, because another
// host's writes show late in the shared folder.
func (p *slurmProvider) Logs(ctx context.Context, container provider.ContainerRef, opts provider.LogOptions, w io.Writer) error {
	view, err := p.viewWithContainer(container)
	if err != nil {
		return err
	}
	fromFolder := func(w io.Writer) error {
		return p.logReads.run(ctx, func() error {
			return folderLogs(ctx, func() (podView, bool) { return p.view(container.Pod) }, container.Name, opts, w)
		})
	}
	if view.link == nil || view.ended {
		return fromFolder(w)
	}

	began := time.Now()
	out := &resumableLog{w: w}
	err = view.link.Logs(ctx, container, opts, out)
	// A job that is just starting or ending does not hold its pod.
	if !errors.Is(err, link.ErrBroken) && !errors.Is(err, provider.ErrNotFound) {
		return err
	}
	// A tail that is taken later begins at a later line, and another run's log may begin like this one's.
	tailMoved := opts.TailLines != nil && (out.sent > 0 || opts.Follow && time.Since(began) > time.Second)
	now, _ := p.view(container.Pod)
	restarted := now.containerStatus(container.Name).RestartCount != view.containerStatus(container.Name).RestartCount
	if tailMoved || restarted && out.sent > 0 {
		return err
	}
	return out.resume(fromFolder)
}

// folderReads bounds the threads that a hanging shared folder takes from the agent, as clients give up
// on logs and ask again. A login node allows a user few. Its zero value is ready.
type folderReads struct {
	// abandoned counts the reads that have outlasted their clients.
	abandoned atomic.Int32
}

func (r *folderReads) run(ctx context.Context, read func() error) error {
	if r.abandoned.Load() >= maxFolderCalls {
		return fmt.Errorf("%w: the shared folder does not answer", provider.ErrUnreachable)
	}
	stop := context.AfterFunc(ctx, func() { r.abandoned.Add(1) })
	defer func() {
		if !stop() {
			r.abandoned.Add(-1)
		}
	}()
	return read()
}

// resumableLog lets a second reading of a log take over where the first broke off.
type resumableLog struct {
	w io.Writer
	// sent and sum describe what the first reading wrote.
	sent int64
	sum  uint32
}

func (l *resumableLog) Write(p []byte) (int, error) {
	l.sent += int64(len(p))
	l.sum = crc32.Update(l.sum, crc32.IEEETable, p)
	return l.w.Write(p)
}

// resume fails unless read begins with what was sent, which a rotation may have removed since.
func (l *resumableLog) resume(read func(io.Writer) error) error {
	rest := &restOfLog{w: l.w, skip: l.sent, want: l.sum}
	if err := read(rest); rest.skip == 0 {
		return err
	}
	return link.ErrBroken
}

// restOfLog drops the first skip bytes, whose checksum must be want.
type restOfLog struct {
	w         io.Writer
	skip      int64
	sum, want uint32
}

func (r *restOfLog) Write(p []byte) (int, error) {
	skipped := int(min(r.skip, int64(len(p))))
	r.skip -= int64(skipped)
	r.sum = crc32.Update(r.sum, crc32.IEEETable, p[:skipped])
	switch {
	case r.skip == 0 && r.sum != r.want:
		return 0, link.ErrBroken
	case skipped == len(p):
		return skipped, nil
	}
	n, err := r.w.Write(p[skipped:])
	return skipped + n, err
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
	// Only a run that has ended has none, followed or not.
	var ended chan struct{}
	if run.alive {
		ended = make(chan struct{})
	}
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
		netfs.Revalidate(string(view.dir))
		netfs.Revalidate(view.dir.Logs())
		err := crilog.ReadShared(ctx, path, opts, ended, w)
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

func (v podView) containerStatus(name string) v1.ContainerStatus {
	for _, status := range v.containerStatuses() {
		if status.Name == name {
			return status
		}
	}
	return v1.ContainerStatus{}
}

// loggedRun picks the run as the supervisor does: while a container waits to restart, its last
// run is both the current and the previous one.
func (v podView) loggedRun(container string, previous bool) (containerRun, error) {
	status := v.containerStatus(container)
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
