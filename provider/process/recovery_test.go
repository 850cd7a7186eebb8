package process_test

import (
	"errors"
	"fmt"
	"os"
	"path/filepath"
	"regexp"
	"slices"
	"strconv"
	"strings"
	"sync"
	"sync/atomic"
	"syscall"
	"testing"
	"time"

	v1 "k8s.io/api/core/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"

	"github.com/vkubelet/vkubelet/provider"
	"github.com/vkubelet/vkubelet/provider/providertest"
	"github.com/vkubelet/vkubelet/provider/supervisor/keeper"
	"github.com/vkubelet/vkubelet/provider/supervisor/proc"
)

func recordOf(agent *providertest.Agent, pod *v1.Pod) string {
	return filepath.Join(agent.Host.StateDir, "pods", string(pod.UID)+".json")
}

func check(t *testing.T, err error) {
	t.Helper()
	if err != nil {
		t.Fatal(err)
	}
}

// expectNothingLeft closes the provider, which waits for the keeper to forget removed pods.
func expectNothingLeft(t *testing.T, agent *providertest.Agent) {
	t.Helper()
	agent.Close()
	for _, dir := range []string{"pods", "sandboxes", "p", "logs", "keeper/tasks"} {
		if left, err := os.ReadDir(filepath.Join(agent.Host.StateDir, dir)); err != nil || len(left) > 0 {
			t.Errorf("%s holds %v, %v", dir, left, err)
		}
	}
}

func hasEvent(agent *providertest.Agent, reason string) bool {
	return slices.ContainsFunc(agent.Events(), func(e provider.Event) bool { return e.Reason == reason })
}

func TestDamagedRecordIsSetAsideAndRebuilt(t *testing.T) {
	t.Parallel()
	for name, content := range map[string]string{"cut": `{"pod":`, "empty": "", "zeros": "\x00\x00\x00", "another's": `{"pod":{},"containers":{}}`} {
		t.Run(name, func(t *testing.T) {
			t.Parallel()
			agent := providertest.NewAgent(t, open(false))
			spec := shellPod("kept", "exec sleep 600")
			once := &v1.LifecycleHandler{Exec: &v1.ExecAction{Command: []string{"mkdir", "hooked"}}}
			spec.Spec.Containers[0].Lifecycle = &v1.Lifecycle{PostStart: once}
			pod := agent.Start(spec)
			before := pod.AwaitReady().Containers[0]
			agent.Close()
			record := recordOf(agent, pod.Spec)
			check(t, os.WriteFile(record, []byte(content), 0o600))

			// The second start finds only what the first has set aside.
			agent.Reopen()
			agent.Reopen()
			after := pod.Sync().Containers[0]
			if !after.Ready || after.ContainerID != before.ContainerID || !after.State.Running.StartedAt.Equal(&before.State.Running.StartedAt) {
				t.Errorf("the container was %v and is %v", before, after)
			}
			if kept, err := os.ReadFile(record + ".damaged"); string(kept) != content || err != nil || !hasEvent(agent, "DamagedRecord") {
				t.Errorf("set aside: %q, %v; events: %v", kept, err, agent.Events())
			}
			pod.Stop(0)
			pod.AwaitFinished()
			pod.Remove()
			expectNothingLeft(t, agent)
		})
	}
}

// rewriteRecords replaces text in the records of the supervisor and of the keeper.
func rewriteRecords(t *testing.T, agent *providertest.Agent, pattern string, replace func(string) string) {
	t.Helper()
	for _, glob := range []string{"pods/*.json", "keeper/tasks/*/*.json"} {
		paths, err := filepath.Glob(filepath.Join(agent.Host.StateDir, glob))
		check(t, err)
		for _, path := range paths {
			content, err := os.ReadFile(path)
			check(t, err)
			check(t, os.WriteFile(path, []byte(regexp.MustCompile(pattern).ReplaceAllStringFunc(string(content), replace)), 0o600))
		}
	}
}

func crashLooping(s provider.Status) bool {
	waiting := s.Containers[0].State.Waiting
	return waiting != nil && waiting.Reason == "CrashLoopBackOff"
}

