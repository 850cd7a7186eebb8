package supervisor

import (
	"fmt"
	"slices"
	"testing"
	"time"

	"github.com/google/go-cmp/cmp"
	v1 "k8s.io/api/core/v1"
	"k8s.io/apimachinery/pkg/api/resource"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/utils/ptr"

	"github.com/vkubelet/vkubelet/provider"
)

// world plays the runtime and the clock around plan.
type world struct {
	planInput
	*podCheckpoint
	now    time.Time
	status provider.Status
	wakeAt time.Time
	// story is what happened to containers, in order.
	story []string
	// held jobs stay in flight until they are let go or cancelled.
	held map[opKey]bool
	// deaf containers ignore the stop signal.
	deaf map[string]bool
}

func newWorld(spec v1.PodSpec) *world {
	pod := &v1.Pod{ObjectMeta: metav1.ObjectMeta{Namespace: "ns", Name: "pod", UID: "uid"}, Spec: spec}
	return &world{
		podCheckpoint: newCheckpoint(pod),
		planInput:     planInput{operations: map[opKey]opState{}, scheme: "test"},
		now:           time.Unix(1e9, 0), held: map[opKey]bool{}, deaf: map[string]bool{},
	}
}

func (w *world) input() planInput {
	in := w.planInput
	in.checkpoint = w.podCheckpoint
	return in
}

// decide applies decisions until plan is at rest, and completes no job.
func (w *world) decide() {
	p := &podWorker{supervisor: &Supervisor{observer: noObserver{}}, checkpoint: w.podCheckpoint, operations: w.operations}
	for range 20 {
		d := plan(w.input(), w.now)
		w.status, w.wakeAt = d.status, d.wakeAt
		if len(d.actions) == 0 {
			return
		}
		for _, a := range d.actions {
			if start, ok := a.(startOp); ok {
				ctr, _ := findContainer(w.Pod, start.container)
				w.operations[start.opKey] = opState{running: true, cancel: func() {}, image: ptr.Deref(ctr.Container, v1.Container{}).Image}
			} else {
				a.apply(p)
			}
		}
	}
	panic("plan does not come to rest")
}

func (w *world) inFlight() []opKey {
	var operations []opKey
	for j, state := range w.operations {
		if state.running && (state.cancelled || !w.held[j]) {
			operations = append(operations, j)
		}
	}
	slices.SortFunc(operations, func(a, b opKey) int {
		return slices.Compare([]string{a.container, string(a.kind)}, []string{b.container, string(b.kind)})
	})
	return operations
}

func (w *world) settle() {
	for w.decide(); len(w.inFlight()) > 0; w.decide() {
		w.complete(w.inFlight()[0])
	}
}

func (w *world) complete(j opKey) {
	cancelled := w.operations[j].cancelled
	delete(w.operations, j)
	if cancelled {
		return
	}
	current := w.current(j.container)
	switch j.kind {
	case opMount:
		w.Sandbox.Mounted = true
	case opStartSandbox:
		w.Sandbox.Started = true
	case opStopSandbox:
		w.Sandbox.Stopped = true
	case opResetSandbox:
		(&podWorker{supervisor: &Supervisor{}, checkpoint: w.podCheckpoint}).renewSandbox(true)
		w.tell("reset", "sandbox")
	case opStart:
		ctr, _ := findContainer(w.Pod, j.container)
		next := w.nextRun(ctr, 5*time.Minute)
		next.StartedAt, next.Since = w.now, w.now
		w.Containers[j.container] = &containerHistory{Current: next, Previous: current}
		w.tell("start", j.container)
	case opPostStart:
		current.PostStartDone = true
	case opResize:
		ctr, _ := findContainer(w.Pod, j.container)
		current.Resources = ctr.Resources
		w.tell("resize", j.container)
	case opPreStop:
		current.Stopping.PreStopDone = true
		w.tell("preStop", j.container)
	case opSignal:
		current.Stopping.SignalledAt = w.now
		w.tell("term", j.container)
		if !w.deaf[j.container] {
			w.end(j.container, 0)
		}
	case opKill:
		current.Stopping.Killed = true
		w.tell("kill", j.container)
		w.end(j.container, 137)
	case opRemove:
		current.Removed = true
	}
}

