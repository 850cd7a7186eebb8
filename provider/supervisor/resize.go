package supervisor

import (
	"context"
	"fmt"
	"slices"

	v1 "k8s.io/api/core/v1"
)

// resized reports whether the spec asks for another amount of a resource than the run has.
func resized(m Member, r *run, name v1.ResourceName) bool {
	return !m.Resources.Requests[name].Equal(r.Resources.Requests[name]) || !m.Resources.Limits[name].Equal(r.Resources.Limits[name])
}

// planResize brings a live container to the resources of its spec, and reports
// whether that takes a restart.
func (p *planner) planResize(m Member, current *run) bool {
	if !resized(m, current, v1.ResourceCPU) && !resized(m, current, v1.ResourceMemory) {
		if state, tried := p.jobs[job{jobResize, m.Name}]; tried && !state.running {
			p.do(forgetJob{job{jobResize, m.Name}})
		}
		return false
	}
	if !slices.ContainsFunc(m.ResizePolicy, func(policy v1.ContainerResizePolicy) bool {
		return policy.RestartPolicy == v1.RestartContainer && resized(m, current, policy.ResourceName)
	}) {
		p.want(jobResize, m.Name)
		return false
	}
	p.do(beginStop{
		container: m.Name,
		stopping:  stopping{By: p.now.Add(gracePeriod(p.Pod)), Restart: true},
		message:   fmt.Sprintf("Container %s resize requires restart", m.Name),
	})
	return true
}

func (p *planner) resizeError() string {
	for _, m := range p.members {
		if state := p.jobs[job{jobResize, m.Name}]; state.failures > 0 && p.current(m.Name).alive() {
			return state.message
		}
	}
	return ""
}

func (p *pod) resize(m Member) work {
	current := p.current(m.Name)
	container := p.container(m, current)
	return func(ctx context.Context) (func(), error) {
		if err := p.runtime.Resize(ctx, container); err != nil {
			return nil, err
		}
		return func() { current.Resources = m.Resources }, nil
	}
}
