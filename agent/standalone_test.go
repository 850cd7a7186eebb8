package agent

import (
	"testing"

	v1 "k8s.io/api/core/v1"
)

func TestAPodInACrashLoopDoesNotWaitForTheAPIServer(t *testing.T) {
	for reason, want := range map[string]bool{"CrashLoopBackOff": false, "CreateContainerConfigError": true} {
		var pod unsyncedPod
		pod.Status.Containers = []v1.ContainerStatus{{State: v1.ContainerState{Waiting: &v1.ContainerStateWaiting{Reason: reason}}}}
		if got := pod.waits(); got != want {
			t.Errorf("with the reason %s, waits() = %v", reason, got)
		}
	}
}
