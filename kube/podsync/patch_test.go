package podsync

import (
	"encoding/json"
	"errors"
	"testing"

	"github.com/google/go-cmp/cmp"
	"github.com/google/go-cmp/cmp/cmpopts"
	v1 "k8s.io/api/core/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/util/strategicpatch"
)

// The patch is applied by the API server's own library.
func TestAPatchChangesOnlyTheAgentsFieldsOfOneVersion(t *testing.T) {
	type status = v1.PodStatus
	conditions := func(all ...v1.PodCondition) status { return status{Conditions: all} }
	restarts := func(count int32, ready bool) status {
		return status{ContainerStatuses: []v1.ContainerStatus{{Name: "main", RestartCount: count, Ready: ready}}}
	}
	ready, unready := v1.PodCondition{Type: v1.PodReady, Status: "True"}, v1.PodCondition{Type: v1.PodReady, Status: "False", Reason: "NodeLost"}
	gate, preempted := v1.PodCondition{Type: "example.com/gate"}, v1.PodCondition{Type: v1.DisruptionTarget, Reason: v1.PodReasonPreemptionByScheduler}
	early, late := new(metav1.Unix(1, 0)), new(metav1.Unix(2, 0))
	moved := status{PodIPs: []v1.PodIP{{IP: "10.0.0.3"}}}
	for name, tc := range map[string]struct{ server, ours, want status }{
		"our condition is repaired":    {conditions(unready), conditions(ready), conditions(ready)},
		"others' conditions stay":      {conditions(gate, preempted), conditions(ready), conditions(gate, preempted, ready)},
		"and are never written":        {status{}, conditions(gate, preempted), status{}},
		"a finished resize is removed": {conditions(gate, v1.PodCondition{Type: v1.PodResizeInProgress}), status{}, conditions(gate)},
		"others' fields stay":          {status{QOSClass: v1.PodQOSBurstable, Reason: "Ours"}, status{}, status{QOSClass: v1.PodQOSBurstable}},
		"addresses are replaced":       {status{PodIPs: []v1.PodIP{{IP: "10.0.0.2"}}}, moved, moved},
		"addresses are cleared":        {moved, status{}, status{}},
		"the start time stays":         {status{StartTime: early}, status{StartTime: late}, status{StartTime: early}},
		"restarts are never lowered":   {restarts(3, false), restarts(1, true), restarts(3, true)},
		"an ended pod keeps its reason": {
			status{Phase: v1.PodFailed, Reason: "Evicted"}, status{Phase: v1.PodSucceeded}, status{Phase: v1.PodFailed, Reason: "Evicted"},
		},
	} {
		server := podAt(7, "")
		server.Status = tc.server
		var sent, patched v1.Pod
		patch, patchErr := statusPatch(server, merge(&server.Status, &tc.ours))
		before, encodeErr := json.Marshal(server)
		after, applyErr := strategicpatch.StrategicMergePatch(before, patch, v1.Pod{})
		if err := errors.Join(patchErr, encodeErr, applyErr, json.Unmarshal(patch, &sent), json.Unmarshal(after, &patched)); err != nil {
			t.Fatalf("%s: %v", name, err)
		}
		if sent.UID != server.UID || sent.ResourceVersion != "7" {
			t.Errorf("%s: the patch lacks its preconditions: %s", name, patch)
		}
		byType := cmpopts.SortSlices(func(a, b v1.PodCondition) bool { return a.Type < b.Type })
		if diff := cmp.Diff(tc.want, patched.Status, byType, cmpopts.EquateEmpty()); diff != "" {
			t.Errorf("%s (-want +got):\n%s", name, diff)
		}
	}
}
