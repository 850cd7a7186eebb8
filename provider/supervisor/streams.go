package supervisor

import (
	"context"
	"fmt"
	"io"
	"net"
	"strconv"

	"k8s.io/apimachinery/pkg/types"

	"github.com/vkubelet/vkubelet/provider"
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
