package supervisor

import (
	"context"
	"errors"
	"fmt"
	"io"
	"net"
	"strconv"
	"time"

	"k8s.io/apimachinery/pkg/types"

	"github.com/vkubelet/vkubelet/provider"
	"github.com/vkubelet/vkubelet/provider/supervisor/crilog"
)

// withContainer calls f with the container's worker locked.
func (s *Supervisor) withContainer(ref provider.ContainerRef, f func(*podWorker, PodContainer) error) error {
	w := s.worker(ref.Pod)
	if w == nil {
		return fmt.Errorf("pod %s: %w", ref.Pod, provider.ErrNotFound)
	}
	w.mu.Lock()
	defer w.mu.Unlock()
	ctr, ok := findContainer(w.checkpoint.Pod, ref.Name)
	if !ok {
		return fmt.Errorf("container %q: %w", ref.Name, provider.ErrNotFound)
	}
	return f(w, ctr)
}

func (s *Supervisor) liveContainer(ref provider.ContainerRef) (container Container, err error) {
	err = s.withContainer(ref, func(w *podWorker, ctr PodContainer) error {
		current := w.checkpoint.current(ctr.Name)
		if !current.alive() {
			return fmt.Errorf("%s: %w", ctr.Name, provider.ErrNotRunning)
		}
		container = w.container(ctr, current)
		return nil
	})
	return container, err
}

// CanExec implements provider.StreamSupport.
func (s *Supervisor) CanExec() bool {
	_, ok := s.config.Runtime.(Executor)
	return ok
}

// CanAttach implements provider.StreamSupport.
func (s *Supervisor) CanAttach() bool {
	_, ok := s.config.Runtime.(Attacher)
	return ok
}

// Exec implements provider.Executor.
func (s *Supervisor) Exec(ctx context.Context, ref provider.ContainerRef, command []string, streams provider.Streams) error {
	container, err := s.liveContainer(ref)
	if err != nil {
		return err
	}
	return s.runtime.Exec(ctx, container, command, streams)
}

// Attach implements provider.Attacher.
func (s *Supervisor) Attach(ctx context.Context, ref provider.ContainerRef, streams provider.Streams) error {
	container, err := s.liveContainer(ref)
	if err != nil {
		return err
	}
	return s.runtime.Attach(ctx, container.ID, streams)
}

// Dial implements provider.Dialer.
func (s *Supervisor) Dial(ctx context.Context, uid types.UID, port int32) (io.ReadWriteCloser, error) {
	w := s.worker(uid)
	if w == nil {
		return nil, fmt.Errorf("pod %s: %w", uid, provider.ErrNotFound)
	}
	w.mu.Lock()
	pod, sandbox := w.checkpoint.Pod, w.checkpoint.Sandbox
	w.mu.Unlock()
	if !sandbox.Started || sandbox.Stopped {
		return nil, fmt.Errorf("pod %s has no network: %w", formatPod(pod), provider.ErrNotRunning)
	}
	if sandbox.OnHost {
		return new(net.Dialer).DialContext(ctx, "tcp", net.JoinHostPort("localhost", strconv.Itoa(int(port))))
	}
	return s.runtime.Dial(ctx, pod, port)
}

// podDialTimeout is for a pod that drops what it is sent.
const podDialTimeout = 10 * time.Second

// DialPod implements provider.ServiceDialer. Like a probe, it comes from the host's network.
func (s *Supervisor) DialPod(ctx context.Context, uid types.UID, port int32) (io.ReadWriteCloser, error) {
	before, err := s.heldAddress(uid)
	if err != nil {
		return nil, err
	}
	conn, err := (&net.Dialer{Timeout: podDialTimeout}).DialContext(ctx, "tcp", net.JoinHostPort(before.ip, strconv.Itoa(int(port))))
	if err != nil {
		return nil, err
	}
	// The address may have passed to another pod meanwhile.
	if after, err := s.heldAddress(uid); err != nil || after != before {
		conn.Close()
		return nil, fmt.Errorf("pod %s has given up the address %s: %w", uid, before.ip, provider.ErrNotRunning)
	}
	return conn, nil
}

// podAddress is the first address of one of a pod's sandboxes.
type podAddress struct {
	ip         string
	generation int
}

// heldAddress needs a live container: without one, the sandbox may be on its way out before the checkpoint says so.
func (s *Supervisor) heldAddress(uid types.UID) (podAddress, error) {
	w := s.worker(uid)
	if w == nil {
		return podAddress{}, fmt.Errorf("pod %s: %w", uid, provider.ErrNotFound)
	}
	w.mu.Lock()
	defer w.mu.Unlock()
	pod, sandbox := w.checkpoint.Pod, w.checkpoint.Sandbox
	if !w.checkpoint.anyAlive() || len(sandbox.IPs) == 0 || !w.runtime.HasSandbox(pod) {
		return podAddress{}, fmt.Errorf("nothing of pod %s runs at an address: %w", formatPod(pod), provider.ErrNotRunning)
	}
	return podAddress{sandbox.IPs[0], sandbox.Generation}, nil
}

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
