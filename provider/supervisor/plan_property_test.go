package supervisor

import (
	"encoding/json"
	"flag"
	"fmt"
	"testing"
	"time"

	v1 "k8s.io/api/core/v1"
	"pgregory.net/rapid"
)

func drawSpec(t *rapid.T) v1.PodSpec {
	container := func(name string) v1.Container {
		c := v1.Container{Name: name, Image: "one", Lifecycle: &v1.Lifecycle{}}
		if rapid.Bool().Draw(t, "postStart") {
			c.Lifecycle.PostStart = sleepHook()
		}
		if rapid.Bool().Draw(t, "preStop") {
			c.Lifecycle.PreStop = sleepHook()
		}
		return c
	}
	policies := []v1.RestartPolicy{v1.RestartPolicyAlways, v1.RestartPolicyOnFailure, v1.RestartPolicyNever}
	spec := v1.PodSpec{RestartPolicy: rapid.SampledFrom(policies).Draw(t, "policy")}
	for i := range rapid.IntRange(0, 3).Draw(t, "inits") {
		c := container(fmt.Sprint("init", i))
		if rapid.Bool().Draw(t, "sidecar") {
			c.RestartPolicy = new(v1.ContainerRestartPolicyAlways)
		} else {
			c.Lifecycle = nil
		}
		spec.InitContainers = append(spec.InitContainers, c)
	}
	for i := range rapid.IntRange(1, 3).Draw(t, "mains") {
		spec.Containers = append(spec.Containers, container(fmt.Sprint("main", i)))
	}
	return spec
}

// restartAgent keeps only what is on disk.
func (w *world) restartAgent(t *rapid.T) {
	data, err := json.Marshal(w.record)
	if err != nil {
		t.Fatal(err)
	}
	w.record = &record{}
	if err := json.Unmarshal(data, w.record); err != nil {
		t.Fatal(err)
	}
	clear(w.jobs)
}

func (w *world) checkInvariants(t *rapid.T) {
	for _, m := range Members(w.Pod) {
		current := w.current(m.Name)
		if current == nil {
			continue
		}
		if m.restartPolicy(w.Pod) == v1.RestartPolicyNever && current.Attempt > 0 {
			t.Fatalf("%s ran twice under restartPolicy Never", m.Name)
		}
		if previous := w.Containers[m.Name].Previous; previous.alive() {
			t.Fatalf("%s has two live runs", m.Name)
		}
		if w.status.Finished() && (current.alive() || !current.Removed) {
			t.Fatalf("the pod is %s while %s is not gone", w.status.Phase, m.Name)
		}
		for _, init := range Members(w.Pod) {
			if m.role == roleMain && init.role == roleInit && !w.current(init.Name).succeeded() {
				t.Fatalf("%s ran before %s had succeeded", m.Name, init.Name)
			}
		}
	}
}

func TestPlanUnderAnyOrderOfEvents(t *testing.T) {
	if seed := flag.Lookup("rapid.seed"); seed.Value.String() == "0" {
		if err := seed.Value.Set("1"); err != nil {
			t.Fatal(err)
		}
	}
	rapid.Check(t, func(t *rapid.T) {
		w := newWorld(drawSpec(t))
		someone := func(t *rapid.T) string { return rapid.SampledFrom(Members(w.Pod)).Draw(t, "container").Name }
		var final v1.PodPhase
		t.Repeat(map[string]func(*rapid.T){
			"a job completes": func(t *rapid.T) {
				if jobs := w.inFlight(); len(jobs) > 0 {
					w.complete(rapid.SampledFrom(jobs).Draw(t, "job"))
				}
			},
			"all jobs complete":     func(*rapid.T) { w.settle() },
			"a container exits":     func(t *rapid.T) { w.end(someone(t), rapid.Int32Range(0, 1).Draw(t, "code")) },
			"a container goes deaf": func(t *rapid.T) { w.deaf[someone(t)] = true },
			"a probe fails": func(t *rapid.T) {
				if current := w.current(someone(t)); current.started() {
					current.Fault = faultLiveness
				}
			},
			"time passes":        func(t *rapid.T) { w.now = w.now.Add(time.Duration(rapid.IntRange(1, 40).Draw(t, "s")) * time.Second) },
			"the agent restarts": w.restartAgent,
			"": func(t *rapid.T) {
				w.decide()
				w.checkInvariants(t)
				if final != "" && w.status.Phase != final {
					t.Fatalf("phase went from %s to %s", final, w.status.Phase)
				}
				if w.status.Finished() {
					final = w.status.Phase
				}
			},
		})

		// From any state, a stop finishes by timers alone within its grace and the two extra seconds.
		deadline := w.now.Add(30*time.Second + shortestGrace)
		w.stop(30 * time.Second)
		for !w.status.Finished() {
			if w.wakeAt.IsZero() || w.wakeAt.After(deadline) {
				t.Fatalf("the pod is stuck: it next wakes at %v, and had until %v", w.wakeAt, deadline)
			}
			w.pass(w.wakeAt.Sub(w.now))
		}
		w.checkInvariants(t)
	})
}
