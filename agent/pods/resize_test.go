package pods

import (
	"fmt"
	"strings"
	"testing"
	"testing/synctest"
	"time"

	v1 "k8s.io/api/core/v1"
	"k8s.io/apimachinery/pkg/api/resource"

	"github.com/vkubelet/vkubelet/kube/podsync"
)

func cpu(request, limit string) func(*v1.Pod) {
	return func(pod *v1.Pod) {
		pod.Spec.Containers[0].Resources = v1.ResourceRequirements{
			Requests: v1.ResourceList{v1.ResourceCPU: resource.MustParse(request)},
			Limits:   v1.ResourceList{v1.ResourceCPU: resource.MustParse(limit)},
		}
	}
}

func withFourCores(t *testing.T, test func(*rig)) {
	withRig(t, func(r *rig) {
		r.changeNode(func(node *v1.Node) {
			node.Status.Allocatable = v1.ResourceList{v1.ResourcePods: resource.MustParse("10"), v1.ResourceCPU: resource.MustParse("4")}
		})
		test(r)
	})
}

func (r *rig) resize(name, request, limit string) {
	r.update(name, func(pod *v1.Pod) {
		pod.Generation++
		cpu(request, limit)(pod)
	})
}

func (r *rig) setResizing(name string, stuck bool, failure string) {
	r.backend.mu.Lock()
	r.backend.stuck, r.backend.resizeError = stuck, failure
	r.backend.mu.Unlock()
	r.controller.PodChanged(r.pod(name).UID)
	synctest.Wait()
}

// wantSize checks the provider's request/limit, followed by the server's resize
// conditions as type:reason@generation.
func (r *rig) wantSize(name, want string) {
	r.Helper()
	pod := r.pod(name)
	r.backend.mu.Lock()
	given := r.backend.runs[pod.UID].given
	r.backend.mu.Unlock()
	got := []string{given.Requests.Cpu().String() + "/" + given.Limits.Cpu().String()}
	for _, kind := range []v1.PodConditionType{v1.PodResizePending, v1.PodResizeInProgress} {
		if c := podsync.Condition(&pod.Status, kind); c != nil {
			got = append(got, fmt.Sprintf("%s:%s@%d", strings.TrimPrefix(string(kind), "PodResize"), c.Reason, c.ObservedGeneration))
		}
	}
	if got := strings.Join(got, " "); got != want {
		r.Fatalf("pod %s has %q, want %q", name, got, want)
	}
}

func (r *rig) wantMessage(name string, kind v1.PodConditionType, want string) {
	r.Helper()
	if c := podsync.Condition(&r.pod(name).Status, kind); c == nil || c.Message != want {
		r.Errorf("pod %s has %s = %+v, want the message %q", name, kind, c, want)
	}
}

func TestResizeIsInProgressUntilApplied(t *testing.T) {
	withFourCores(t, func(r *rig) {
		r.create("a", cpu("1", "2"))
		r.setResizing("a", true, "")
		r.resize("a", "3", "4")
		r.wantSize("a", "3/4 InProgress:@2")
		r.want("b", "Failed OutOfcpu", r.create("b", cpu("2", "2")), "absent")
		r.setResizing("a", true, "device busy")
		r.wantSize("a", "3/4 InProgress:Error@2")
		r.wantMessage("a", v1.PodResizeInProgress, "device busy")
		r.stopAgent()
		r.startAgent()
		r.wantSize("a", "3/4 InProgress:Error@2")
		r.setResizing("a", false, "")
		r.wantSize("a", "3/4")
		r.wantEvents("OutOfcpu", "ResizeCompleted")
	})
}

func TestDeferredResizeTakesRoomAsItAppears(t *testing.T) {
	withFourCores(t, func(r *rig) {
		r.create("a", cpu("1", "1"))
		b := r.create("b", cpu("3", "3"))
		r.resize("a", "2", "2")
		r.pass(time.Hour)
		r.wantSize("a", "1/1 Pending:Deferred@2")
		r.wantMessage("a", v1.PodResizePending, "Node didn't have enough resource: cpu, requested: 2000, used: 3000, capacity: 4000")
		r.wantEvents("ResizeDeferred")
		r.resize("b", "5", "5")
		r.wantMessage("b", v1.PodResizePending, "Node didn't have enough capacity: cpu, requested: 5000, capacity: 4000")
		r.resize("b", "2", "2")
		r.wantSize("b", "2/2")
		r.wantSize("a", "2/2")
		r.resize("a", "4", "4")
		r.wantSize("a", "2/2 Pending:Deferred@3")
		r.exit(b, 0)
		r.wantSize("a", "4/4")
	})
}

func TestInfeasibleResizeIsNotGrantedByARestart(t *testing.T) {
	withFourCores(t, func(r *rig) {
		a := r.create("a", cpu("1", "2"))
		r.resize("a", "5", "6")
		r.wantSize("a", "1/2 Pending:Infeasible@2")
		r.wantMessage("a", v1.PodResizePending, "Node didn't have enough capacity: cpu, requested: 5000, capacity: 4000")
		r.stopAgent()
		r.startAgent()
		r.wantSize("a", "1/2 Pending:Infeasible@2")
		r.want("b", "Running", r.create("b", cpu("3", "3")), "running")
		r.resize("a", "1", "2")
		r.wantSize("a", "1/2")
		r.wantEvents("ResizeInfeasible")

		r.stopAgent()
		r.resize("a", "2", "2")
		r.startAgent()
		r.wantSize("a", "1/2 Pending:Deferred@4")
		r.exit(a, 0)
		r.wantSize("a", "1/2")
	})
}

func TestPodCanShrinkOnAnOverfullNode(t *testing.T) {
	withFourCores(t, func(r *rig) {
		r.create("a", cpu("4", "4"))
		r.changeNode(func(node *v1.Node) { node.Status.Allocatable[v1.ResourceCPU] = resource.MustParse("1") })
		r.resize("a", "2", "2")
		r.wantSize("a", "2/2")
	})
}
