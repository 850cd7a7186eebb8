package pods

import (
	"fmt"
	"testing"
	"time"

	"github.com/google/go-cmp/cmp"
	v1 "k8s.io/api/core/v1"
	"k8s.io/apimachinery/pkg/api/resource"
	"k8s.io/apimachinery/pkg/types"

	"github.com/vkubelet/vkubelet/kube/podsync"
	"github.com/vkubelet/vkubelet/provider/podspec"
)

// staticPod gives the same UID for the same name and version.
func staticPod(name string, version int, changes ...func(*v1.Pod)) *v1.Pod {
	asStatic := func(pod *v1.Pod) {
		pod.UID = types.UID(fmt.Sprintf("%030x%02x", name, version))
		pod.Generation = 0
		pod.Annotations = map[string]string{podspec.SourceAnnotation: podspec.SourceFile}
		pod.Spec.RestartPolicy = v1.RestartPolicyAlways
	}
	return newPod(name, append([]func(*v1.Pod){asStatic}, changes...)...)
}

func onHostPort(pod *v1.Pod) { pod.Spec.Containers[0].Ports = []v1.ContainerPort{{HostPort: 80}} }
func runsOnce(pod *v1.Pod)   { pod.Spec.RestartPolicy = v1.RestartPolicyNever }

// withHost is withRig for a HostLocal provider with room for three pods.
func withHost(t *testing.T, standalone bool, test func(*rig)) {
	withRig(t, func(r *rig) {
		r.changeNode(func(node *v1.Node) { node.Status.Allocatable[v1.ResourcePods] = resource.MustParse("3") })
		r.setFiles()
		r.restartAs(standalone)
		test(r)
	})
}

func inBothControllers(t *testing.T, test func(*rig)) {
	t.Run("standalone", func(t *testing.T) { withHost(t, true, test) })
	t.Run("ordinary", func(t *testing.T) { withHost(t, false, test) })
}

func (r *rig) restartAs(standalone bool) {
	r.stopAgent()
	r.pass(2 * time.Second)
	r.standalone = standalone
	r.startAgent()
	r.pass(time.Second)
}

func (r *rig) setFiles(pods ...*v1.Pod) {
	r.files.Store(&pods)
	r.controller.StaticPodsChanged()
	r.pass(time.Second)
}

func (r *rig) end(uid types.UID) {
	r.exit(uid, 0)
	r.pass(time.Second)
}

func (r *rig) wantFate(pod *v1.Pod, want string) {
	r.Helper()
	if got := r.fate(pod.UID); got != want {
		r.Fatalf("the work of pod %s is %q, want %q", pod.Name, got, want)
	}
}

// wantShown checks the phase and reason that the controller shows, and that any mirror pod has them too.
func (r *rig) wantShown(pod *v1.Pod, want string) *v1.Pod {
	r.Helper()
	shown, found := r.controller.Pod(pod.Namespace, pod.Name)
	if !found || shown.UID != pod.UID {
		r.Fatalf("pod %s is shown as %v", pod.Name, shown)
	}
	got := string(shown.Status.Phase)
	if shown.Status.Reason != "" {
		got += " " + shown.Status.Reason
	}
	if got != want {
		r.Fatalf("pod %s is shown as %q, want %q", pod.Name, got, want)
	}
	if !r.standalone {
		mirror := r.pod(pod.Name)
		if mirror == nil || mirror.Annotations[v1.MirrorPodAnnotationKey] != string(pod.UID) ||
			mirror.Status.Phase != shown.Status.Phase || !mirror.Status.StartTime.Equal(shown.Status.StartTime) {
			r.Fatalf("pod %s has the mirror pod %v", pod.Name, mirror)
		}
	}
	return shown
}