func (w *world) tell(what, container string) { w.story = append(w.story, what+" "+container) }

func (w *world) end(container string, code int32) {
	if current := w.current(container); current.alive() {
		current.Exit, current.EndedAt = &v1.ContainerStateTerminated{ExitCode: code}, w.now
	}
}

func (w *world) exit(container string, code int32) {
	w.end(container, code)
	w.settle()
}

func (w *world) pass(d time.Duration) {
	w.now = w.now.Add(d)
	w.settle()
}

func (w *world) stop(grace time.Duration) {
	beginTermination{w.now.Add(grace)}.apply(&podWorker{checkpoint: w.podCheckpoint})
	w.settle()
}

// expect checks the phase, and what has happened since it was last called.
func (w *world) expect(t *testing.T, phase v1.PodPhase, story ...string) {
	t.Helper()
	if diff := cmp.Diff(story, w.story); diff != "" {
		t.Fatalf("story (-want +got):\n%s", diff)
	}
	if w.status.Phase != phase {
		t.Fatalf("phase is %s, want %s", w.status.Phase, phase)
	}
	w.story = nil
}

func named(names ...string) []v1.Container {
	var containers []v1.Container
	for _, name := range names {
		containers = append(containers, v1.Container{Name: name, Image: "one"})
	}
	return containers
}

func sidecar(name string) v1.Container {
	return v1.Container{Name: name, Image: "one", RestartPolicy: new(v1.ContainerRestartPolicyAlways)}
}

func sleepHook() *v1.LifecycleHandler { return &v1.LifecycleHandler{Sleep: &v1.SleepAction{}} }

func TestInitContainersAndSidecarsRunInOrder(t *testing.T) {
	probed := sidecar("proxy")
	probed.StartupProbe = &v1.Probe{}
	w := newWorld(v1.PodSpec{
		RestartPolicy:  v1.RestartPolicyNever,
		InitContainers: []v1.Container{named("first")[0], probed, sidecar("shipper"), named("last")[0]},
		Containers:     named("a", "b"),
	})
	w.settle()
	w.expect(t, v1.PodPending, "start first")
	w.exit("first", 0)
	w.expect(t, v1.PodPending, "start proxy")
	w.current("proxy").StartupPassed = true
	w.settle()
	w.expect(t, v1.PodPending, "start shipper", "start last")
	w.exit("last", 0)
	w.expect(t, v1.PodRunning, "start a", "start b")
	w.exit("proxy", 1)
	w.expect(t, v1.PodRunning, "start proxy")
	w.exit("a", 0)
	w.expect(t, v1.PodRunning)
	w.exit("b", 0)
	w.expect(t, v1.PodSucceeded, "term shipper", "term proxy")
}

func TestFailedInitContainerFailsANeverPod(t *testing.T) {
	w := newWorld(v1.PodSpec{
		RestartPolicy: v1.RestartPolicyNever, InitContainers: append([]v1.Container{sidecar("side")}, named("init")...),
		Containers: named("main"),
	})
	w.settle()
	w.exit("init", 3)
	w.expect(t, v1.PodFailed, "start side", "start init", "term side")
	if waiting := w.status.Containers[0].State.Waiting; waiting == nil || waiting.Reason != "PodInitializing" {
		t.Errorf("main is %+v, want waiting for PodInitializing", w.status.Containers[0].State)
	}
}

