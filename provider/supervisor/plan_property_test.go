package supervisor

import (
	"cmp"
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
		if rapid.IntRange(0, 3).Draw(t, "startupProbe") == 3 {
			c.StartupProbe = &v1.Probe{}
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
			c.Lifecycle, c.StartupProbe = nil, nil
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
	data, err := json.Marshal(w.podCheckpoint)
	if err != nil {
		t.Fatal(err)
	}
	w.podCheckpoint = &podCheckpoint{}
	if err := json.Unmarshal(data, w.podCheckpoint); err != nil {
		t.Fatal(err)
	}
	clear(w.operations)
	w.suspendBy = time.Time{}
}

func (w *world) checkInvariants(t *rapid.T) {
	for _, ctr := range PodContainers(w.Pod) {
		current := w.current(ctr.Name)
		if current == nil {
			continue
		}
		if ctr.restartPolicy(w.Pod) == v1.RestartPolicyNever && current.Attempt > 0 {
			t.Fatalf("%s ran twice under restartPolicy Never", ctr.Name)
		}
		if previous := w.Containers[ctr.Name].Previous; previous.alive() {
			t.Fatalf("%s has two live runs", ctr.Name)
		}
		if w.status.Finished() && (current.alive() || !current.Removed) {
			t.Fatalf("the pod is %s while %s is not gone", w.status.Phase, ctr.Name)
		}
		for _, init := range PodContainers(w.Pod) {
			if ctr.role == roleMain && init.role == roleInit && current.Generation == w.Sandbox.Generation && !w.current(init.Name).succeeded() {
				t.Fatalf("%s ran before %s had succeeded", ctr.Name, init.Name)
			}
		}
	}
}

// checkProgress holds for a pod that waits for no job, timer or probe: nothing may be left to do.
func (w *world) checkProgress(t *rapid.T) {
	if !w.wakeAt.IsZero() && !w.wakeAt.After(w.now) {
		t.Fatalf("it wakes at %v, which has passed", w.wakeAt)
	}
	if w.Finished || len(w.inFlight()) > 0 {
		return
	}
	// Until the time that it asked for, nothing becomes due.
	quietUntil := w.now.Add(24 * time.Hour)
	if !w.wakeAt.IsZero() {
		quietUntil = w.wakeAt.Add(-time.Nanosecond)
	}
	if actions := plan(w.input(), quietUntil).actions; len(actions) > 0 {
		t.Fatalf("it wakes at %v, but has %+v to do before", w.wakeAt, actions)
	}
	if w.wakeAt.IsZero() && w.suspendBy.IsZero() && (w.terminating() || !w.anyAlive()) {
		t.Fatal("the pod is not finished, and nothing will move it on")
	}
}

// fail ends a job as pod.failOperation does, but on the world's clock.
func (w *world) fail(j opKey, reason string) {
	tried := w.operations[j]
	if tried.cancelled || j.kind == opPreStop {
		w.complete(j)
		return
	}
	if j.kind == opPostStart {
		delete(w.operations, j)
		w.current(j.container).Fault = faultPostStart
		return
	}
	if j.kind != opStart {
		reason = ""
	}
	w.operations[j] = opState{image: tried.image, failures: 1, reason: reason, failedAt: w.now, retryAt: w.now.Add(maxRetryDelay)}
}

// reboot ends every container with its sandbox, as the next agent finds them.
func (w *world) reboot(t *rapid.T) {
	w.restartAgent(t)
	for name := range w.Containers {
		w.end(name, 137)
	}
	if !w.terminating() {
		w.Sandbox = sandboxCheckpoint{Generation: w.Sandbox.Generation + 1}
	}
}

// witness remembers what was seen of a pod, for the rules that span time.
type witness struct {
	phase    v1.PodPhase
	attempts map[string]int32
}

func (seen *witness) check(t *rapid.T, w *world) {
	rank := map[v1.PodPhase]int{v1.PodPending: 1, v1.PodRunning: 2, v1.PodSucceeded: 3, v1.PodFailed: 3}
	if now := w.status.Phase; now != seen.phase && rank[now] <= rank[seen.phase] {
		t.Fatalf("phase went from %s to %s", seen.phase, now)
	}
	seen.phase = w.status.Phase
	containers := PodContainers(w.Pod)
	for i, ctr := range containers {
		current := w.current(ctr.Name)
		if current == nil {
			continue
		}
		last, ran := seen.attempts[ctr.Name]
		seen.attempts[ctr.Name] = current.Attempt
		if ran && current.Attempt == last {
			continue
		}
		if current.Attempt < last {
			t.Fatalf("%s went from attempt %d to %d", ctr.Name, last, current.Attempt)
		}
		for _, earlier := range containers[:i] {
			before := w.current(earlier.Name)
			if earlier.role == roleSidecar && before == nil || earlier.role == roleInit && !before.succeeded() {
				t.Fatalf("%s started before %s", ctr.Name, earlier.Name)
			}
		}
	}
}

func anyOrderOfEvents(t *rapid.T) {
	w := newWorld(drawSpec(t))
	someone := func(t *rapid.T) PodContainer { return rapid.SampledFrom(PodContainers(w.Pod)).Draw(t, "container") }
	seconds := func(t *rapid.T, most int) time.Duration {
		return time.Duration(rapid.IntRange(0, most).Draw(t, "s")) * time.Second
	}
	aJob := func(do func(opKey)) func(*rapid.T) {
		return func(t *rapid.T) {
			if operations := w.inFlight(); len(operations) > 0 {
				do(rapid.SampledFrom(operations).Draw(t, "job"))
			}
		}
	}
	// What ends a pod is rare, or few would get far.
	rarely := func(do func(*rapid.T)) func(*rapid.T) {
		return func(t *rapid.T) {
			if rapid.IntRange(0, 5).Draw(t, "chance") == 5 {
				do(t)
			}
		}
	}
	seen := witness{attempts: map[string]int32{}}
	t.Repeat(map[string]func(*rapid.T){
		"a job completes":       aJob(w.complete),
		"a job fails":           aJob(func(j opKey) { w.fail(j, "CreateContainerError") }),
		"a pull fails":          aJob(func(j opKey) { w.fail(j, ReasonImagePull) }),
		"all jobs complete":     func(*rapid.T) { w.settle() },
		"a container exits":     func(t *rapid.T) { w.end(someone(t).Name, rapid.Int32Range(0, 1).Draw(t, "code")) },
		"a container goes deaf": func(t *rapid.T) { w.deaf[someone(t).Name] = true },
		"an init container succeeds": func(*rapid.T) {
			for _, ctr := range PodContainers(w.Pod) {
				if ctr.role == roleInit {
					w.end(ctr.Name, 0)
				}
			}
			w.settle()
		},
		"a startup probe passes": func(t *rapid.T) {
			if current := w.current(someone(t).Name); current.alive() && current.PostStartDone {
				current.StartupPassed = true
			}
		},
		"a probe fails": func(t *rapid.T) {
			if current := w.current(someone(t).Name); current.started() {
				current.Fault = faultLiveness
			} else if current.alive() && current.PostStartDone {
				current.Fault = faultStartup
			}
		},
		"an image changes": func(t *rapid.T) {
			// The kubelet restarts for a new image even under Never.
			if ctr := someone(t); ctr.restartPolicy(w.Pod) != v1.RestartPolicyNever {
				ctr.Image += "+"
			}
		},
		"time passes":            func(t *rapid.T) { w.now = w.now.Add(seconds(t, 40)) },
		"the agent restarts":     w.restartAgent,
		"the host reboots":       rarely(w.reboot),
		"the host shuts down":    rarely(func(t *rapid.T) { w.suspendBy = cmp.Or(w.suspendBy, w.now.Add(seconds(t, 30))) }),
		"the addresses are lost": rarely(func(*rapid.T) { w.Sandbox.Outdated = w.Sandbox.Started && !w.terminating() }),
		"the pod is deleted": rarely(func(t *rapid.T) {
			beginTermination{w.now.Add(seconds(t, 30))}.apply(&podWorker{checkpoint: w.podCheckpoint})
		}),
		"": func(t *rapid.T) {
			w.decide()
			w.checkInvariants(t)
			w.checkProgress(t)
			seen.check(t, w)
		},
	})

	// From any state, a stop finishes by timers alone: within its grace, the two
	// extra seconds, and the back-off of a job that has failed.
	deadline := w.now.Add(30*time.Second + minGracePeriod)
	for _, state := range w.operations {
		if state.failures > 0 {
			deadline = w.now.Add(30*time.Second + minGracePeriod + maxRetryDelay)
		}
	}
	w.stop(30 * time.Second)
	for !w.status.Finished() {
		if w.wakeAt.IsZero() || w.wakeAt.After(deadline) {
			t.Fatalf("the pod is stuck: it next wakes at %v, and had until %v", w.wakeAt, deadline)
		}
		w.pass(w.wakeAt.Sub(w.now))
	}
	w.checkInvariants(t)
	seen.check(t, w)
}

func TestPlanUnderAnyOrderOfEvents(t *testing.T) {
	if seed := flag.Lookup("rapid.seed"); seed.Value.String() == "0" {
		if err := seed.Value.Set("1"); err != nil {
			t.Fatal(err)
		}
	}
	rapid.Check(t, anyOrderOfEvents)
}