// stepClock moves every time on record the other way, which looks the same to the next agent.
func stepClock(t *testing.T, agent *providertest.Agent, step time.Duration) {
	t.Helper()
	rewriteRecords(t, agent, `\d{4}-\d\d-\d\dT[^"]+`, func(text string) string {
		at, err := time.Parse(time.RFC3339Nano, text)
		check(t, err)
		return at.Add(-step).Format(time.RFC3339Nano)
	})
}

func TestProbesAndBackOffSurviveAStepOfTheClock(t *testing.T) {
	t.Parallel()
	for _, step := range []time.Duration{-1000 * time.Hour, 1000 * time.Hour} {
		t.Run(step.String(), func(t *testing.T) {
			t.Parallel()
			agent := providertest.NewAgent(t, open(false))
			healthy := filepath.Join(agent.Host.StateDir, "healthy")
			check(t, os.WriteFile(healthy, nil, 0o644))
			spec := shellPod("probed", "exec sleep 600")
			spec.Spec.Containers[0].ReadinessProbe = &v1.Probe{
				ProbeHandler:  v1.ProbeHandler{Exec: &v1.ExecAction{Command: []string{"test", "-e", healthy}}},
				PeriodSeconds: 1, FailureThreshold: 1, TimeoutSeconds: 30,
			}
			probed := agent.Start(spec)
			probed.AwaitReady()
			spec = shellPod("crashing", "exit 1")
			spec.Spec.RestartPolicy = v1.RestartPolicyAlways
			crashing := agent.Start(spec)
			crashed := crashing.Await("backing off", crashLooping).Containers[0].LastTerminationState.Terminated.FinishedAt

			agent.Close()
			stepClock(t, agent, step)
			check(t, os.Remove(healthy))
			agent.Reopen()

			probed.Await("unready", func(s provider.Status) bool { return !s.Containers[0].Ready })
			crashing.Await("restarted", func(s provider.Status) bool { return s.Containers[0].RestartCount == 2 })
			if waited := time.Since(crashed.Time); waited < 10*time.Second {
				t.Errorf("a back-off of 10 s was cut to %s", waited)
			}
		})
	}
}

func TestPowerCutIsNoCrash(t *testing.T) {
	t.Parallel()
	agent := providertest.NewAgent(t, open(false))
	spec := shellPod("server", "exec sleep 600")
	spec.Spec.RestartPolicy = v1.RestartPolicyAlways
	pod := agent.Start(spec)
	pod.AwaitReady()
	boot, err := proc.BootID()
	check(t, err)
	for cuts := range int32(3) {
		agent.Close()
		client, err := keeper.Open(keeper.Config{StateDir: agent.Host.StateDir, Log: agent.Host.Log})
		check(t, err)
		id := fmt.Sprint(pod.Spec.UID, "_main_", cuts)
		check(t, client.Signal(t.Context(), id, syscall.SIGKILL))
		_ = client.Attach(t.Context(), id, provider.Streams{}) // lasts until the end is on record
		check(t, client.Shutdown(t.Context()))
		check(t, os.Remove(filepath.Join(agent.Host.StateDir, "keeper", "tasks", id, "exit.json")))
		rewriteRecords(t, agent, boot, func(string) string { return "earlier" })
		// With no battery, the clock may come back far behind.
		stepClock(t, agent, -time.Duration(cuts)*time.Hour)

		agent.Reopen()
		back := pod.Await("back", func(s provider.Status) bool {
			if crashLooping(s) {
				t.Fatalf("after power cut %d: %s", cuts+1, s.Containers[0].State.Waiting.Message)
			}
			return s.Containers[0].Ready
		}).Containers[0]
		if exit := back.LastTerminationState.Terminated; back.RestartCount != cuts+1 || !exit.FinishedAt.After(exit.StartedAt.Time) {
			t.Errorf("after power cut %d: %v", cuts+1, back)
		}
	}
}

