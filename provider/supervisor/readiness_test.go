package supervisor

import (
	"log/slog"
	"testing"
	"time"

	v1 "k8s.io/api/core/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/utils/lru"
)

func replica() *v1.Pod {
	pod := &v1.Pod{Spec: v1.PodSpec{Containers: named("main")}}
	pod.Labels = map[string]string{"controller-revision-hash": "one"}
	pod.OwnerReferences = []metav1.OwnerReference{{APIVersion: "apps/v1", Kind: "StatefulSet", UID: "owner", Controller: new(true)}}
	pod.Spec.Containers[0].VolumeMounts = []v1.VolumeMount{{Name: "kube-api-access-first", MountPath: "/token"}}
	return pod
}

func TestOnlyARunThatLastedProvesItsTemplate(t *testing.T) {
	s := &Supervisor{provenTemplates: lru.New(maxProvenTemplates)}
	first := &podWorker{supervisor: s, checkpoint: newCheckpoint(replica())}
	first.checkpoint.setClock()
	waits := func(pod *v1.Pod, imageID string) bool { return s.unproven(pod, PodContainers(pod)[0], imageID) }

	current := &containerRun{Image: "one", ImageID: "id", Since: first.checkpoint.now().Add(time.Hour)}
	first.checkpoint.history("main").Current = current
	first.recordProvenTemplates()
	if !waits(replica(), "id") {
		t.Fatal("a run that has just begun proved its template")
	}
	current.Since = first.checkpoint.now().Add(-provingTime)
	first.recordProvenTemplates()

	for name, c := range map[string]struct {
		change func(*v1.Pod)
		waits  bool
	}{
		"another replica":   {func(p *v1.Pod) { p.Spec.Containers[0].VolumeMounts[0].Name = "kube-api-access-other" }, false},
		"another owner":     {func(p *v1.Pod) { p.OwnerReferences[0].UID = "other" }, true},
		"another revision":  {func(p *v1.Pod) { p.Labels["controller-revision-hash"] = "two" }, true},
		"another command":   {func(p *v1.Pod) { p.Spec.Containers[0].Command = []string{"false"} }, true},
		"a liveness probe":  {func(p *v1.Pod) { p.Spec.Containers[0].LivenessProbe = &v1.Probe{} }, true},
		"a readiness probe": {func(p *v1.Pod) { p.Spec.Containers[0].ReadinessProbe = &v1.Probe{} }, false},
		"a startup probe":   {func(p *v1.Pod) { p.Spec.Containers[0].StartupProbe = &v1.Probe{} }, false},
		"a bare pod":        {func(p *v1.Pod) { p.OwnerReferences = nil }, false},
		"a Job's pod": {func(p *v1.Pod) {
			p.OwnerReferences[0] = metav1.OwnerReference{APIVersion: "batch/v1", Kind: "Job", UID: "job", Controller: new(true)}
		}, false},
	} {
		pod := replica()
		c.change(pod)
		if got := waits(pod, "id"); got != c.waits {
			t.Errorf("%s: waits is %t", name, got)
		}
	}
	if !waits(replica(), "the tag has moved") {
		t.Error("another image under the same name needs no proof")
	}
}

func TestUnprovenSidecarIsReadyLateButHoldsUpNobody(t *testing.T) {
	w := newWorld(v1.PodSpec{RestartPolicy: v1.RestartPolicyAlways, InitContainers: []v1.Container{sidecar("side")}, Containers: named("main")})
	w.held[opKey{opStart, "main"}] = true
	w.settle()
	w.current("side").Ready = false
	clear(w.held)
	w.pass(provingTime - time.Millisecond)
	w.expect(t, v1.PodRunning, "start side", "start main")
	if side := w.status.InitContainers[0]; side.Ready || !*side.Started {
		t.Fatalf("too early: %+v", side)
	}
	w.pass(w.wakeAt.Sub(w.now))
	if side := w.status.InitContainers[0]; !side.Ready {
		t.Fatalf("a second after its start: %+v", side)
	}
}

func TestTheRuntimesOwnTimeProvesNothing(t *testing.T) {
	for _, launchedHere := range []bool{true, false} {
		p := (&Supervisor{log: slog.New(slog.DiscardHandler), observer: noObserver{}}).newWorker(newCheckpoint(replica()))
		p.checkpoint.setClock()
		h := p.checkpoint.history("main")
		h.Next = &containerRun{Since: p.checkpoint.now().Add(-time.Hour), launchedHere: launchedHere}
		p.recordLaunch(PodContainers(p.checkpoint.Pod)[0], h, State{Phase: Running, StartedAt: time.Now().Add(-time.Hour)})
		if age := p.checkpoint.age(h.Current); age < time.Minute != launchedHere {
			t.Errorf("launched by this agent %t: the run is %s old", launchedHere, age)
		}
	}
}