func TestRestartPolicies(t *testing.T) {
	retry42 := named("main")
	retry42[0].RestartPolicy = new(v1.ContainerRestartPolicyNever)
	retry42[0].RestartPolicyRules = []v1.ContainerRestartRule{{
		Action:    v1.ContainerRestartRuleActionRestart,
		ExitCodes: &v1.ContainerRestartRuleOnExitCodes{Operator: v1.ContainerRestartRuleOnExitCodesOpIn, Values: []int32{42}},
	}}
	for _, c := range []struct {
		policy     v1.RestartPolicy
		containers []v1.Container
		code       int32
		want       v1.PodPhase
	}{
		{v1.RestartPolicyAlways, named("main"), 0, v1.PodRunning},
		{v1.RestartPolicyAlways, named("main"), 1, v1.PodRunning},
		{v1.RestartPolicyOnFailure, named("main"), 0, v1.PodSucceeded},
		{v1.RestartPolicyOnFailure, named("main"), 1, v1.PodRunning},
		{v1.RestartPolicyNever, named("main"), 0, v1.PodSucceeded},
		{v1.RestartPolicyNever, named("main"), 1, v1.PodFailed},
		{v1.RestartPolicyAlways, retry42, 42, v1.PodRunning},
		{v1.RestartPolicyAlways, retry42, 1, v1.PodFailed},
	} {
		t.Run(fmt.Sprint(c.policy, " exit ", c.code), func(t *testing.T) {
			w := newWorld(v1.PodSpec{RestartPolicy: c.policy, Containers: c.containers})
			w.settle()
			w.exit("main", c.code)
			story := []string{"start main"}
			if c.want == v1.PodRunning {
				story = append(story, "start main")
			}
			w.expect(t, c.want, story...)
		})
	}
}

func TestBackOffDoublesToItsCapAndIsForgiven(t *testing.T) {
	w := newWorld(v1.PodSpec{RestartPolicy: v1.RestartPolicyAlways, Containers: named("main")})
	w.settle()
	crash := func() int {
		began := w.now
		w.exit("main", 1)
		if !w.current("main").alive() {
			if reason := w.status.Containers[0].State.Waiting.Reason; reason != "CrashLoopBackOff" {
				t.Fatalf("waiting for %s", reason)
			}
			w.pass(w.wakeAt.Sub(w.now))
		}
		return int(w.now.Sub(began).Seconds())
	}
	var waits []int
	for range 8 {
		waits = append(waits, crash())
	}
	w.pass(11 * time.Minute)
	waits = append(waits, crash(), crash())
	if diff := cmp.Diff([]int{0, 10, 20, 40, 80, 160, 300, 300, 0, 10}, waits); diff != "" {
		t.Errorf("seconds of back-off (-want +got):\n%s", diff)
	}
	if count := w.status.Containers[0].RestartCount; count != 10 {
		t.Errorf("restart count is %d, want 10", count)
	}

	w.exit("main", 1)
	w.story = nil
	w.Pod.Spec.Containers[0].Image = "two"
	w.settle()
	w.expect(t, v1.PodRunning, "start main")
}

func TestImageChangeRestartsEvenANeverContainer(t *testing.T) {
	w := newWorld(v1.PodSpec{RestartPolicy: v1.RestartPolicyNever, Containers: named("main")})
	w.settle()
	w.Pod.Spec.Containers[0].Image = "two"
	w.settle()
	w.expect(t, v1.PodRunning, "start main", "term main", "start main")
	if status := w.status.Containers[0]; status.Image != "two" || status.RestartCount != 1 {
		t.Errorf("got image %s after %d restarts", status.Image, status.RestartCount)
	}
}

func TestPostStartHookHoldsUpLaterContainers(t *testing.T) {
	containers := named("proxy", "app")
	containers[0].Lifecycle = &v1.Lifecycle{PostStart: sleepHook()}
	w := newWorld(v1.PodSpec{RestartPolicy: v1.RestartPolicyAlways, Containers: containers})
	w.held[opKey{opPostStart, "proxy"}] = true
	w.settle()
	w.expect(t, v1.PodPending, "start proxy")
	clear(w.held)
	w.settle()
	w.expect(t, v1.PodRunning, "start app")
}

