package plugin

import (
	"context"
	"errors"
	"net"
	"net/http"
	"os"
	"path/filepath"
	"strings"
	"sync"
	"sync/atomic"
	"testing"

	v1 "k8s.io/api/core/v1"

	"github.com/vkubelet/vkubelet/provider"
	"github.com/vkubelet/vkubelet/provider/providertest"
)

func TestJobWithALostAnswerIsAdopted(t *testing.T) {
	t.Parallel()
	for name, q := range map[string]quirk{
		"time-out":  hang,
		"hang-up":   hangUp,
		"504":       answer(http.StatusGatewayTimeout, "sbatch: warning"),
		"409":       answer(http.StatusConflict, ""),
		"empty 200": answer(http.StatusOK, ""),
		"other pod": answer(http.StatusOK, `{"PodUID":"other","PodJID":"1"}`),
		"endless":   flood,
		"redirect": func(w http.ResponseWriter, r *http.Request, _ http.HandlerFunc) {
			http.Redirect(w, r, "/create", http.StatusTemporaryRedirect)
		},
	} {
		t.Run(name, func(t *testing.T) {
			b, agent := setUp(t)
			b.on("/create", after(q))
			pod := agent.Start(newPod())
			pod.AwaitReady()
			awaitJournal(t, agent, pod, provider.Submitted)
			b.wantJobs(t, pod, 1)
		})
	}
}

func TestUnknownOutcomeIsReportedAndNeverRetried(t *testing.T) {
	b, agent := setUp(t)
	b.on("/create", answer(http.StatusGatewayTimeout, "sbatch: invalid partition"))
	pod := agent.Start(newPod())
	status := pod.AwaitFinished()
	if status.Phase != v1.PodFailed || status.Reason != reasonUnknown || !strings.Contains(status.Message, "invalid partition") {
		t.Errorf("got %+v", status)
	}
	if creates, deletes := len(b.received("/create")), len(b.received("/delete")); creates != 1 || deletes != 1 {
		t.Errorf("got %d creates and %d deletes, want one of each", creates, deletes)
	}

	b.set(pod, running)
	pod.Remove()
	eventually(t, "a job that turned up late to be deleted", func() bool { return !b.has(pod) })
}

func TestOutageDoesNotCountTowardsGivingUp(t *testing.T) {
	b, agent := setUp(t)
	b.on("/create", after(func(w http.ResponseWriter, _ *http.Request, _ http.HandlerFunc) {
		b.on("/status", answer(http.StatusServiceUnavailable, ""))
		w.WriteHeader(http.StatusInternalServerError)
	}))
	pod := agent.Start(newPod())
	awaitWaiting(pod, reasonUnconfirmed)
	b.awaitPolls(t, 60)
	b.on("/status", nil)
	pod.AwaitReady()
	b.wantJobs(t, pod, 1)
}

// failOver opens the provider as a standby does, with nothing but the journal.
func failOver(t *testing.T, agent *providertest.Agent) {
	t.Helper()
	agent.Close()
	if err := os.RemoveAll(filepath.Join(agent.Host.StateDir, "plugin")); err != nil {
		t.Fatal(err)
	}
	agent.Reopen()
}

func TestStandbyAdoptsAJobWhoseRecordWasNeverWritten(t *testing.T) {
	b, agent := setUp(t)
	b.on("/create", func(w http.ResponseWriter, r *http.Request, usual http.HandlerFunc) {
		agent.Journal.SetError(errors.New("away"))
		usual(w, r)
	})
	pod := agent.Start(newPod())
	eventually(t, "the job", func() bool { return b.has(pod) })
	failOver(t, agent)
	if entry := agent.Journal.Of(pod.Spec.UID); entry.Stage != provider.Submitting {
		t.Fatalf("the journal has %+v", entry)
	}
	agent.Journal.SetError(nil)
	pod.AwaitReady()
	awaitJournal(t, agent, pod, provider.Submitted)
	b.wantJobs(t, pod, 1)
}

func TestStandbyAdoptsCancelsAndCleansUp(t *testing.T) {
	b, agent := setUp(t)
	live, done := agent.Start(newPod()), agent.Start(newPod())
	before := live.AwaitReady()
	done.AwaitReady()
	b.set(done, exit3)
	done.AwaitFinished()

	failOver(t, agent)
	if after := live.Sync(); after.Phase != v1.PodRunning || !after.Containers[0].State.Running.StartedAt.Equal(&before.Containers[0].State.Running.StartedAt) {
		t.Errorf("the running pod became %+v", after)
	}
	if after := done.Stop(0); after.Phase != v1.PodFailed || after.Containers[0].State.Terminated.ExitCode != 3 || !b.has(done) {
		t.Errorf("the finished pod became %+v, or lost its logs", after)
	}
	done.Remove()
	live.Stop(0)
	live.AwaitFinished()
	eventually(t, "both jobs to be deleted", func() bool { return !b.has(live) && !b.has(done) })
	b.wantJobs(t, live, 1)
}

