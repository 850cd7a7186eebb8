package slurm

import (
	"bytes"
	"context"
	"crypto/rand"
	"encoding/json"
	"errors"
	"fmt"
	"io"
	"net"
	"os"
	"path/filepath"
	"testing"
	"time"

	v1 "k8s.io/api/core/v1"
	"k8s.io/apimachinery/pkg/api/resource"
	stats "k8s.io/kubelet/pkg/apis/stats/v1alpha1"

	"github.com/vkubelet/vkubelet/e2e/expect"
	"github.com/vkubelet/vkubelet/e2e/harness"
	"github.com/vkubelet/vkubelet/e2e/slurmsite"
	"github.com/vkubelet/vkubelet/provider/slurm/spool"
)

func TestLogIsFollowedAcrossRotationsAndOutlivesItsJob(t *testing.T) {
	t.Parallel()
	n := startNode(t, "VKUBELET_POD_LOG_MAX_SIZE=64Ki", "VKUBELET_POD_LOG_MAX_FILES=100")
	const lines = 50000
	want := bytes.NewBufferString("begun\n")
	for i := range lines {
		fmt.Fprintln(want, i+1)
	}
	pod := n.pod("counter", fmt.Sprint(`if mkdir /scratch/ran 2>/dev/null; then echo crashed; exit 1; fi; echo begun; await go; seq `, lines))
	pod.Spec.RestartPolicy = v1.RestartPolicyOnFailure
	pod = n.Await(n.Create(pod), "run again", func(pod *v1.Pod) bool { return harness.Restarted(pod) && harness.Running("main")(pod) })
	expect.Equal(t, "the previous log", n.Kubectl("logs", pod.Name, "--previous"), "crashed\n")

	follower := n.Command("logs", "--follow", pod.Name)
	followed := harness.Follow(t, follower)
	followed.Await(t, "begun\n")
	n.Release("go")
	expect.NoError(t, follower.Wait())
	expect.Equal(t, "the followed log", followed.String(), want.String())

	n.Await(pod, "finish", harness.Finished)
	n.awaitNoJobs()
	n.Kill()
	n.Start()
	rotated, _ := filepath.Glob(filepath.Join(spool.JobDir(n.awaitJob(pod).workDir).Logs(), "main", "1.log.*"))
	expect.Equal(t, "the log was rotated", len(rotated) > 1, true)
	expect.Equal(t, "the log after the job", n.Kubectl("logs", "--follow", pod.Name), want.String())
	expect.Equal(t, "its tail", n.Kubectl("logs", "--tail=1", pod.Name), fmt.Sprintln(lines))
	expect.Equal(t, "the previous log after the job", n.Kubectl("logs", pod.Name, "--previous"), "crashed\n")
}

func TestFollowedLogEndsWholeWhenItsJobIsKilled(t *testing.T) {
	t.Parallel()
	n := startNode(t)
	pod := n.Await(n.Create(n.pod("killed", "echo one; "+idle)), "be Ready", harness.Ready)
	follower := n.Command("logs", "--follow", pod.Name)
	followed := harness.Follow(t, follower)
	followed.Await(t, "one\n")
	runAs(t, slurmsite.User(), "scancel", "--signal=KILL", "--batch", n.awaitJob(pod).id)
	expect.NoError(t, follower.Wait())
	expect.Equal(t, "the followed log", followed.String(), "one\n")
}

func TestStreamsReachAJobThoughStrangersCrowdThePort(t *testing.T) {
	t.Parallel()
	n := startNode(t)
	pod := n.pod("shell", harness.EchoScript+"; exit 7")
	harness.MainOf(pod).Stdin = true
	harness.MainOf(pod).StdinOnce = true
	pod = n.Await(n.Create(pod), "be Ready", harness.Ready)

	// The streams then run over the job's second connection.
	n.Kill()
	n.Start()
	var agent struct{ Addresses []string }
	published, err := os.ReadFile(filepath.Join(n.awaitJob(pod).workDir, "../../agent.json"))
	expect.NoError(t, errors.Join(err, json.Unmarshal(published, &agent)))
	_, port, _ := net.SplitHostPort(agent.Addresses[0])
	var stranger net.Conn
	for range 400 {
		stranger, err = net.Dial("tcp", net.JoinHostPort("127.0.0.1", port))
		expect.NoError(t, err)
		defer stranger.Close()
	}
	_, err = fmt.Fprintf(stranger, "SSH-2.0-vkubelet_1 %s guess\r\n", pod.UID)
	expect.NoError(t, err)
	expect.NoError(t, stranger.SetDeadline(time.Now().Add(expect.Patience)))
	answer, err := io.ReadAll(stranger)
	expect.NoError(t, err)
	expect.Equal(t, "what a stranger is told", string(answer), "")

	failed := harness.Execute(t, n.Command("exec", pod.Name, "--", "sh", "-c", "echo out; echo err >&2; exit 3"))
	expect.Equal(t, "exec's output and code", fmt.Sprint(failed.Stdout, failed.Code), "out\n3")
	expect.Contains(t, "exec's errors", failed.Stderr, "err\n")
	harness.UseTerminal(t, n.Command("exec", "-it", pod.Name, "--", "sh", "-c", harness.TerminalScript))

	content := make([]byte, 24<<20)
	_, _ = rand.Read(content)
	sent, received := filepath.Join(t.TempDir(), "sent"), filepath.Join(t.TempDir(), "received")
	expect.NoError(t, os.WriteFile(sent, content, 0o600))
	n.Kubectl("cp", sent, pod.Name+":/tmp/large")
	n.Kubectl("cp", pod.Name+":/tmp/large", received)
	copied, err := os.ReadFile(received)
	expect.NoError(t, err)
	expect.Equal(t, "the file came back as it went", bytes.Equal(copied, content), true)

	expect.Eventually(t, "the pod's usage", func(context.Context) error {
		var summary stats.Summary
		expect.NoError(t, json.Unmarshal([]byte(n.Fetch("/stats/summary")), &summary))
		if len(summary.Pods) != 1 || *summary.Pods[0].Memory.WorkingSetBytes == 0 {
			return fmt.Errorf("the pods are %+v", summary.Pods)
		}
		expect.Equal(t, "the node's memory", summary.Node.Memory.WorkingSetBytes, summary.Pods[0].Memory.WorkingSetBytes)
		return nil
	})

	// The attach ends with the container, and so with the job.
	harness.Converse(t, n.Command("attach", "-i", pod.Name))
	pod = n.Await(pod, "finish", harness.Finished)
	expect.Equal(t, "the container's end", harness.Ending(harness.StatusOf(pod, "main").State), "Error 7")
}

func TestQueuedPodSaysWhyItHasNoStreams(t *testing.T) {
	occupy(t, "--gres=gpu:2")
	n := startNode(t)
	pod := n.pod("queued", idle)
	harness.MainOf(pod).Resources.Limits = v1.ResourceList{"nvidia.com/gpu": resource.MustParse("1")}
	pod = n.Await(n.Create(pod), "be queued", harness.Waiting("Queued"))
	expect.Contains(t, "exec's refusal", harness.Execute(t, n.Command("exec", pod.Name, "--", "true")).Stderr, "Slurm job "+n.awaitJob(pod).id+" is pending")
	expect.Contains(t, "the log's refusal", harness.Execute(t, n.Command("logs", pod.Name)).Stderr, "is waiting to start: Queued")
}
