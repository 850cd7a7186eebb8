package supervisor

import (
	"context"
	"fmt"
	"io"
	"strings"
	"time"

	"k8s.io/apimachinery/pkg/util/sets"

	"github.com/vkubelet/vkubelet/provider"
	"github.com/vkubelet/vkubelet/provider/supervisor/probe"
)

// target is what a container's probes and hooks act on.
func (p *pod) target(m Member, r *run) probe.Target {
	container := p.container(m, r)
	target := probe.Target{
		Container: m.Container,
		Exec: func(ctx context.Context, command []string, output io.Writer) error {
			return p.runtime.Exec(ctx, container, command, provider.Streams{Stdout: output, Stderr: output})
		},
	}
	if len(p.Sandbox.IPs) > 0 {
		target.IP = p.Sandbox.IPs[0]
	}
	return target
}

// A hook's output may hold secrets, so events say no more than that it failed.

func (p *pod) postStart(m Member) work {
	current := p.current(m.Name)
	target := p.target(m, current)
	return func(ctx context.Context) (func(), error) {
		err := target.RunHook(ctx, m.postStart())
		if ctx.Err() != nil {
			return nil, ctx.Err()
		}
		return func() {
			if err == nil {
				current.PostStartDone = true
				return
			}
			current.Fault = faultPostStart
			p.log.Warn("postStart hook failed", "container", m.Name, "error", err)
			p.warn(m.Name, "FailedPostStartHook", "PostStartHook failed")
		}, nil
	}
}

func (p *pod) preStop(m Member) work {
	current := p.current(m.Name)
	target := p.target(m, current)
	return func(ctx context.Context) (func(), error) {
		err := target.RunHook(ctx, m.preStop())
		if ctx.Err() != nil {
			return nil, ctx.Err()
		}
		return func() {
			current.Stopping.PreStopDone = true
			if err != nil {
				p.log.Warn("preStop hook failed", "container", m.Name, "error", err)
				p.warn(m.Name, "FailedPreStopHook", "PreStopHook failed")
			}
		}, nil
	}
}

// runProbes makes the wanted probes the only ones that run.
func (p *pod) runProbes(wanted []probeKey) {
	keep := sets.New(wanted...)
	for key, stop := range p.probes {
		if !keep.Has(key) {
			stop()
			delete(p.probes, key)
		}
	}
	for _, key := range wanted {
		if p.probes[key] == nil {
			p.probes[key] = p.startProbe(key)
		}
	}
}

func (p *pod) startProbe(key probeKey) context.CancelFunc {
	m, _ := findMember(p.Pod, key.container)
	current := p.current(key.container)
	ctx, stop := context.WithCancel(p.life)
	probe.Watch{
		Kind:      key.kind,
		Target:    p.target(m, current),
		StartedAt: time.Now().Add(-p.age(current)),
		Passing:   key.kind == probe.Liveness || key.kind == probe.Readiness && current.Ready,
		Report: func(report probe.Report) {
			p.mu.Lock()
			defer p.mu.Unlock()
			if ctx.Err() == nil {
				p.noteProbe(key, current, report)
			}
		},
	}.Start(ctx)
	return stop
}

func (p *pod) noteProbe(key probeKey, r *run, report probe.Report) {
	if report.Problem != "" {
		p.warn(key.container, "Unhealthy", fmt.Sprintf("%s probe %s", key.kind, strings.TrimSpace(report.Problem)))
	}
	if report.Warning != "" {
		p.warn(key.container, "ProbeWarning", fmt.Sprintf("%s probe warning: %s", key.kind, strings.TrimSpace(report.Warning)))
	}
	switch {
	case !report.Decided:
		return
	case key.kind == probe.Readiness:
		r.Ready = report.Passing
	case report.Passing:
		r.StartupPassed = true
	case key.kind == probe.Startup:
		r.Fault = faultStartup
	default:
		r.Fault = faultLiveness
	}
	p.unsaved = true
	p.requestStep()
}