func TestAChangedStaticPodStartsOnceTheOldOneHasStopped(t *testing.T) {
	inBothControllers(t, func(r *rig) {
		first, second, third := staticPod("a", 1), staticPod("a", 2), staticPod("a", 3)
		r.setFiles(first)
		r.wantShown(first, "Running")
		r.setFiles(second)
		r.wantFate(first, "stopping in 29s")
		r.wantFate(second, "absent")
		r.end(first.UID)
		r.wantFate(first, "absent")
		r.wantShown(second, "Running")

		r.stopAgent()
		r.setFiles(third)
		r.restartAs(r.standalone)
		r.wantFate(second, "stopping in 29s")
		r.wantFate(third, "absent")
		r.end(second.UID)
		r.wantShown(third, "Running")

		r.setFiles()
		r.end(third.UID)
		r.want("a", "gone", third.UID, "absent")
		if left := r.controller.Pods(); len(left) > 0 {
			r.Errorf("left: %v", left)
		}
	})
}

func TestAStaticPodWhoseFileComesBackStartsAfresh(t *testing.T) {
	inBothControllers(t, func(r *rig) {
		pod := staticPod("a", 1)
		r.setFiles(pod)
		for _, meanwhile := range []func(){func() {}, func() { r.restartAs(r.standalone) }} {
			before := r.wantShown(pod, "Running")
			r.setFiles()
			r.setFiles(pod)
			meanwhile()
			r.end(pod.UID)
			r.wantFate(pod, "running")
			if after := r.wantShown(pod, "Running"); !before.Status.StartTime.Before(after.Status.StartTime) || after.DeletionTimestamp != nil {
				r.Errorf("the pod is still the old one: %v", after)
			}
		}
	})
}

func TestAStaticPodThatEndedNeverRunsAgain(t *testing.T) {
	inBothControllers(t, func(r *rig) {
		once := staticPod("once", 1, runsOnce)
		limited := staticPod("limited", 1, func(pod *v1.Pod) { pod.Spec.ActiveDeadlineSeconds = new(int64(5)) })
		r.setFiles(once, limited)
		r.pass(5 * time.Second)
		r.end(limited.UID)

		// The agent restarts while the pod's sandbox is being stopped.
		r.stopAgent()
		ending := r.backend.runs[once.UID]
		ending.ending, ending.status.Containers = true, list(exitedStatus("main", 0, time.Now()))
		r.restartAs(r.standalone)
		r.backend.mu.Lock()
		ending.ending = false
		r.backend.mu.Unlock()
		r.end(once.UID)
		for range 3 {
			r.wantShown(once, "Succeeded")
			r.wantShown(limited, "Failed DeadlineExceeded")
			r.restartAs(r.standalone)
		}
	})
}

func TestARefusedStaticPodWaits(t *testing.T) {
	inBothControllers(t, func(r *rig) {
		r.changeNode(func(node *v1.Node) {
			node.Spec.Taints = []v1.Taint{{Key: "away", Effect: v1.TaintEffectNoExecute}}
			node.Status.Conditions = []v1.NodeCondition{{Type: v1.NodeDiskPressure, Status: v1.ConditionTrue}}
		})
		holder, rival := staticPod("holder", 1, onHostPort), staticPod("rival", 1, onHostPort)
		picky := staticPod("picky", 1, func(pod *v1.Pod) { pod.Spec.NodeSelector = map[string]string{"site": "a"} })
		r.serverNode.Store(nil) // No static pod waits for a read of the Node.
		r.setFiles(holder)
		r.setFiles(holder, rival, picky)
		r.pass(time.Hour)
		r.wantShown(holder, "Running")
		r.wantShown(rival, "Pending NodePorts")
		r.wantShown(picky, "Pending NodeAffinity")

		r.changeNode(func(node *v1.Node) { node.Labels = map[string]string{"site": "a"} })
		r.setFiles(rival, picky)
		r.wantFate(rival, "absent")
		r.end(holder.UID)
		r.wantShown(rival, "Running")
		r.wantShown(picky, "Running")
	})
}

