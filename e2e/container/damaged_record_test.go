package container

import (
	"fmt"
	"os"
	"testing"

	v1 "k8s.io/api/core/v1"
	"k8s.io/apimachinery/pkg/util/intstr"

	"github.com/vkubelet/vkubelet/e2e/expect"
	"github.com/vkubelet/vkubelet/e2e/harness"
)

func TestAPodKeepsItsAddressWhenItsRecordIsDamaged(t *testing.T) {
	t.Parallel()
	n := newNode(t)
	n.Start()
	pod := n.pod(serve)
	harness.MainOf(pod).ReadinessProbe = &v1.Probe{
		ProbeHandler:  v1.ProbeHandler{HTTPGet: &v1.HTTPGetAction{Path: "/ready", Port: intstr.FromInt32(80)}},
		PeriodSeconds: 1, FailureThreshold: 1,
	}
	pod = n.Await(n.Create(pod), "run", func(pod *v1.Pod) bool { return pod.Status.Phase == v1.PodRunning })

	n.Kill()
	expect.NoError(t, os.WriteFile(fmt.Sprintf("%s/pods/%s.json", n.StateDir(), pod.UID), []byte("{"), 0o600))
	n.Start()
	n.AwaitEvent(pod, "DamagedRecord")
	n.exec(pod, "touch /tmp/ready")
	after := n.Await(pod, "pass its probe", harness.Ready)
	expect.Equal(t, "address", after.Status.PodIP, pod.Status.PodIP)
	expect.Equal(t, "container", harness.StatusOf(after, "main").ContainerID, harness.StatusOf(pod, "main").ContainerID)
	awaitAnswer(t, pod.Status.PodIP, pod)
}