func TestHungKeeperHoldsUpNoRemoval(t *testing.T) {
	t.Parallel()
	agent := providertest.NewAgent(t, open(false))
	pod := agent.Start(shellPod("done", "true"))
	pod.AwaitFinished()
	lock, err := os.ReadFile(filepath.Join(agent.Host.StateDir, "keeper", "lock"))
	check(t, err)
	pid, err := strconv.Atoi(strings.Fields(string(lock))[0])
	check(t, err)
	check(t, syscall.Kill(pid, syscall.SIGSTOP))
	resume := sync.OnceFunc(func() { _ = syscall.Kill(pid, syscall.SIGCONT) })
	defer resume()

	pod.Remove()
	if listed := agent.List(); len(listed) > 0 {
		t.Errorf("still listed: %v", listed)
	}
	resume()
	expectNothingLeft(t, agent)
}

func TestPodsCPUCounterOutlastsItsContainers(t *testing.T) {
	t.Parallel()
	agent := providertest.NewAgent(t, open(false))
	spec := shellPod("busy", "exec sleep 600")
	burn := `i=0; while [ $((i += 1)) -lt 100000 ]; do :; done; echo $$; exec sleep 600`
	spec.Spec.Containers = append(spec.Spec.Containers, providertest.Shell("burner", "label", burn))
	pod := agent.Start(spec)
	pod.AwaitReady()
	pod.AwaitLog("burner", "\n")
	used := func() uint64 {
		summary, err := agent.Provider.(provider.StatsReader).Stats(t.Context())
		check(t, err)
		return *summary.Pods[0].CPU.UsageCoreNanoSeconds
	}
	before := used()
	log, err := pod.Logs("burner", provider.LogOptions{})
	check(t, err)
	pid, err := strconv.Atoi(strings.TrimSpace(log))
	check(t, err)
	check(t, syscall.Kill(pid, syscall.SIGKILL))
	pod.Await("without its burner", func(s provider.Status) bool { return s.Containers[1].State.Terminated != nil })
	after := used()
	agent.Reopen()
	if adopted := used(); before == 0 || after < before || adopted < after {
		t.Errorf("the counter went from %d to %d, and to %d under the next agent", before, after, adopted)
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
	expectNothingLeft(t, agent)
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
	// An agent that starts offline learns its addresses only later.
	var nodeIPs atomic.Value
	nodeIPs.Store([]string(nil))
	agent.Host.NodeIPs = func() []string { return nodeIPs.Load().([]string) }
	agent.Reopen()
	nodeIPs.Store([]string{"127.0.0.9", "::1"})
	if ips := pod.Sync().PodIPs; !slices.Equal(ips, []string{"127.0.0.9", "::1"}) {
		t.Errorf("got %v", ips)
	}
	later := agent.Start(shellPod("later", "exec sleep 600"))
	later.AwaitReady()
	if ips := later.Sync().PodIPs; !slices.Equal(ips, []string{"127.0.0.9", "::1"}) {
		t.Errorf("a new pod got %v", ips)
	}
}

// That is what logind does when the agent's user logs out.
func TestPodsStartAfreshWhenTheHostRemovesTheirSecrets(t *testing.T) {
	t.Parallel()
	agent := providertest.NewAgent(t, open(false))
	spec := shellPod("server", "exec sleep 600")
	spec.Spec.RestartPolicy = v1.RestartPolicyAlways
	mount(spec, emptyDir(), v1.VolumeMount{Name: "data", MountPath: "/data"})
	mount(spec, secret(), v1.VolumeMount{Name: "secret", MountPath: "/data/secret"})
	server, job := agent.Add(spec), agent.Start(shellPod("job", "exec sleep 600"))
	server.Inputs.SetFiles("secret", provider.File{Path: "key", Data: []byte("sesame\n"), Mode: 0o400})
	server.AwaitReady()
	job.AwaitReady()
	execIn(t, agent, server, "echo kept >data/file")

	check(t, os.RemoveAll(memoryOf(t, agent)))
	_, err := agent.Provider.Node(t.Context())
	check(t, err)
	server.Await("back", func(s provider.Status) bool { return s.Containers[0].RestartCount == 1 && s.Containers[0].Ready })
	if got := execIn(t, agent, server, "cat data/file data/secret/key"); got != "kept\nsesame\n" {
		t.Errorf("got %q", got)
	}
	if status := job.AwaitFinished(); status.Phase != v1.PodFailed || !strings.Contains(status.Message, "removed the pod's files") {
		t.Errorf("the pod that may not restart is %s: %s", status.Phase, status.Message)
	}
}
