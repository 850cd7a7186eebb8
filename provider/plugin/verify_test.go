package plugin

import (
	"fmt"
	"net/http"
	"slices"
	"strings"
	"sync/atomic"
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
	much := strings.Repeat("x", maxReply) + "\n"
	for name, c := range map[string]struct {
		dialect          Dialect
		seenRunning      bool
		state, log, want string
	}{
		"a quick job":                          {Portable, false, unstarted(), mainEnds(0), "Succeeded Completed:0 Completed:0"},
		"a quick job with any output":          {Portable, false, unstarted(), "hello\n", "Succeeded Completed:0 Completed:0"},
		"a plugin without times":               {Portable, false, exit0, "", "Succeeded Completed:0 Completed:0"},
		"a plugin taken at its word":           {Plain, false, unstarted(), "", "Succeeded Completed:0 Completed:0"},
		"a silent job that was seen":           {Portable, true, unstarted(), "", "Succeeded Completed:0 Completed:0"},
		"a failed container":                   {Slurm, true, exit3, mainEnds(3), "Failed Completed:0 Error:3"},
		"a failed init container":              {Portable, true, exit0, initFails, "Failed Error:25 PodInitializing"},
		"a failure without a log":              {Portable, true, exit3, "", "Failed " + unknown + " Error:3"},
		"a job cancelled during init":          {Slurm, true, exit3, initStarts, "Failed " + unknown + " Error:3"},
		"a node that failed":                   {Slurm, true, exit0, mainStarts, "Failed Completed:0 " + unknown},
		"a job cancelled as its node boots":    {Slurm, true, exit0, "", "Failed " + unknown + " " + unknown},
		"a node that failed under much output": {Slurm, true, exit0, mainStarts + much, "Failed Completed:0 " + unknown},
		"a success after much output":          {Slurm, true, exit0, much + mainEnds(0), "Succeeded Completed:0 Completed:0"},
		"a silent job with only its end":       {Portable, false, strings.Replace(unstarted(), `"startedAt":null,`, "", 1), "", "Succeeded Completed:0 Completed:0"},
		"a script that logs elsewhere":         {Slurm, false, unstarted(), "\nreal\t0m0.1s\n", "Succeeded Completed:0 Completed:0"},
		"a kubelet's order":                    {Kubernetes, true, exit3, "", "Failed Completed:0 Error:3"},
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
			if got := summary(containerStatuses{status.InitContainers, status.Containers}); got != c.want {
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
	log, err := scriptLines(strings.NewReader(mainEnds(3) + initFails))
	if script, ok := parseScript(log); err != nil || !ok || script.initFailed() || len(script.Containers) != 1 {
		t.Errorf("got %+v", script)
	}
}

func TestSilentQuickJobWithAnIDSucceeds(t *testing.T) {
	b, agent := setUp(t)
	b.on("/status", func(w http.ResponseWriter, r *http.Request, _ http.HandlerFunc) {
		b.mu.Lock()
		defer b.mu.Unlock()
		fmt.Fprint(w, strings.ReplaceAll(b.statusOf(bodyOf[[]v1.Pod](r)), `"JID":""`, `"JID":"42"`))
	})
	if status := startIn(b, agent, unstarted()).AwaitFinished(); status.Phase != v1.PodSucceeded {
		t.Errorf("got %+v", status)
	}
}

func TestUnreadLogConfirmsNothing(t *testing.T) {
	b, agent := setUpAs(t, Slurm)
	b.on("/getLogs", hangUp)
	pod := startIn(b, agent, running)
	pod.AwaitReady()
	b.set(pod, exit0)
	b.awaitPolls(t, 20)
	b.on("/getLogs", answer(http.StatusOK, initFails))
	status := pod.AwaitFinished()
	if got := summary(containerStatuses{status.InitContainers, status.Containers}); got != "Failed Error:25 PodInitializing" {
		t.Errorf("got %q", got)
	}
}

func TestJobThatSlurmHasPurgedFails(t *testing.T) {
	t.Parallel()
	for log, want := range map[string]string{
		"":        "Failed ContainerStatusUnknown:137 ContainerStatusUnknown:137",
		initFails: "Failed Error:25 PodInitializing",
	} {
		t.Run(want, func(t *testing.T) {
			b, agent := setUpAs(t, Slurm)
			b.on("/getLogs", answer(http.StatusOK, log))
			other := startReady(agent, 1)[0]
			pod := startIn(b, agent, `{"waiting":{}}`)
			b.on("/status", func(w http.ResponseWriter, r *http.Request, usual http.HandlerFunc) {
				if slices.ContainsFunc(bodyOf[[]v1.Pod](r), func(p v1.Pod) bool { return p.UID == pod.Spec.UID }) {
					http.Error(w, fmt.Sprintf("unable to retrieve container status: open /jobs/default-%s/run-main.status: no such file or directory", pod.Spec.UID),
						http.StatusInternalServerError)
					return
				}
				usual(w, r)
			})
			status := pod.AwaitFinished()
			if got := summary(containerStatuses{status.InitContainers, status.Containers}); got != want || other.Sync().Phase != v1.PodRunning {
				t.Errorf("got %q, and the other pod %+v", got, other.Sync())
			}
		})
	}
}

func TestCancelledSlurmJobGetsItsKillWait(t *testing.T) {
	b, agent := setUpAs(t, Slurm)
	var cancelledAt atomic.Pointer[time.Time]
	b.on("/delete", after(func(http.ResponseWriter, *http.Request, http.HandlerFunc) { cancelledAt.Store(new(time.Now())) }))
	pod := startReady(agent, 1)[0]
	pod.Stop(0)
	pod.AwaitFinished()
	if waited := time.Since(*cancelledAt.Load()); waited < settingsFor(t, b.URL).settle {
		t.Errorf("the pod ended %s after the plugin forgot its job", waited)
	}
}
