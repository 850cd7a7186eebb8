package supervisor

import (
	"testing"

	v1 "k8s.io/api/core/v1"

	"github.com/vkubelet/vkubelet/provider"
)

func TestInterruptedWorkIsNoSuccess(t *testing.T) {
	once := named("main")
	once[0].RestartPolicy = new(v1.ContainerRestartPolicyNever)
	never := v1.PodSpec{RestartPolicy: v1.RestartPolicyNever, InitContainers: []v1.Container{sidecar("side")}, Containers: named("main")}
	for name, c := range map[string]struct {
		spec            v1.PodSpec
		mainDone, fails bool
	}{
		"the pod's policy is Never":       {spec: never, fails: true},
		"the container's policy is Never": {spec: v1.PodSpec{RestartPolicy: v1.RestartPolicyAlways, Containers: once}, fails: true},
		"only a sidecar is left":          {spec: never, mainDone: true},
		"the container comes back":        {spec: v1.PodSpec{RestartPolicy: v1.RestartPolicyOnFailure, Containers: named("main")}},
	} {
		for reason, interrupt := range map[string]func(*podWorker){
			reasonSandboxChanged:    func(p *podWorker) { p.checkpoint.Sandbox.Outdated = true },
			provider.ReasonShutdown: func(p *podWorker) { p.suspendBy = p.checkpoint.now() },
		} {
			w := newWorld(c.spec)
			w.settle()
			if c.mainDone {
				w.end("main", 0)
			}
			p := &podWorker{supervisor: &Supervisor{}, checkpoint: w.podCheckpoint}
			p.checkpoint.setClock()
			interrupt(p)
			p.failIfInterrupted()
			if failed := p.checkpoint.Failure != nil && p.checkpoint.Failure.Reason == reason; failed != c.fails || p.checkpoint.terminating() != c.fails {
				t.Errorf("%s, %s: the verdict is %+v, and ending is %t", reason, name, p.checkpoint.Failure, p.checkpoint.terminating())
			}
		}
	}
}

func TestNoProbeRunsWithoutAnAddress(t *testing.T) {
	containers := named("main")
	containers[0].LivenessProbe = &v1.Probe{}
	w := newWorld(v1.PodSpec{Containers: containers})
	w.settle()
	w.held[opKey{kind: opStartSandbox}] = true
	for _, started := range []bool{true, false} {
		w.Sandbox.Started = started
		w.settle()
		if probes := plan(w.input(), w.now).probes; len(probes) > 0 != started {
			t.Errorf("with the sandbox started %t, the probes are %v", started, probes)
		}
	}
}
