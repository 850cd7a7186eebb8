package slurm

import (
	"context"
	"errors"
	"fmt"
	"io"
	"slices"
	"time"

	v1 "k8s.io/api/core/v1"
	"k8s.io/apimachinery/pkg/types"

	"github.com/vkubelet/vkubelet/provider"
	"github.com/vkubelet/vkubelet/provider/podspec"
	"github.com/vkubelet/vkubelet/provider/slurm/exports"
	"github.com/vkubelet/vkubelet/provider/slurm/link"
)

const (
	// reconnectTimeout is how long a stream waits for a running job's link, as after a restart of the agent.
	reconnectTimeout = 15 * time.Second
	// recheckPeriod is how often a stream that waits looks again.
	recheckPeriod = 200 * time.Millisecond
	// limitWarningPeriod leaves a busy pod the allowance for its other events.
	limitWarningPeriod = 10 * time.Minute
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

// DialPod implements provider.ServiceDialer.
func (p *slurmProvider) DialPod(ctx context.Context, uid types.UID, port int32) (io.ReadWriteCloser, error) {
	job, err := p.linkToPod(ctx, uid)
	if err != nil {
		return nil, err
	}
	conn, err := job.DialPod(ctx, uid, port)
	if errors.Is(err, link.ErrTooManyConnections) {
		p.mu.Lock()
		defer p.mu.Unlock()
		if j := p.jobs[uid]; j != nil && time.Since(j.limitWarnedAt) > limitWarningPeriod {
			j.limitWarnedAt = time.Now()
			p.event(j, provider.Event{Warning: true, Reason: exports.ReasonLimit, Message: "A connection from a Service was reset: " + err.Error()})
		}
	}
	return conn, err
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
