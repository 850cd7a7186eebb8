package pods

import (
	"errors"
	"testing"
	"time"

	v1 "k8s.io/api/core/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
)

const waiting, failed = "Pending UnsupportedField", "Failed UnsupportedField"

func of(kind string) func(*v1.Pod) {
	return func(pod *v1.Pod) { pod.OwnerReferences = []metav1.OwnerReference{{Kind: kind, Controller: new(true)}} }
}

func withRuntimeClass(pod *v1.Pod) { pod.Spec.RuntimeClassName = new("other") }

func (r *rig) restartAgent() {
	r.stopAgent()
	r.startAgent()
}

func TestWhenARefusedPodFailsDependsOnItsController(t *testing.T) {
	withRig(t, func(r *rig) {
		r.want("bare", failed, r.create("bare", withRuntimeClass), "absent")
		r.want("job", failed, r.create("job", withRuntimeClass, of("Job")), "absent")
		daemon, replica := r.create("daemon", withRuntimeClass, ofDaemonSet), r.create("replica", withRuntimeClass, of("ReplicaSet"))
		r.want("fits", "Running", r.create("fits", of("ReplicaSet")), "running")
		r.want("extra", "Failed OutOfpods", r.create("extra", of("ReplicaSet")), "absent")
		doomed := r.create("doomed", withRuntimeClass, of("StatefulSet"))
		r.want("doomed", waiting, doomed, "absent")
		r.deleteIn("doomed", 30)
		r.want("doomed", "gone", doomed, "absent")

		r.pass(failureDelay - time.Second)
		r.want("replica", waiting, replica, "absent")
		r.pass(time.Second)
		r.want("replica", failed, replica, "absent")
		r.pass(time.Hour)
		r.want("daemon", waiting, daemon, "absent")
	})
}

func TestTheDelayOfAFailureOutlastsRestartsAndWrongClocks(t *testing.T) {
	for name, refuser := range map[string]func(*rig, *v1.Pod){
		"admission": func(_ *rig, pod *v1.Pod) { withRuntimeClass(pod) },
		"Sync":      func(r *rig, _ *v1.Pod) { r.setBackend(unsupported(), false) },
	} {
		for _, skew := range []time.Duration{-time.Hour, time.Hour} {
			t.Run(name+" "+skew.String(), func(t *testing.T) {
				withRig(t, func(r *rig) {
					r.stepClock(skew)
					uid := r.create("a", of("ReplicaSet"), func(pod *v1.Pod) { refuser(r, pod) })
					r.pass(2 * time.Minute)
					r.restartAgent()
					r.stepClock(skew)
					r.pass(3*time.Minute - time.Second)
					r.want("a", waiting, uid, "absent")
					r.wantWrites(1)
					r.pass(time.Second)
					r.want("a", failed, uid, "absent")
					r.wantEvents("UnsupportedField")
				})
			})
		}
	}
}

func TestARefusalNotedInTheFutureCountsFromNow(t *testing.T) {
	withRig(t, func(r *rig) {
		uid := r.create("a", withRuntimeClass, of("ReplicaSet"))
		r.stepClock(-time.Hour)
		for range 5 {
			r.restartAgent()
			r.want("a", waiting, uid, "absent")
			r.pass(time.Minute)
		}
		r.want("a", failed, uid, "absent")
	})
}

func TestAPodThatSyncRefusedLateKeepsNoShare(t *testing.T) {
	withRig(t, func(r *rig) {
		r.setBackend(errors.New("backend away"), false)
		uid := r.create("a", of("ReplicaSet"))
		r.setBackend(unsupported(), false)
		r.pass(time.Second)
		r.want("a", waiting, uid, "absent")
		r.stopAgent()
		r.setBackend(nil, false)
		r.update("a", withRuntimeClass)
		other := r.create("b")
		r.startAgent()
		r.want("b", "Running", other, "running")
		r.want("a", waiting, uid, "absent")
	})
}
