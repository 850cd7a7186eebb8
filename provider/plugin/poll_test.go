package plugin

import (
	"encoding/json"
	"fmt"
	"net/http"
	"os"
	"path/filepath"
	"slices"
	"strings"
	"sync"
	"testing"
	"time"

	v1 "k8s.io/api/core/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"

	"github.com/vkubelet/vkubelet/provider"
	"github.com/vkubelet/vkubelet/provider/providertest"
)

func startReady(agent *providertest.Agent, count int) []*providertest.Pod {
	pods := make([]*providertest.Pod, count)
	for i := range pods {
		pods[i] = agent.Start(newPod())
	}
	for _, pod := range pods {
		pod.AwaitReady()
	}
	return pods
}

func TestPollsAreBatched(t *testing.T) {
	b, agent := setUp(t)
	startReady(agent, 5)
	b.awaitPolls(t, 2)
	before := len(b.received("/status"))
	b.awaitPolls(t, 5)
	for _, body := range b.received("/status")[before:] {
		var pods []v1.Pod
		if err := json.Unmarshal([]byte(body), &pods); err != nil || (len(pods) != 0 && len(pods) != 5) {
			t.Errorf("a request asked about %d of 5 pods; error %v", len(pods), err)
		}
	}
}

func TestOnePodHarmsNoOther(t *testing.T) {
	t.Parallel()
	// spoil fails every request that asks about the bad pod.
	spoil := func(q quirk) func(*batchSystem, *providertest.Pod) {
		return func(b *batchSystem, bad *providertest.Pod) {
			b.on("/status", func(w http.ResponseWriter, r *http.Request, usual http.HandlerFunc) {
				if slices.ContainsFunc(bodyOf[[]v1.Pod](r), func(pod v1.Pod) bool { return pod.UID == bad.Spec.UID }) {
					q(w, r, usual)
				} else {
					usual(w, r)
				}
			})
		}
	}
	for name, harm := range map[string]func(*batchSystem, *providertest.Pod){
		"forgotten":   func(b *batchSystem, bad *providertest.Pod) { b.set(bad, "") },
		"wrong types": func(b *batchSystem, bad *providertest.Pod) { b.set(bad, `{"terminated":{"exitCode":"x"}}`) },
		"broken JSON": func(b *batchSystem, bad *providertest.Pod) { b.set(bad, `{"running":`) },
		"404":         spoil(answer(http.StatusNotFound, "")),
		"hang-up":     spoil(hangUp),
		"500 and a cache": func(b *batchSystem, bad *providertest.Pod) {
			var mu sync.Mutex
			var cache string
			var filled time.Time
			b.on("/status", func(w http.ResponseWriter, r *http.Request, _ http.HandlerFunc) {
				mu.Lock()
				defer mu.Unlock()
				switch pods := bodyOf[[]v1.Pod](r); {
				case len(pods) == 0:
					return
				case time.Since(filled) < 100*time.Millisecond:
				case slices.ContainsFunc(pods, func(pod v1.Pod) bool { return pod.UID == bad.Spec.UID }):
					w.WriteHeader(http.StatusInternalServerError)
					return
				default:
					b.mu.Lock()
					cache, filled = b.statusOf(pods), time.Now()
					b.mu.Unlock()
				}
				fmt.Fprint(w, cache)
			})
		},
	} {
		t.Run(name, func(t *testing.T) {
			b, agent := setUp(t)
			pods := startReady(agent, 7)
			bad, others := pods[0], pods[1:]
			harm(b, bad)
			status := bad.Await("missed", func(s provider.Status) bool { return s.Reason == "JobNotReported" })
			if status.Phase != v1.PodRunning {
				t.Errorf("absence made the pod %s", status.Phase)
			}
			for _, pod := range others {
				b.set(pod, exit0)
			}
			for _, pod := range others {
				if status := pod.AwaitFinished(); status.Phase != v1.PodSucceeded || status.Reason != "" {
					t.Errorf("another pod ended as %+v", status)
				}
			}
			b.on("/status", nil)
			b.set(bad, running)
			bad.Await("reported again", func(s provider.Status) bool { return s.Reason == "" })
		})
	}
}