func TestStuckPreStopHookStillLeavesTwoSeconds(t *testing.T) {
	containers := named("main")
	containers[0].Lifecycle = &v1.Lifecycle{PreStop: sleepHook()}
	w := newWorld(v1.PodSpec{RestartPolicy: v1.RestartPolicyAlways, Containers: containers})
	w.held[opKey{opPreStop, "main"}], w.deaf["main"] = true, true
	w.settle()
	w.stop(time.Minute)
	w.stop(10 * time.Second)
	w.stop(time.Hour)
	w.pass(9 * time.Second)
	w.expect(t, v1.PodRunning, "start main")
	w.pass(time.Second)
	w.expect(t, v1.PodRunning, "term main")
	w.pass(minGracePeriod)
	w.expect(t, v1.PodFailed, "kill main")
}

func TestSidecarsWaitForMainContainersUntilTheDeadline(t *testing.T) {
	side := sidecar("side")
	side.Lifecycle = &v1.Lifecycle{PreStop: sleepHook()}
	w := newWorld(v1.PodSpec{RestartPolicy: v1.RestartPolicyAlways, InitContainers: []v1.Container{side}, Containers: named("main")})
	w.deaf["main"] = true
	w.settle()
	w.stop(30 * time.Second)
	w.expect(t, v1.PodRunning, "start side", "start main", "term main", "preStop side")
	w.pass(30 * time.Second)
	w.expect(t, v1.PodFailed, "kill main", "term side")
}

func TestFailedLivenessUsesItsOwnGraceAndRestartsACleanExit(t *testing.T) {
	containers := named("main")
	containers[0].LivenessProbe = &v1.Probe{TerminationGracePeriodSeconds: new(int64(5))}
	w := newWorld(v1.PodSpec{RestartPolicy: v1.RestartPolicyOnFailure, Containers: containers})
	w.settle()
	w.current("main").Fault = faultLiveness
	w.settle()
	w.expect(t, v1.PodRunning, "start main", "term main", "start main")
	w.deaf["main"], w.current("main").Fault = true, faultLiveness
	w.settle()
	w.pass(5 * time.Second)
	w.expect(t, v1.PodRunning, "term main", "kill main")
}

func TestRebootRunsInitContainersAgain(t *testing.T) {
	w := newWorld(v1.PodSpec{RestartPolicy: v1.RestartPolicyAlways, InitContainers: named("init"), Containers: named("main")})
	w.settle()
	w.exit("init", 0)
	w.story = nil
	w.end("main", 137)
	w.Sandbox = sandboxCheckpoint{Generation: 1}
	w.settle()
	w.expect(t, v1.PodRunning, "start init")
	w.exit("init", 0)
	w.expect(t, v1.PodRunning, "start main")
}

func TestContainerIsReadyOnlyOnceItHasLasted(t *testing.T) {
	w := newWorld(v1.PodSpec{RestartPolicy: v1.RestartPolicyAlways, Containers: named("main")})
	w.settle()
	w.current("main").StartupPassed, w.current("main").SteadyAt = false, w.now.Add(time.Second)
	w.settle()
	if w.status.Containers[0].Ready || !w.status.Settling {
		t.Fatalf("at once: %+v", w.status)
	}
	w.pass(w.wakeAt.Sub(w.now))
	if !w.status.Containers[0].Ready || w.status.Settling {
		t.Fatalf("a second later: %+v", w.status)
	}
}

func TestEphemeralContainerWaitsForItsVolumes(t *testing.T) {
	w := newWorld(v1.PodSpec{RestartPolicy: v1.RestartPolicyAlways, Containers: named("main")})
	w.containersMounted = 1
	w.Pod.Spec.EphemeralContainers = []v1.EphemeralContainer{{
		EphemeralContainerCommon: v1.EphemeralContainerCommon{Name: "debug", VolumeMounts: []v1.VolumeMount{{Name: "late"}}},
	}}
	w.settle()
	w.expect(t, v1.PodRunning, "start main")
	w.containersMounted = 2
	w.settle()
	w.expect(t, v1.PodRunning, "start debug")
}

