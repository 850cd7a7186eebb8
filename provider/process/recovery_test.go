package process_test

import (
	"errors"
	"os"
	"path/filepath"
	"slices"
	"strings"
	"syscall"
	"testing"

	v1 "k8s.io/api/core/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"

	"github.com/vkubelet/vkubelet/provider"
	"github.com/vkubelet/vkubelet/provider/keeper"
	"github.com/vkubelet/vkubelet/provider/providertest"
)

func recordOf(agent *providertest.Agent, pod *v1.Pod) string {
	return filepath.Join(agent.Host.StateDir, "pods", string(pod.UID)+".json")
}

func TestDamagedRecordIsReportedAndThenRebuilt(t *testing.T) {
	t.Parallel()
	agent := providertest.NewAgent(t, open(false))
	pod := agent.Start(shellPod("kept", "exec sleep 600"))
	before := pod.AwaitReady().Containers[0]
	agent.Close()
	record := recordOf(agent, pod.Spec)
	if err := os.WriteFile(record, []byte(`{"pod":`), 0o600); err != nil {
		t.Fatal(err)
	}
	if _, err := open(false)(t.Context(), agent.Host); err == nil || !strings.Contains(err.Error(), record+" is damaged") {
		t.Errorf("got %v", err)
	}
	if err := os.Remove(record); err != nil {
		t.Fatalf("the record was not kept: %v", err)
	}
	agent.Reopen()
	pod.Sync()
	if after := pod.AwaitReady().Containers[0]; after.ContainerID != before.ContainerID || !after.State.Running.StartedAt.Equal(&before.State.Running.StartedAt) {
		t.Errorf("the container was %v and is %v", before, after)
	}
}

func TestPodWithNoRecordAndNoSpecIsStillRemoved(t *testing.T) {
	t.Parallel()
	agent := providertest.NewAgent(t, open(false))
	pod := agent.Start(shellPod("gone", "exec sleep 600"))
	pod.AwaitReady()
	agent.Close()
	if err := os.Remove(recordOf(agent, pod.Spec)); err != nil {
		t.Fatal(err)
	}
	agent.Reopen()
	if !slices.Contains(agent.List(), pod.Spec.UID) {
		t.Fatal("the pod is not listed")
	}
	pod.Spec = &v1.Pod{ObjectMeta: metav1.ObjectMeta{UID: pod.Spec.UID}}
	pod.Stop(0)
	if code := pod.AwaitFinished().Containers[0].State.Terminated.ExitCode; code != 143 {
		t.Errorf("exit code %d, want that of SIGTERM", code)
	}
	pod.Remove()
	for _, dir := range []string{"pods", "sandboxes", "logs", "keeper/tasks"} {
		if left, err := os.ReadDir(filepath.Join(agent.Host.StateDir, dir)); err != nil || len(left) > 0 {
			t.Errorf("%s holds %v, %v", dir, left, err)
		}
	}
}

func TestFailureWhileClosedKeepsItsMessageFromTheLog(t *testing.T) {
	t.Parallel()
	agent := providertest.NewAgent(t, open(false))
	spec := shellPod("unseen", "trap 'echo bye; exit 3' TERM; echo set; sleep 600 & wait")
	spec.Spec.Containers[0].TerminationMessagePolicy = v1.TerminationMessageFallbackToLogsOnError
	pod := agent.Start(spec)
	pod.AwaitReady()
	id := string(pod.Spec.UID) + "_main_0"
	pod.AwaitLog("main", "set")
	agent.Close()

	client, err := keeper.Open(keeper.Config{StateDir: agent.Host.StateDir, Log: agent.Host.Log, Changed: func(string) {}})
	if err != nil {
		t.Fatal(err)
	}
	if err := client.Signal(t.Context(), id, syscall.SIGTERM); err != nil {
		t.Fatal(err)
	}
	// An attach lasts until the end is on record, and fails if it already is.
	if err := client.Attach(t.Context(), id, provider.Streams{}); err != nil && !errors.Is(err, provider.ErrNotRunning) {
		t.Fatal(err)
	}
	agent.Reopen()
	if exit := pod.AwaitFinished().Containers[0].State.Terminated; exit.ExitCode != 3 || exit.Message != "set\nbye\n" {
		t.Errorf("got %+v", exit)
	}
}

func TestPodFollowsTheNodesNewAddress(t *testing.T) {
	t.Parallel()
	agent := providertest.NewAgent(t, open(false))
	pod := agent.Start(shellPod("moved", "exec sleep 600"))
	pod.AwaitReady()
	agent.Host.NodeIP, agent.Host.NodeSecondIP = "127.0.0.9", "::1"
	agent.Reopen()
	if ips := pod.Sync().PodIPs; !slices.Equal(ips, []string{"127.0.0.9", "::1"}) {
		t.Errorf("got %v", ips)
	}
	later := agent.Start(shellPod("later", "exec sleep 600"))
	later.AwaitReady()
	if ips := later.Sync().PodIPs; !slices.Equal(ips, []string{"127.0.0.9", "::1"}) {
		t.Errorf("a new pod got %v", ips)
	}
}
