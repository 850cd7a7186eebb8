package vm

import (
	"context"
	"fmt"
	"strings"
	"testing"

	batchv1 "k8s.io/api/batch/v1"
	v1 "k8s.io/api/core/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"

	"github.com/vkubelet/vkubelet/e2e/expect"
	"github.com/vkubelet/vkubelet/e2e/harness"
)

// awaitingPod exits with code once evidenceDir has a file of its name.
func awaitingPod(name string, code int) *v1.Pod {
	pod := newPod("container", name, fmt.Sprintf("until [ -e /evidence/%s ]; do sleep 1; done; exit %d", name, code))
	pod.Spec.RestartPolicy = v1.RestartPolicyNever
	harness.Mount(pod, "evidence", v1.VolumeSource{HostPath: &v1.HostPathVolumeSource{Path: evidenceDir}})
	return pod
}

// exitCodes counts on a kernel that tells only a parent how a process ended.
func (s *story) exitCodes(t *testing.T) {
	expect.Contains(t, "the kernel", "Linux "+s.vm.run(t, "uname -r"), "Linux 6.1.")
	lingering := s.vm.run(t, "pgrep "+lingeringKeeper+" || true")
	_, err := s.Client.BatchV1().Jobs(metav1.NamespaceDefault).Create(t.Context(), &batchv1.Job{
		ObjectMeta: harness.Named("job"),
		Spec:       batchv1.JobSpec{BackoffLimit: new(int32(0)), Template: v1.PodTemplateSpec{Spec: awaitingPod("job", 0).Spec}},
	}, metav1.CreateOptions{})
	expect.NoError(t, err)
	s.create(t, awaitingPod("between", 3))
	s.awaitPod(t, "between", "be Ready", harness.Ready)
	s.kubectl(t, "wait", "job/job", "--for=jsonpath={.status.ready}=1", "--timeout=3m")

	s.vm.run(t, "systemctl stop "+keeperUnit+"; touch "+evidenceDir+"/between")
	expect.Equal(t, "the keeper", s.vm.run(t, show(keeperUnit, "ActiveState", "Result")), "inactive success")
	s.vm.await(t, "pgrep -c -f '[/]evidence/between' || true", "0")
	s.vm.run(t, "systemctl start "+keeperUnit)
	ended := s.awaitPod(t, "between", "end", harness.Finished)
	expect.Equal(t, "ending", harness.Ending(harness.StatusOf(ended, "main").State), "Error 3")

	s.vm.run(t, "systemctl restart "+keeperUnit+"; touch "+evidenceDir+"/job")
	s.kubectl(t, "wait", "job/job", "--for=condition=Complete", "--timeout=3m")
	s.vm.await(t, "pgrep "+lingeringKeeper+" || true", lingering)
	s.kubectl(t, "delete", "job/job", "pod/between", "--cascade=foreground")
}

func (s *story) hungKeeper(t *testing.T) {
	const remedy = "systemctl restart vkubelet-keeper"
	before := s.running(t)
	s.vm.run(t, "pkill -STOP "+servingKeeper)
	expect.Eventually(t, "the Node to name the remedy", func(ctx context.Context) error {
		node, err := s.Client.CoreV1().Nodes().Get(ctx, nodeName, metav1.GetOptions{})
		if err != nil {
			return err
		}
		if ready := harness.NodeCondition(node, v1.NodeReady); ready.Status != v1.ConditionFalse || !strings.Contains(ready.Message, remedy) {
			return fmt.Errorf("its readiness is %s: %s", ready.Status, ready.Message)
		}
		return nil
	})
	s.vm.run(t, remedy)
	s.awaitReadyNode(t)
	s.expectUndisturbed(t, before)
}
