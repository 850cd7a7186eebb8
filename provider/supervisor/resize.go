package supervisor

import (
	"context"
	"fmt"
	"slices"

	v1 "k8s.io/api/core/v1"
)

// resized reports whether the spec asks for another amount of a resource than the run has.
func resized(m Member, r *containerRun, name v1.ResourceName) bool {
	return !m.Resources.Requests[name].Equal(r.Resources.Requests[name]) || !m.Resources.Limits[name].Equal(r.Resources.Limits[name])
}

// planResize brings a live container to the resources of its spec, and reports
// whether that takes a restart.
func (p *planner) planResize(m Member, current *containerRun) bool {
	if !resized(m, current, v1.ResourceCPU) && !resized(m, current, v1.ResourceMemory) {
		if state, tried := p.operations[opKey{opResize, m.Name}]; tried && !state.running {
			p.do(forgetOp{opKey{opResize, m.Name}})
		}
		return false
	}
	if !slices.ContainsFunc(m.ResizePolicy, func(policy v1.ContainerResizePolicy) bool {
		return policy.RestartPolicy == v1.RestartContainer && resized(m, current, policy.ResourceName)
	}) {
		p.want(opResize, m.Name)
		return false
	}
	p.do(beginStop{
		container: m.Name,
		progress:  stopProgress{By: p.now.Add(gracePeriod(p.checkpoint.Pod)), Restart: true},
		message:   fmt.Sprintf("Container %s resize requires restart", m.Name),
	})
	return true
}

func (p *planner) resizeError() string {
	for _, m := range p.members {
		if state := p.operations[opKey{opResize, m.Name}]; state.failures > 0 && p.checkpoint.current(m.Name).alive() {
			return state.message
		}
	}
	return ""
}

func (w *podWorker) resize(m Member) opFunc {
	current := w.checkpoint.current(m.Name)
	container := w.container(m, current)
	return func(ctx context.Context) (func(), error) {
		if err := w.runtime.Resize(ctx, container); err != nil {
			return nil, err
		}
		return func() { current.Resources = m.Resources }, nil
	}
}