func TestAnotherAgentsAttempt(t *testing.T) {
	t.Parallel()
	theirs := provider.Submission{Stage: provider.Submitting, Detail: "theirs"}
	start := func(t *testing.T) (*batchSystem, *providertest.Agent, *providertest.Pod) {
		b, agent := setUp(t)
		pod := agent.Add(newPod())
		if _, err := agent.Journal.Swap(t.Context(), pod.Spec, provider.Submission{}, theirs); err != nil {
			t.Fatal(err)
		}
		awaitWaiting(pod, reasonUnconfirmed)
		return b, agent, pod
	}
	t.Run("is never repeated", func(t *testing.T) {
		b, _, pod := start(t)
		if status := pod.AwaitFinished(); status.Reason != reasonUnknown {
			t.Errorf("got %+v", status)
		}
		b.wantJobs(t, pod, 0)
	})
	t.Run("is repeated once withdrawn", func(t *testing.T) {
		b, agent, pod := start(t)
		if _, err := agent.Journal.Swap(t.Context(), pod.Spec, theirs, provider.Submission{Stage: provider.NotSubmitted}); err != nil {
			t.Fatal(err)
		}
		pod.AwaitReady()
		b.wantJobs(t, pod, 1)
	})
}

// withJournal opens the provider on another journal than the agent's.
func withJournal(opts *Settings, wrap func(provider.Journal) provider.Journal) provider.Open {
	return func(ctx context.Context, host provider.Host) (provider.Provider, error) {
		host.Journal = wrap(host.Journal)
		return opts.Open(ctx, host)
	}
}

func TestRacingAgentsSubmitOnce(t *testing.T) {
	t.Parallel()
	b := newBatchSystem(t)
	opts := settingsFor(t, b.URL)
	first := providertest.NewAgent(t, opts.Open)
	second := providertest.NewAgent(t, withJournal(opts, func(provider.Journal) provider.Journal { return first.Journal }))
	var pods []*providertest.Pod
	for range 10 {
		pod := first.Start(newPod())
		pods = append(pods, pod, second.Start(pod.Spec))
	}
	for _, pod := range pods {
		pod.AwaitReady()
		b.wantJobs(t, pod, 1)
	}
	for _, pod := range pods {
		b.set(pod, exit0)
	}
	for _, pod := range pods {
		pod.AwaitFinished()
	}
}

// lossyJournal records every change, but loses the answer to the first ones.
type lossyJournal struct {
	provider.Journal
	calls atomic.Int32
}

func (j *lossyJournal) Swap(ctx context.Context, pod *v1.Pod, old, next provider.Submission) (provider.Submission, error) {
	entry, err := j.Journal.Swap(ctx, pod, old, next)
	if j.calls.Add(1) <= 3 {
		return provider.Submission{}, errors.New("answer lost")
	}
	return entry, err
}

func TestNothingIsSentWithoutAClaim(t *testing.T) {
	t.Parallel()
	b := newBatchSystem(t)
	agent := providertest.NewAgent(t, withJournal(settingsFor(t, b.URL), func(j provider.Journal) provider.Journal { return &lossyJournal{Journal: j} }))
	pod := agent.Start(newPod())
	pod.AwaitReady()
	b.wantJobs(t, pod, 1)

	agent.Journal.SetError(errors.New("away"))
	pod = agent.Start(newPod())
	awaitWaiting(pod, reasonNotSubmitted)
	b.wantJobs(t, pod, 0)
	agent.Journal.SetError(nil)
	pod.AwaitReady()
	awaitJournal(t, agent, pod, provider.Submitted)
	if entry := agent.Journal.Of(pod.Spec.UID); entry.Detail != "42" {
		t.Errorf("the journal lacks the job's ID: %+v", entry)
	}
	b.wantJobs(t, pod, 1)
}