func TestAStaticPodPreemptsTheLeastImportantPod(t *testing.T) {
	withHost(t, false, func(r *rig) {
		critical := r.create("critical", func(pod *v1.Pod) { pod.Spec.Priority = new(int32(podspec.CriticalPriority)) })
		burstable := r.create("burstable", func(pod *v1.Pod) { pod.Status.QOSClass = v1.PodQOSBurstable })
		victim := r.create("victim")
		pod := staticPod("a", 1)
		huge := staticPod("huge", 1, func(pod *v1.Pod) {
			pod.Spec.Containers[0].Resources.Requests = v1.ResourceList{v1.ResourceCPU: resource.MustParse("1")}
		})
		r.setFiles(huge)
		r.want("victim", "Running", victim, "running")

		r.setFiles(huge, pod)
		r.wantFate(pod, "absent")
		r.want("victim", "Running", victim, "stopping in 29s")
		r.end(victim)
		r.wantShown(pod, "Running")
		r.want("victim", "Failed Preempting", victim, "finished")
		if podsync.Condition(&r.pod("victim").Status, v1.DisruptionTarget) == nil {
			r.Error("the victim has no DisruptionTarget")
		}
		r.want("critical", "Running", critical, "running")
		r.want("burstable", "Running", burstable, "running")
	})
}

func TestTheOrdinaryControllerTakesOverStaticPods(t *testing.T) {
	withHost(t, true, func(r *rig) {
		stays, goes, comes := staticPod("stays", 1, onHostPort), staticPod("goes", 1), staticPod("comes", 1)
		r.setFiles(stays, goes)
		started := r.wantShown(stays, "Running").Status.StartTime
		rival := r.create("rival", onHostPort, func(pod *v1.Pod) { pod.CreationTimestamp.Time = time.Unix(1, 0) })

		r.standalone = false
		run := r.prepareAgent()
		r.setFiles(stays, comes)
		r.end(goes.UID)
		r.stopAgent()
		r.changeNode(func(node *v1.Node) { node.Status.Allocatable[v1.ResourcePods] = resource.MustParse("1") })
		run()
		r.pass(time.Hour)
		r.want("goes", "gone", goes.UID, "absent")
		r.want("rival", "Failed OutOfpods", rival, "absent")
		r.wantShown(comes, "Running")
		if got := r.wantShown(stays, "Running").Status.StartTime; !got.Equal(started) {
			r.Errorf("the start time went from %s to %s", started, got)
		}

		before := r.pod("stays")
		r.restartAs(true)
		r.restartAs(false)
		if diff := cmp.Diff(before, r.pod("stays")); diff != "" {
			r.Errorf("a restart changed the mirror pod:\n%s", diff)
		}
	})
}

func TestMirrorPodsAreMadeAgain(t *testing.T) {
	withHost(t, false, func(r *rig) {
		pod := staticPod("a", 1)
		namesake := r.create("a")
		r.setFiles(pod)
		r.pass(time.Hour)
		r.wantFate(pod, "running")
		r.want("a", "Running", namesake, "running")
		if shown, _ := r.controller.Pod("default", "a"); shown.UID != namesake {
			r.Error("the static pod hides the API server's")
		}
		r.forceDelete("a")
		r.pass(time.Minute)
		r.wantShown(pod, "Running")

		for what, spoil := range map[string]func(){
			"deleted":       func() { r.deleteIn("a", 30) },
			"force-deleted": func() { r.forceDelete("a") },
			"failed":        func() { r.update("a", func(mirror *v1.Pod) { mirror.Status.Phase = v1.PodFailed }) },
		} {
			old := r.pod("a").UID
			spoil()
			r.pass(2 * time.Second)
			r.wantShown(pod, "Running")
			r.wantFate(pod, "running")
			if r.pod("a").UID == old {
				r.Errorf("a mirror pod that was %s stayed", what)
			}
		}

		stray := r.create("stray", func(pod *v1.Pod) { pod.Annotations = map[string]string{v1.MirrorPodAnnotationKey: "x"} })
		r.want("stray", "gone", stray, "absent")
	})
}
