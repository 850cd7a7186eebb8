package plugin

import (
	"fmt"
	"net/http"
	"testing"
	"time"

	v1 "k8s.io/api/core/v1"

	"github.com/vkubelet/vkubelet/provider"
	"github.com/vkubelet/vkubelet/provider/providertest"
)

// These are lines of the Slurm plugin's job script.
const (
	initStarts = "This pod pod/u has been submitted to SLURM node n1.\n2026-01-02T03:04:05+00:00 Running init container init...\n"
	initFails  = initStarts + "2026-01-02T03:04:06+00:00 InitContainer init failed with status 25\n"
	mainStarts = initStarts + "2026-01-02T03:04:06+00:00 Running in background main pid 7...\n2026-01-02T03:04:06+00:00 Waiting for container main pid 7...\n"
)

func mainEnds(code int) string {
	return mainStarts + fmt.Sprintf("2026-01-02T03:04:09+00:00 Container main pid 7 ended with status %d.\n"+
		"2026-01-02T03:04:09+00:00 End of script, highest exit code %[1]d...\n", code)
}

// unstarted is what the Slurm plugin says both of a job whose node boots and of a quick one.
func unstarted() string {
	return fmt.Sprintf(`{"terminated":{"exitCode":0,"startedAt":null,"finishedAt":%q}}`, time.Now().Format(time.RFC3339))
}

// startIn submits a pod with an init container, whose job is first reported in the given state.
func startIn(b *batchSystem, agent *providertest.Agent, state string) *providertest.Pod {
	spec := newPod()
	spec.Spec.InitContainers = []v1.Container{{Name: "init"}}
	pod := agent.Add(spec)
	b.on("/create", func(w http.ResponseWriter, _ *http.Request, _ http.HandlerFunc) {
		b.set(pod, state)
		fmt.Fprint(w, `{"PodJID":"42"}`)
	})
	pod.Sync()
	return pod
}

func TestSuccessNeedsEvidence(t *testing.T) {
	t.Parallel()
	const unknown = "ContainerStatusUnknown:137"
	for name, c := range map[string]struct {
		dialect          Dialect
		seenRunning      bool
		state, log, want string
	}{
		"a quick job":                 {Portable, false, unstarted(), mainEnds(0), "Succeeded Completed:0 Completed:0"},
		"a quick job with any output": {Portable, false, unstarted(), "hello\n", "Succeeded Completed:0 Completed:0"},
		"a plugin without times":      {Portable, false, exit0, "", "Succeeded Completed:0 Completed:0"},
		"a plugin taken at its word":  {Plain, false, unstarted(), "", "Succeeded Completed:0 Completed:0"},
		"a silent job that was seen":  {Portable, true, unstarted(), "", "Succeeded Completed:0 Completed:0"},
		"a failed container":          {Slurm, true, exit3, mainEnds(3), "Failed Completed:0 Error:3"},
		"a failed init container":     {Portable, true, exit0, initFails, "Failed Error:25 PodInitializing"},
		"a failure without a log":     {Portable, true, exit3, "", "Failed " + unknown + " Error:3"},
		"a job cancelled during init": {Slurm, true, exit3, initStarts, "Failed " + unknown + " Error:3"},
		"a node that failed":          {Slurm, true, exit0, mainStarts, "Failed Completed:0 " + unknown},
		"a kubelet's order":           {Kubernetes, true, exit3, "", "Failed Completed:0 Error:3"},
	} {
		t.Run(name, func(t *testing.T) {
			b, agent := setUpAs(t, c.dialect)
			b.on("/getLogs", answer(http.StatusOK, c.log))
			pod := startIn(b, agent, map[bool]string{true: running, false: c.state}[c.seenRunning])
			if c.seenRunning {
				pod.AwaitReady()
				b.set(pod, c.state)
			}
			status := pod.AwaitFinished()
			if got := summary(containers{status.InitContainers, status.Containers}); got != c.want {
				t.Errorf("got %q, want %q", got, c.want)
			}
		})
	}
}

func TestJobWhoseNodeBootsWaits(t *testing.T) {
	b, agent := setUp(t)
	b.on("/getLogs", answer(http.StatusOK, ""))
	pod := startIn(b, agent, unstarted())
	waits := func(s provider.Status) bool { return s.Finished() || s.Reason == reasonNotStarted }
	pod.Await("waiting", waits)
	failOver(t, agent)
	b.awaitPolls(t, 20)
	if status := pod.Await("still waiting", waits); status.Phase != v1.PodPending {
		t.Fatalf("got %+v", status)
	}

	// The job starts, but one more report comes from the plugin's cache.
	b.on("/getLogs", func(w http.ResponseWriter, _ *http.Request, _ http.HandlerFunc) {
		b.set(pod, running)
		fmt.Fprint(w, mainStarts)
	})
	if status := pod.AwaitReady(); status.Reason != "" {
		t.Errorf("got %+v", status)
	}
}

func TestJobThatNeverStartedCanBeDeleted(t *testing.T) {
	b, agent := setUp(t)
	pod := startIn(b, agent, unstarted())
	pod.Await("waiting", func(s provider.Status) bool { return s.Reason == reasonNotStarted })
	pod.Stop(0)
	if status := pod.AwaitFinished(); status.Phase != v1.PodFailed || b.has(pod) {
		t.Errorf("got %+v", status)
	}
}

func TestContainersOutputIsNotTheScripts(t *testing.T) {
	script, ok := parseScript(mainEnds(3) + initFails)
	if !ok || script.initFailed() || len(script.Containers) != 1 {
		t.Errorf("got %+v", script)
	}
}