func TestFailedPullBacksOffUntilTheImageChanges(t *testing.T) {
	w := newWorld(v1.PodSpec{RestartPolicy: v1.RestartPolicyAlways, Containers: named("main")})
	w.operations[opKey{opStart, "main"}] = opState{
		image: "one", failures: 1, reason: ReasonImagePull, message: "not found", failedAt: w.now, retryAt: w.now.Add(time.Minute),
	}
	w.settle()
	shown := []v1.ContainerStateWaiting{*w.status.Containers[0].State.Waiting}
	w.pass(w.wakeAt.Sub(w.now))
	shown = append(shown, *w.status.Containers[0].State.Waiting)
	if diff := cmp.Diff([]v1.ContainerStateWaiting{
		{Reason: "ErrImagePull", Message: "not found"},
		{Reason: "ImagePullBackOff", Message: `Back-off pulling image "one": ErrImagePull: not found`},
	}, shown); diff != "" {
		t.Errorf("waiting (-want +got):\n%s", diff)
	}
	w.expect(t, v1.PodPending)
	w.Pod.Spec.Containers[0].Image = "two"
	w.settle()
	w.expect(t, v1.PodRunning, "start main")
}

func TestResizeRestartsOnlyWhereThePolicySays(t *testing.T) {
	containers := named("main")
	containers[0].ResizePolicy = []v1.ContainerResizePolicy{{ResourceName: v1.ResourceMemory, RestartPolicy: v1.RestartContainer}}
	w := newWorld(v1.PodSpec{RestartPolicy: v1.RestartPolicyAlways, Containers: containers})
	w.settle()
	containers[0].Resources.Limits = v1.ResourceList{v1.ResourceCPU: resource.MustParse("2")}
	w.settle()
	w.expect(t, v1.PodRunning, "start main", "resize main")
	if got := w.status.Containers[0].Resources.Limits.Cpu().String(); got != "2" {
		t.Errorf("the status shows a limit of %s CPUs", got)
	}
	containers[0].Resources.Limits = v1.ResourceList{v1.ResourceMemory: resource.MustParse("1Gi")}
	w.settle()
	w.expect(t, v1.PodRunning, "term main", "start main")
}

func TestSuspendedPodStopsInOrderAndComesBack(t *testing.T) {
	w := newWorld(v1.PodSpec{RestartPolicy: v1.RestartPolicyOnFailure, InitContainers: []v1.Container{sidecar("side")}, Containers: named("main")})
	w.settle()
	w.suspendBy = w.now.Add(time.Minute)
	w.settle()
	w.pass(time.Hour)
	w.expect(t, v1.PodRunning, "start side", "start main", "term main", "term side")
	w.suspendBy, w.Sandbox = time.Time{}, sandboxCheckpoint{Generation: 1}
	w.settle()
	w.expect(t, v1.PodRunning, "start side", "start main")
}

func TestLostStateNeverRunsANeverContainerAgain(t *testing.T) {
	w := newWorld(v1.PodSpec{RestartPolicy: v1.RestartPolicyNever, Containers: named("main")})
	w.Pod.Status.ContainerStatuses = []v1.ContainerStatus{{
		Name: "main", ContainerID: "test://old", State: v1.ContainerState{Running: &v1.ContainerStateRunning{}},
	}}
	w.podCheckpoint = newCheckpoint(w.Pod)
	w.settle()
	w.expect(t, v1.PodFailed)
	if reason := w.status.Containers[0].State.Terminated.Reason; reason != "ContainerStatusUnknown" {
		t.Errorf("ended with %s", reason)
	}
}