func TestPluginThatAnswersForTheFirstPodOnly(t *testing.T) {
	b, agent := setUp(t)
	b.on("/status", func(w http.ResponseWriter, r *http.Request, _ http.HandlerFunc) {
		pods := bodyOf[[]v1.Pod](r)
		b.mu.Lock()
		defer b.mu.Unlock()
		fmt.Fprint(w, b.statusOf(pods[:min(1, len(pods))]))
	})
	startReady(agent, 4)
}

func TestOutageFailsNoPodAndSubmitsNothing(t *testing.T) {
	t.Parallel()
	for name, q := range map[string]quirk{"503": answer(http.StatusServiceUnavailable, ""), "silence": hang, "endless": flood} {
		t.Run(name, func(t *testing.T) {
			b, agent := setUp(t)
			old := startReady(agent, 1)[0]
			unreachable := func() bool {
				info, err := agent.Provider.Node(t.Context())
				return err == nil && info.Unreachable != nil && info.Unreachable.Message != ""
			}
			b.on("/status", q)
			eventually(t, "the outage", unreachable)
			agent.Reopen()
			fresh := agent.Start(newPod())
			awaitWaiting(fresh, reasonUnreachable)
			if status := old.Sync(); status.Phase != v1.PodRunning || !status.Containers[0].Ready {
				t.Errorf("the running pod became %+v", status)
			}
			if info, _ := agent.Provider.Node(t.Context()); info.Capacity != nil {
				t.Errorf("a plugin that never answered has the capacity %v", info.Capacity)
			}
			b.wantJobs(t, fresh, 0)

			b.on("/status", nil)
			fresh.AwaitReady()
			if unreachable() {
				t.Error("the outage did not end")
			}
		})
	}
}

func TestCapacityIsTheMostThatAPingGave(t *testing.T) {
	b, agent := setUp(t)
	for _, cpu := range []string{"8", "2", "-1", "1e999999999", "many"} {
		b.on("/status", answer(http.StatusOK, `{"resources":{"cpu":"`+cpu+`","accelerators":[
			{"resourceType":"nvidia.com/gpu","available":"4"},{"resourceType":"bad name/x","available":"1"}]}}`))
		b.awaitPolls(t, 2)
	}
	info, _ := agent.Provider.Node(t.Context())
	if gpus := info.Capacity["nvidia.com/gpu"]; info.Capacity.Cpu().Value() != 8 || gpus.Value() != 4 || len(info.Capacity) != 5 {
		t.Errorf("got %v", info.Capacity)
	}
}

func TestPodIsNotFinishedWhileDeleteFails(t *testing.T) {
	b, agent := setUp(t)
	pod := startReady(agent, 1)[0]
	b.on("/delete", answer(http.StatusInternalServerError, "scancel failed"))
	pod.Stop(0)
	eventually(t, "retries", func() bool { return len(b.received("/delete")) > 6 })
	if status := pod.Sync(); status.Finished() || !strings.Contains(status.Message, "scancel failed") {
		t.Errorf("got %+v", status)
	}

	// The job goes, but the answer is lost, and every further /delete fails.
	b.on("/delete", after(hangUp))
	if exit := pod.AwaitFinished().Containers[0].State.Terminated; b.has(pod) || exit.Reason != "ContainerStatusUnknown" {
		t.Errorf("got %+v", exit)
	}
}

