package e2e

import (
	"net/http"
	"os"
	"testing"

	v1 "k8s.io/api/core/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"

	"github.com/vkubelet/vkubelet/e2e/controlplane"
	"github.com/vkubelet/vkubelet/e2e/expect"
	"github.com/vkubelet/vkubelet/e2e/harness"
	"github.com/vkubelet/vkubelet/provider"
)

// submitWithoutReply returns a pod whose job runs, though the agent has not been told.
func (rig *pluginRig) submitWithoutReply() *v1.Pod {
	t := rig.T
	t.Helper()
	rig.faultNextCreate(func(w http.ResponseWriter, r *http.Request, deliver func()) {
		if pod, err := rig.Pods.Get(t.Context(), "pod", metav1.GetOptions{}); err != nil {
			t.Error(err)
		} else {
			expect.Equal(t, "the recorded stage when /create arrives", provider.SubmissionOf(pod).Stage, provider.Submitting)
		}
		loseReply(w, r, deliver)
	})
	pod := rig.Create(rig.Pod("pod", "note runs run; await end; exit 5"))
	rig.Notes("runs", 1)
	return pod
}

// wantAdopted follows a pod from submitWithoutReply to its end.
func (rig *pluginRig) wantAdopted(pod *v1.Pod) {
	rig.T.Helper()
	rig.Await(pod, "be Ready and Submitted", func(pod *v1.Pod) bool {
		return harness.Ready(pod) && provider.SubmissionOf(pod).Stage == provider.Submitted
	})
	rig.Release("end")
	pod = rig.Await(pod, "finish", harness.Finished)
	expect.Equal(rig.T, "the end", endingOf(pod), "Error 5")
	expect.Contains(rig.T, "the recorded job ID", provider.SubmissionOf(pod).Detail, "job-")
	rig.wantCreates(pod, 1)
}

func pluginSubmitsOnceAfterTimeOut(_ *testing.T, n *pluginRig) {
	n.withEnv("VKUBELET_PLUGIN_TIMEOUT=3s")
	n.Start()
	n.wantAdopted(n.submitWithoutReply())
}

func pluginSubmitsOnceAfterCrash(t *testing.T, n *pluginRig) {
	n.Start()
	pod := n.submitWithoutReply()
	n.Kill()
	expect.NoError(t, os.RemoveAll(n.StateDir()))
	// Without its state the agent is a stranger to the Node, and would wait for the node controller to say this.
	n.Kubectl("patch", "node", n.Name, "--subresource=status", "-p", `{"status":{"conditions":[{"type":"Ready","status":"Unknown"}]}}`)
	n.Start()
	n.wantAdopted(pod)
}

func pluginSubmitsOnceAfterFailover(_ *testing.T, n *pluginRig) {
	n.withEnv("VKUBELET_LEADER_ELECT=true", "VKUBELET_LEADER_LEASE_DURATION=8s", "VKUBELET_LEADER_RETRY_PERIOD=250ms")
	n.ActAs(controlplane.Admin())
	n.Start()
	n.Standby().Launch()
	pod := n.submitWithoutReply()
	n.Kill()
	n.wantAdopted(pod)
}

// The agent looks for the job for half a minute, in which this test only waits.
func pluginUnknownOutcomeIsNotRetried(t *testing.T, n *pluginRig) {
	n.withEnv("VKUBELET_PLUGIN_POLL_PERIOD=1s")
	n.Start()
	n.faultNextCreate(func(http.ResponseWriter, *http.Request, func()) { panic(http.ErrAbortHandler) })
	pod := n.Await(n.Create(n.Pod("pod", "true")), "report the doubt", harness.Waiting("SubmissionUnconfirmed"))

	n.Kill()
	n.withEnv("VKUBELET_PLUGIN_TIMEOUT=1s")
	n.Start()
	pod = n.Await(pod, "finish", harness.Finished)
	expect.Equal(t, "the phase", pod.Status.Phase, v1.PodFailed)
	expect.Equal(t, "the reason", pod.Status.Reason, "SubmissionUnknown")
	n.AwaitEvent(pod, "SubmissionUnknown")
	n.wantCreates(pod, 1)
}
