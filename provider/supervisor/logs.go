package supervisor

import (
	"context"
	"errors"
	"fmt"
	"io"

	"github.com/vkubelet/vkubelet/provider"
	"github.com/vkubelet/vkubelet/provider/supervisor/crilog"
)

// Logs implements provider.LogReader.
func (s *Supervisor) Logs(ctx context.Context, ref provider.ContainerRef, opts provider.LogOptions, out io.Writer) error {
	var path string
	var ended chan struct{}
	var hadLog bool
	err := s.withContainer(ref, func(w *podWorker, ctr PodContainer) error {
		r, err := w.loggedRun(ctr, opts.Previous)
		if err != nil {
			return err
		}
		path = s.logPath(w.checkpoint.Pod, ctr.Name, r.Attempt)
		hadLog = r.ended() && !r.StartedAt.IsZero() && r.Exit.Reason != "StartError"
		if opts.Follow = opts.Follow && r.alive(); opts.Follow {
			id := w.container(ctr, r).ID
			if w.runEnded[id] == nil {
				w.runEnded[id] = make(chan struct{})
			}
			ended = w.runEnded[id]
		}
		return nil
	})
	if err != nil {
		return err
	}
	err = s.followers.Read(ctx, path, opts, ended, out)
	if hadLog && errors.Is(err, provider.ErrNotFound) {
		return provider.ErrLogRemoved
	}
	return err
}

// loggedRun picks the run as the status shows it: while a container waits to
// restart, its last run is both the current and the previous one.
func (w *podWorker) loggedRun(ctr PodContainer, previous bool) (*containerRun, error) {
	current := w.checkpoint.current(ctr.Name)
	switch {
	case !previous && current == nil:
		return nil, provider.ErrNotStarted
	case !previous || w.checkpoint.awaitsRestart(ctr):
		return current, nil
	case current == nil || w.checkpoint.Containers[ctr.Name].Previous == nil:
		return nil, fmt.Errorf("previous run of container %q: %w", ctr.Name, provider.ErrNotFound)
	default:
		return w.checkpoint.Containers[ctr.Name].Previous, nil
	}
}

// Log takes a run's output, and writes and rotates it where `kubectl logs` finds it.
// Close it before the run shows as Exited.
type Log struct {
	// Stdout and Stderr never fail: output that the disk does not take is dropped.
	Stdout, Stderr io.Writer
	io.Closer
}

// OpenLog opens the run's log, for a runtime that does not write LogPath by other means.
func (r Request) OpenLog() (*Log, error) {
	file, err := crilog.OpenWriter(r.LogPath, r.LogLimits)
	if err != nil {
		return nil, err
	}
	return &Log{Stdout: streamWriter{file, provider.Stdout}, Stderr: streamWriter{file, provider.Stderr}, Closer: file}, nil
}

type streamWriter struct {
	file   *crilog.Writer
	stream provider.LogStream
}

func (s streamWriter) Write(p []byte) (int, error) {
	// An error would close the container's pipe, and a full disk must not kill it.
	_ = s.file.Write(s.stream, p)
	return len(p), nil
}