func TestReplacedSandboxStopsInOrderAndOwesNoBackOff(t *testing.T) {
	w := newWorld(v1.PodSpec{
		RestartPolicy: v1.RestartPolicyOnFailure, InitContainers: append(named("init"), sidecar("side")), Containers: named("main"),
	})
	w.settle()
	w.exit("init", 0)
	w.exit("main", 1)
	w.story, w.deaf["main"], w.Sandbox.Outdated = nil, true, true
	w.settle()
	w.expect(t, v1.PodRunning, "term main")
	if w.status.SandboxReady || w.status.Containers[0].Ready {
		t.Errorf("a pod that nothing can reach shows as ready: %+v", w.status)
	}
	w.pass(30 * time.Second)
	w.expect(t, v1.PodRunning, "kill main", "term side", "reset sandbox", "start init")
	w.exit("init", 0)
	w.expect(t, v1.PodRunning, "start side", "start main")
	w.exit("main", 1)
	w.expect(t, v1.PodRunning, "start main")
}

func TestRecursiveReadOnlyIsReportedWhereTheRuntimeGaveIt(t *testing.T) {
	containers := named("main")
	containers[0].VolumeMounts = []v1.VolumeMount{
		{MountPath: "/given", ReadOnly: true, RecursiveReadOnly: new(v1.RecursiveReadOnlyIfPossible)},
		{MountPath: "/asked", ReadOnly: true, RecursiveReadOnly: new(v1.RecursiveReadOnlyEnabled)},
	}
	w := newWorld(v1.PodSpec{Containers: containers})
	w.settle()
	w.current("main").RecursiveReadOnly = []string{"/given"}
	w.settle()
	mounts := w.status.Containers[0].VolumeMounts
	if got := fmt.Sprint(*mounts[0].RecursiveReadOnly, " ", *mounts[1].RecursiveReadOnly); got != "Enabled Disabled" {
		t.Errorf("got %s", got)
	}
}

func TestWithNoInputsOnlyALastRunIsRepeated(t *testing.T) {
	for name, c := range map[string]struct {
		change  func(*world)
		waitsAs string
	}{
		"nothing has changed": {func(*world) {}, ""},
		"past the deadline":   {func(w *world) { w.offline.pastDeadline = true }, "the pod may be past its activeDeadlineSeconds"},
		"after a reboot":      {func(w *world) { w.Sandbox = sandboxCheckpoint{Generation: 1} }, "the pod needs a new sandbox"},
		"it never ran":        {func(w *world) { delete(w.Containers, "main") }, "the container has not run in this sandbox"},
		"a new image":         {func(w *world) { w.Pod.Spec.Containers[0].Image = "two" }, "the container has changed since its last run"},
		"a resize": {func(w *world) {
			w.Pod.Spec.Containers[0].Resources.Limits = v1.ResourceList{v1.ResourceCPU: resource.MustParse("2")}
		}, "the container has changed since its last run"},
		"no EnvRetainer": {func(w *world) { w.offline.retainsEnv = false }, "the runtime keeps no container's environment"},
	} {
		t.Run(name, func(t *testing.T) {
			w := newWorld(v1.PodSpec{RestartPolicy: v1.RestartPolicyAlways, Containers: named("main")})
			w.settle()
			w.story = nil
			w.offline = &offlineState{inputsDueAt: w.now.Add(firstSyncTimeout), retainsEnv: true}
			w.end("main", 1)
			c.change(w)
			w.settle()
			w.expect(t, w.status.Phase)
			w.pass(firstSyncTimeout)
			if c.waitsAs == "" {
				w.expect(t, v1.PodRunning, "start main")
				return
			}
			w.expect(t, w.status.Phase)
			if got := w.status.Containers[0].State.Waiting.Message; got != "waiting for the API server: "+c.waitsAs {
				t.Errorf("it waits with the message %q", got)
			}
			w.offline = nil
			w.settle()
			w.expect(t, v1.PodRunning, "start main")
		})
	}
}
