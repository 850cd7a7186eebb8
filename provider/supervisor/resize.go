package supervisor

import (
	"context"
	"fmt"
	"slices"

	v1 "k8s.io/api/core/v1"
)

// resized reports whether the spec asks for another amount of a resource than the run has.
func resized(ctr PodContainer, r *containerRun, name v1.ResourceName) bool {
	return !ctr.Resources.Requests[name].Equal(r.Resources.Requests[name]) || !ctr.Resources.Limits[name].Equal(r.Resources.Limits[name])
}

// planResize brings a live container to the resources of its spec, and reports
// whether that takes a restart.
func (p *planner) planResize(ctr PodContainer, current *containerRun) bool {
	if !resized(ctr, current, v1.ResourceCPU) && !resized(ctr, current, v1.ResourceMemory) {
		if state, tried := p.operations[opKey{opResize, ctr.Name}]; tried && !state.running {
			p.do(forgetOp{opKey{opResize, ctr.Name}})
		}
		return false
	}
	if !slices.ContainsFunc(ctr.ResizePolicy, func(policy v1.ContainerResizePolicy) bool {
		return policy.RestartPolicy == v1.RestartContainer && resized(ctr, current, policy.ResourceName)
	}) {
		p.want(opResize, ctr.Name)
		return false
	}
	p.do(beginStop{
		container: ctr.Name,
		progress:  stopProgress{By: p.now.Add(gracePeriod(p.checkpoint.Pod)), Restart: true},
		message:   fmt.Sprintf("Container %s resize requires restart", ctr.Name),
	})
	return true
}

func (p *planner) resizeError() string {
	for _, ctr := range p.containers {
		if state := p.operations[opKey{opResize, ctr.Name}]; state.failures > 0 && p.checkpoint.current(ctr.Name).alive() {
			return state.message
		}
	}
	return ""
}

func (w *podWorker) resize(ctr PodContainer) opFunc {
	current := w.checkpoint.current(ctr.Name)
	container := w.container(ctr, current)
	return func(ctx context.Context) (func(), error) {
		if err := w.runtime.Resize(ctx, container); err != nil {
			return nil, err
		}
		return func() { current.Resources = ctr.Resources }, nil
	}
}