func TestPassingRefusalIsRetried(t *testing.T) {
	b, agent := setUp(t)
	b.on("/create", answer(http.StatusTooManyRequests, "queue full"))
	pod := agent.Start(newPod())
	if waiting := awaitWaiting(pod, reasonNotSubmitted); !strings.Contains(waiting.Message, "queue full") {
		t.Errorf("got %q", waiting.Message)
	}
	failOver(t, agent)
	b.on("/create", nil)
	pod.AwaitReady()
	b.wantJobs(t, pod, 1)
}

func TestRefusedPodIsRejected(t *testing.T) {
	b, agent := setUp(t)
	b.on("/create", answer(http.StatusUnprocessableEntity, "no such image"))
	pod := agent.Add(newPod())
	var rejection *provider.Rejection
	eventually(t, "the rejection", func() bool {
		_, err := agent.Provider.Sync(t.Context(), pod.Spec, pod.Inputs)
		return errors.As(err, &rejection)
	})
	if rejection.Reason != reasonRefused || !strings.Contains(rejection.Message, "no such image") || len(b.received("/create")) != 1 {
		t.Errorf("got %+v after %d requests", rejection, len(b.received("/create")))
	}
	awaitJournal(t, agent, pod, provider.NotSubmitted)
}

// hookedJournal calls a function before each swap.
type hookedJournal struct {
	provider.Journal
	before func()
}

func (j hookedJournal) Swap(ctx context.Context, pod *v1.Pod, old, next provider.Submission) (provider.Submission, error) {
	j.before()
	return j.Journal.Swap(ctx, pod, old, next)
}

func TestRequestThatNeverConnectedIsRetried(t *testing.T) {
	t.Parallel()
	dir, err := os.MkdirTemp("", "vk")
	if err != nil {
		t.Fatal(err)
	}
	t.Cleanup(func() { os.RemoveAll(dir) })
	socket, aside := filepath.Join(dir, "s"), filepath.Join(dir, "aside")
	b := unstartedBatchSystem(t)
	b.Listener.Close()
	if b.Listener, err = net.Listen("unix", socket); err != nil {
		t.Fatal(err)
	}
	b.Start()
	vanish := sync.OnceFunc(func() { _ = os.Rename(socket, aside) })
	agent := providertest.NewAgent(t, withJournal(settingsFor(t, "unix://"+socket),
		func(j provider.Journal) provider.Journal { return hookedJournal{j, vanish} }))

	pod := agent.Start(newPod())
	awaitWaiting(pod, reasonUnreachable)
	awaitJournal(t, agent, pod, provider.NotSubmitted)
	if err := os.Rename(aside, socket); err != nil {
		t.Fatal(err)
	}
	pod.AwaitReady()
	b.wantJobs(t, pod, 1)
}

// holdCreate makes /create wait before it makes the job, and then answer through q.
func holdCreate(b *batchSystem, q quirk) (arrived, proceed chan struct{}) {
	arrived, proceed = make(chan struct{}), make(chan struct{})
	b.on("/create", func(w http.ResponseWriter, r *http.Request, usual http.HandlerFunc) {
		close(arrived)
		<-proceed
		q(w, r, usual)
	})
	return arrived, proceed
}

func asUsual(w http.ResponseWriter, r *http.Request, usual http.HandlerFunc) { usual(w, r) }

func TestStopDuringASubmissionLeavesNoJob(t *testing.T) {
	t.Parallel()
	for name, q := range map[string]quirk{"answered": asUsual, "unanswered": after(hangUp)} {
		t.Run(name, func(t *testing.T) {
			b, agent := setUp(t)
			arrived, proceed := holdCreate(b, q)
			pod := agent.Start(newPod())
			<-arrived
			if pod.Stop(0).Finished() {
				t.Error("the pod finished while its job was being made")
			}
			close(proceed)
			pod.AwaitFinished()
			b.wantJobs(t, pod, 1)
			if b.has(pod) {
				t.Error("the job still runs")
			}
		})
	}
}

func TestShutdownLetsASubmissionFinish(t *testing.T) {
	t.Parallel()
	b := newBatchSystem(t)
	arrived, proceed := holdCreate(b, asUsual)
	opts := settingsFor(t, b.URL)
	agent := providertest.NewAgent(t, opts.Open)
	pod := agent.Start(newPod())
	<-arrived
	queue := agent.Provider.(*plugin).queue
	go func() {
		defer close(proceed)
		for !queue.ShuttingDown() {
			_ = opts.CheckBackend(context.Background()) // paces the loop
		}
	}()
	agent.Close()
	if entry := agent.Journal.Of(pod.Spec.UID); entry.Stage != provider.Submitted {
		t.Errorf("the journal has %+v", entry)
	}
}
