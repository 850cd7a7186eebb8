package supervisor

import (
	"context"
	"errors"
	"fmt"
	"io"

	"k8s.io/apimachinery/pkg/types"

	"github.com/vkubelet/vkubelet/provider"
)

// withMember calls f with the container's pod locked.
func (s *Supervisor) withMember(ref provider.ContainerRef, f func(*pod, Member) error) error {
	p := s.find(ref.Pod)
	if p == nil {
		return fmt.Errorf("pod %s: %w", ref.Pod, provider.ErrNotFound)
	}
	p.mu.Lock()
	defer p.mu.Unlock()
	m, ok := findMember(p.Pod, ref.Name)
	if !ok {
		return fmt.Errorf("container %q: %w", ref.Name, provider.ErrNotFound)
	}
	return f(p, m)
}

func (s *Supervisor) liveContainer(ref provider.ContainerRef) (container Container, err error) {
	err = s.withMember(ref, func(p *pod, m Member) error {
		current := p.current(m.Name)
		if !current.alive() {
			return fmt.Errorf("%s: %w", m.Name, provider.ErrNotRunning)
		}
		container = p.container(m, current)
		return nil
	})
	return container, err
}

// Logs implements provider.LogReader.
func (s *Supervisor) Logs(ctx context.Context, ref provider.ContainerRef, opts provider.LogOptions, w io.Writer) error {
	var path string
	var ended chan struct{}
	var hadLog bool
	err := s.withMember(ref, func(p *pod, m Member) error {
		r, err := p.loggedRun(m, opts.Previous)
		if err != nil {
			return err
		}
		path = s.logPath(p.Pod, m.Name, r.Attempt)
		hadLog = r.ended() && !r.StartedAt.IsZero() && r.Exit.Reason != "StartError"
		if opts.Follow = opts.Follow && r.alive(); opts.Follow {
			id := p.container(m, r).ID
			if p.runEnded[id] == nil {
				p.runEnded[id] = make(chan struct{})
			}
			ended = p.runEnded[id]
		}
		return nil
	})
	if err != nil {
		return err
	}
	err = s.followers.Read(ctx, path, opts, ended, w)
	if hadLog && errors.Is(err, provider.ErrNotFound) {
		return provider.ErrLogRemoved
	}
	return err
}

// loggedRun picks the run as the status shows it: while a container waits to
// restart, its last run is both the current and the previous one.
func (p *pod) loggedRun(m Member, previous bool) (*run, error) {
	current := p.current(m.Name)
	switch {
	case !previous && current == nil:
		return nil, provider.ErrNotStarted
	case !previous || p.awaitsRestart(m):
		return current, nil
	case current == nil || p.Containers[m.Name].Previous == nil:
		return nil, fmt.Errorf("previous run of container %q: %w", m.Name, provider.ErrNotFound)
	default:
		return p.Containers[m.Name].Previous, nil
	}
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
	return s.keeper.Attach(ctx, container.ID, streams)
}

// Dial implements provider.Dialer.
func (s *Supervisor) Dial(ctx context.Context, uid types.UID, port int32) (io.ReadWriteCloser, error) {
	p := s.find(uid)
	if p == nil {
		return nil, fmt.Errorf("pod %s: %w", uid, provider.ErrNotFound)
	}
	p.mu.Lock()
	spec, up := p.Pod, p.Sandbox.Started && !p.Sandbox.Stopped
	p.mu.Unlock()
	if !up {
		return nil, fmt.Errorf("pod %s has no network: %w", describe(spec), provider.ErrNotRunning)
	}
	return s.runtime.Dial(ctx, spec, port)
}
