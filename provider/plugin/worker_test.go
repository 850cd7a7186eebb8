package plugin

import (
	"net/http"
	"sync"
	"sync/atomic"
	"testing"
	"time"

	"github.com/vkubelet/vkubelet/provider"
	"github.com/vkubelet/vkubelet/provider/providertest"
)

func TestNothingIsSentIntoAnUnnoticedOutage(t *testing.T) {
	t.Parallel()
	b := newBatchSystem(t)
	opts := settingsFor(t, b.URL)
	opts.PollPeriod = time.Hour
	agent := providertest.NewAgent(t, opts.Open)
	eventually(t, "the first ping", func() bool { return holds(agent, func(p *plugin) bool { return p.backend.pinged }) })
	// This is how a proxy answers for a plugin that is down.
	b.on("/status", answer(http.StatusBadGateway, ""))
	b.on("/create", answer(http.StatusBadGateway, ""))
	awaitWaiting(agent.Start(newPod()), reasonUnreachable)
	if sent := len(b.received("/create")); sent > 0 {
		t.Errorf("%d pods were sent", sent)
	}
}

func TestOutageInABurstLeavesOnePodInDoubt(t *testing.T) {
	b, agent := setUp(t)
	var taken atomic.Bool
	b.on("/create", func(w http.ResponseWriter, r *http.Request, usual http.HandlerFunc) {
		if !taken.Swap(true) {
			usual(w, r)
			return
		}
		b.on("/status", answer(http.StatusBadGateway, ""))
		w.WriteHeader(http.StatusBadGateway)
	})
	release := holdWrites(t, agent)
	for range 8 {
		agent.Start(newPod())
	}
	release()
	eventually(t, "the outage", func() bool { return holds(agent, func(p *plugin) bool { return p.backend.outage != nil }) })
	b.awaitPolls(t, 3)
	if sent := len(b.received("/create")); sent != 2 {
		t.Errorf("%d pods were sent, want one that was taken and one in doubt", sent)
	}
	b.on("/create", nil)
	b.on("/status", nil)
}

func holdWrites(t *testing.T, agent *providertest.Agent) (release func()) {
	p := agent.Provider.(*plugin)
	p.mu.Lock()
	defer p.mu.Unlock()
	return p.lockWrites(t.Context())
}

func holds(agent *providertest.Agent, condition func(*plugin) bool) bool {
	p := agent.Provider.(*plugin)
	p.mu.Lock()
	defer p.mu.Unlock()
	return condition(p)
}

func TestSlowClaimKeepsItsTurn(t *testing.T) {
	t.Parallel()
	b := newBatchSystem(t)
	opts := settingsFor(t, b.URL)
	opts.Timeout = time.Minute
	slow := sync.OnceFunc(func() { time.Sleep(createLockTimeout + 100*time.Millisecond) })
	agent := providertest.NewAgent(t, withJournal(opts, func(j provider.Journal) provider.Journal { return hookedJournal{j, slow} }))
	var open atomic.Int32
	b.on("/create", func(w http.ResponseWriter, r *http.Request, usual http.HandlerFunc) {
		if open.Add(1) > 1 {
			t.Error("two requests reached the plugin at once")
		}
		time.Sleep(50 * time.Millisecond)
		open.Add(-1)
		usual(w, r)
	})
	startReady(agent, 2)
}

func TestJobThatTurnsUpBeforeItsDeletionIsKept(t *testing.T) {
	b, agent := setUp(t)
	pod := agent.Add(newPod())
	if _, err := agent.Journal.Swap(t.Context(), pod.Spec, provider.Submission{}, provider.Submission{Stage: provider.Submitting, Detail: "theirs"}); err != nil {
		t.Fatal(err)
	}
	awaitWaiting(pod, reasonUnconfirmed)
	release := holdWrites(t, agent)
	eventually(t, "the search to end", func() bool {
		return holds(agent, func(p *plugin) bool { return p.jobs[pod.Spec.UID].searchTimedOut() })
	})
	b.awaitPolls(t, 2)
	b.set(pod, running)
	pod.AwaitReady()
	release()
	awaitJournal(t, agent, pod, provider.Submitted)
	if !b.has(pod) {
		t.Error("the running job was cancelled")
	}
}

func TestRestartDoesNotEndACancelledJobEarly(t *testing.T) {
	b, agent := setUp(t)
	pod := startReady(agent, 1)[0]
	b.on("/delete", answer(http.StatusOK, ""))
	pod.Stop(time.Hour)
	eventually(t, "the cancellation", func() bool {
		return holds(agent, func(p *plugin) bool { return p.jobs[pod.Spec.UID].state == stateCancelled })
	})
	agent.Reopen()
	eventually(t, "a poll", func() bool { return holds(agent, func(p *plugin) bool { return p.jobs[pod.Spec.UID].polls.tried }) })
	if pod.Stop(time.Hour).Finished() {
		t.Error("the pod finished while its job ran")
	}
	b.set(pod, exit3)
}