func TestCancelledJobIsFollowedToItsEnd(t *testing.T) {
	b, agent := setUp(t)
	pod := startReady(agent, 1)[0]
	b.on("/delete", answer(http.StatusOK, ""))
	pod.Stop(0)
	status := pod.Await("still running", func(s provider.Status) bool { return s.Finished() || s.Reason == reasonNotKilled })
	if status.Finished() || len(b.received("/delete")) < 2 {
		t.Errorf("after %d requests to cancel a job that still runs, got %+v", len(b.received("/delete")), status)
	}
	b.set(pod, exit3)
	if exit := pod.AwaitFinished().Containers[0].State.Terminated; exit.ExitCode != 3 {
		t.Errorf("got %+v", exit)
	}
}

func TestOneFailedPollEndsNoCancelledJob(t *testing.T) {
	t.Parallel()
	for name, q := range map[string]quirk{"an error": answer(http.StatusInternalServerError, ""), "left out": answer(http.StatusOK, "[]")} {
		t.Run(name, func(t *testing.T) {
			b, agent := setUp(t)
			pod := startReady(agent, 1)[0]
			b.on("/delete", answer(http.StatusOK, ""))
			pod.Stop(time.Hour)
			eventually(t, "the cancellation", func() bool { return len(eventsOf(agent, "Killing")) > 0 })
			b.on("/status", func(w http.ResponseWriter, r *http.Request, usual http.HandlerFunc) {
				if len(bodyOf[[]v1.Pod](r)) > 0 {
					b.on("/status", nil)
					q(w, r, usual)
				}
			})
			b.awaitPolls(t, 6)
			if pod.Sync().Finished() {
				t.Error("the pod finished while its job ran")
			}
			b.set(pod, exit3)
		})
	}
}

func TestCleanUpOutlastsARestart(t *testing.T) {
	b, agent := setUp(t)
	pod := startReady(agent, 1)[0]
	b.set(pod, exit0)
	pod.AwaitFinished()
	b.on("/status", answer(http.StatusServiceUnavailable, ""))
	b.on("/delete", answer(http.StatusNotFound, "no route"))
	pod.Remove()
	agent.Reopen()
	if listed := agent.List(); len(listed) > 0 {
		t.Errorf("List has %v", listed)
	}
	b.on("/status", nil)
	b.on("/delete", nil)
	b.set(pod, exit0)
	eventually(t, "the job and its record to go", func() bool {
		records, _ := os.ReadDir(filepath.Join(agent.Host.StateDir, "plugin"))
		return len(records) == 0 && !b.has(pod)
	})
}

func TestDamagedRecordLosesNoPod(t *testing.T) {
	b, agent := setUp(t)
	pod := startReady(agent, 1)[0]
	agent.Close()
	if err := os.WriteFile(checkpointFolder(agent.Host.StateDir).Path(pod.Spec.UID), []byte("{"), 0o600); err != nil {
		t.Fatal(err)
	}
	agent.Reopen()
	b.set(pod, exit0)
	if status := pod.AwaitFinished(); status.Phase != v1.PodSucceeded {
		t.Errorf("got %+v", status)
	}
	b.wantJobs(t, pod, 1)
}

func TestControllersPodThatEndsAtOnceIsHeldBack(t *testing.T) {
	t.Parallel()
	b := newBatchSystem(t)
	opts := settingsFor(t, b.URL)
	opts.settle = time.Hour
	agent := providertest.NewAgent(t, opts.Open)
	spec := newPod()
	spec.Spec.RestartPolicy = v1.RestartPolicyAlways
	spec.OwnerReferences = []metav1.OwnerReference{{Kind: "ReplicaSet", Name: "web", Controller: new(true)}}
	pod := agent.Start(spec)
	pod.AwaitReady()
	b.set(pod, exit3)
	if status := pod.Await("crashed", func(s provider.Status) bool { return hasEnded(s.Containers[0]) }); status.Finished() {
		t.Errorf("got %+v", status)
	}
	pod.Spec.Status.StartTime = &metav1.Time{Time: time.Now().Add(200*time.Millisecond - opts.settle)}
	pod.Sync()
	if status := pod.AwaitFinished(); status.Phase != v1.PodFailed {
		t.Errorf("got %+v", status)
	}
}
