package upstream_test

import (
	"context"
	"errors"
	"fmt"
	"slices"
	"testing"
	"time"

	"github.com/virtual-kubelet/virtual-kubelet/errdefs"
	"github.com/virtual-kubelet/virtual-kubelet/log"
	v1 "k8s.io/api/core/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/types"

	"github.com/vkubelet/vkubelet/provider"
	"github.com/vkubelet/vkubelet/provider/providertest"
)

func TestContract(t *testing.T) {
	for name, s := range map[string]style{"polled": {}, "notifying": {notifies: true}} {
		t.Run(name, func(t *testing.T) {
			backends := map[string]*fake{}
			providertest.Run(t, func(ctx context.Context, host provider.Host) (provider.Provider, error) {
				if backends[host.StateDir] == nil {
					backends[host.StateDir] = &fake{style: s}
				}
				return backends[host.StateDir].open(ctx, host)
			}, providertest.Options{Durable: true, KeyedByName: true, Cancels: true, NeverRestarts: true})
		})
	}
}

// restart opens the provider again, beside an API server that has these pods.
func restart(f *fake, agent *providertest.Agent, bound ...*providertest.Pod) []types.UID {
	var pods []*v1.Pod
	for _, pod := range bound {
		pods = append(pods, pod.Spec.DeepCopy())
	}
	f.bound = func() []*v1.Pod { return pods }
	agent.Reopen()
	return agent.List()
}

func TestProviderSeesUpstreamsCalls(t *testing.T) {
	withStyle(t, style{notifies: true}, func(t *testing.T, f *fake) {
		agent := f.start(t)
		pod := ready(agent, server("web"))
		want(t, "the status that CreatePod got", f.lastGiven("CreatePod").Status, v1.PodStatus{Phase: v1.PodPending})

		pod.Spec.Finalizers = []string{"example.com/ignored"}
		pod.Sync()
		pass(time.Minute)
		agent.List()
		pod.Spec.Labels = map[string]string{"a": "b"}
		pod.Sync()
		pass(time.Minute)
		want(t, "the labels that UpdatePod got", f.lastGiven("UpdatePod").Labels, pod.Spec.Labels)

		pod.Stop(20 * time.Second)
		want(t, "the phase", pod.AwaitFinished().Phase, v1.PodSucceeded)
		pod.Remove()
		want(t, "the grace period", *f.lastGiven("DeletePod").DeletionGracePeriodSeconds, 20)
		want(t, "the calls", f.calls, []string{"GetPods", "GetPod", "GetPod", "CreatePod", "GetPod", "UpdatePod", "DeletePod", "GetPod"})
		want(t, "the events", reasons(agent), []string{"ProviderCreateSuccess", "ProviderUpdateSuccess", "ProviderDeleteSuccess"})
	})
}

func TestContextOutlivesTheCall(t *testing.T) {
	withStyle(t, style{}, func(t *testing.T, f *fake) {
		kept := make(chan context.Context, 1)
		f.hook("CreatePod", func(ctx context.Context, _ string) error {
			log.G(ctx).WithField("key", 1).Error(errors.New("upstream's bridge to slog panics on this"))
			kept <- ctx
			return nil
		})
		ready(f.start(t), server("web"))
		pass(time.Hour)
		want(t, "the context's error", (<-kept).Err(), nil)
	})
}

func TestFailedCreationIsRetried(t *testing.T) {
	eachStyle(t, func(t *testing.T, f *fake) {
		agent := f.start(t)
		f.failWith("CreatePod", errors.New("out of quota"))
		spec := server("web")
		spec.Spec.RestartPolicy = v1.RestartPolicyNever
		pod := agent.Start(spec)
		pass(time.Minute)
		status := pod.Sync()
		want(t, "the phase", status.Phase, v1.PodPending)
		want(t, "the state", status.Containers[0].State.Waiting, &v1.ContainerStateWaiting{Reason: "ProviderFailed", Message: "out of quota"})
		if n := f.count("CreatePod"); n < 5 || n > 12 {
			t.Errorf("CreatePod was called %d times in a minute, want a back-off", n)
		}
		f.failWith("CreatePod", nil)
		pass(time.Minute)
		want(t, "the reason", pod.AwaitReady().Reason, "")
		want(t, "the events", reasons(agent), []string{"ProviderCreateFailed", "ProviderCreateSuccess"})
	})
}

func TestInvalidInputRejectsThePod(t *testing.T) {
	withStyle(t, style{}, func(t *testing.T, f *fake) {
		agent := f.start(t)
		f.failWith("CreatePod", fmt.Errorf("wrapped: %w", errdefs.InvalidInput("no such image")))
		pod := agent.Start(server("web"))
		pass(time.Hour)
		_, err := agent.Provider.Sync(t.Context(), pod.Spec, pod.Inputs)
		rejection, _ := errors.AsType[*provider.Rejection](err)
		want(t, "the rejection", rejection, &provider.Rejection{Reason: "ProviderFailed", Message: "wrapped: no such image"})
		want(t, "calls of CreatePod", f.count("CreatePod"), 1)
	})
}

func TestFailedUpdateDelaysNoStatus(t *testing.T) {
	eachStyle(t, func(t *testing.T, f *fake) {
		agent := f.start(t)
		pod := ready(agent, server("web"))
		f.failWith("UpdatePod", errors.New("busy"))
		pod.Spec.Spec.Containers[0].Image = "web:2"
		pod.Sync()
		pass(5 * time.Minute)
		want(t, "the phase", pod.Sync().Phase, v1.PodRunning)
		want(t, "the events", reasons(agent), []string{"ProviderCreateSuccess", "ProviderUpdateFailed"})
		f.store(exited(f.stored("web"), 3))
		pass(6 * time.Second)
		want(t, "the phase", pod.Sync().Phase, v1.PodFailed)
	})
}

func TestHangOrPanicCostsOnePod(t *testing.T) {
	withStyle(t, style{}, func(t *testing.T, f *fake) {
		agent := f.start(t)
		f.hook("CreatePod", func(ctx context.Context, name string) error {
			switch name {
			case "good":
				return nil
			case "panics":
				panic("nil map")
			}
			<-ctx.Done()
			return context.Cause(ctx)
		})
		var hung *providertest.Pod
		for i := range 40 {
			hung = agent.Start(server(fmt.Sprint("hangs-", i)))
		}
		panics := agent.Start(server("panics"))
		ready(agent, server("good"))
		pass(11 * time.Minute)
		want(t, "the message after a panic", panics.Sync().Message, "the provider panicked: nil map")
		want(t, "the message after a hang", hung.Sync().Message, "context deadline exceeded")
		f.failWith("CreatePod", nil)
		pass(11 * time.Minute)
		hung.AwaitReady()
	})
}

func TestNumWorkersIsStrict(t *testing.T) {
	withStyle(t, style{}, func(t *testing.T, f *fake) {
		f.options.NumWorkers = 1
		agent := f.start(t)
		proceed := make(chan struct{})
		f.hook("CreatePod", func(context.Context, string) error {
			<-proceed
			return nil
		})
		agent.Start(server("a"))
		agent.Start(server("b"))
		pass(time.Minute)
		want(t, "calls of CreatePod", f.count("CreatePod"), 1)
		close(proceed)
	})
}

func TestPodIsNotFinishedWhileItRuns(t *testing.T) {
	eachStyle(t, func(t *testing.T, f *fake) {
		agent := f.start(t)
		pod := ready(agent, server("web"))
		f.failWith("DeletePod", errors.New("busy"))
		pod.Stop(time.Hour)
		pass(time.Minute)
		want(t, "the phase while DeletePod fails", pod.Sync().Phase, v1.PodRunning)

		f.setLingers(true)
		f.failWith("DeletePod", nil)
		pass(time.Minute)
		pod.Stop(10 * time.Second)
		pass(time.Second)
		want(t, "the shortened grace period", *f.lastGiven("DeletePod").DeletionGracePeriodSeconds, 10)
		pass(time.Hour)
		want(t, "the last grace period", *f.lastGiven("DeletePod").DeletionGracePeriodSeconds, 0)
		want(t, "the phase after the grace period", pod.Sync().Phase, v1.PodRunning)

		f.forget("web")
		want(t, "the exit", pod.AwaitFinished().Containers[0].State.Terminated.Reason, "ContainerStatusUnknown")
		want(t, "the events", reasons(agent), []string{"ProviderCreateSuccess", "ProviderDeleteFailed", "ProviderDeleteSuccess"})
	})
}

func TestShorterGracePeriodInterruptsDeletion(t *testing.T) {
	withStyle(t, style{}, func(t *testing.T, f *fake) {
		agent := f.start(t)
		pod := ready(agent, server("web"))
		f.hook("DeletePod", func(ctx context.Context, _ string) error {
			if *f.lastGiven("DeletePod").DeletionGracePeriodSeconds > 1 {
				<-ctx.Done()
			}
			return ctx.Err()
		})
		pod.Stop(time.Hour)
		pass(time.Second)
		pod.Stop(0)
		pod.AwaitFinished()
		want(t, "the events", reasons(agent), []string{"ProviderCreateSuccess", "ProviderDeleteSuccess"})
	})
}

func TestLateNotificationGivesTheExitCode(t *testing.T) {
	for _, dropsUID := range []bool{false, true} {
		withStyle(t, style{notifies: true, dropsUID: dropsUID}, func(t *testing.T, f *fake) {
			pod := ready(f.start(t), server("web"))
			last := exited(f.stored("web"), 143)
			f.setLingers(true)
			pod.Stop(time.Minute)
			pass(time.Second)
			f.forget("web")
			pass(20 * time.Second)
			want(t, "the phase before the notification", pod.Sync().Phase, v1.PodRunning)
			f.announce(last)
			want(t, "the exit code", pod.AwaitFinished().Containers[0].State.Terminated.ExitCode, 143)
		})
	}
}

func TestSilentDeletionEndsWithTheGracePeriod(t *testing.T) {
	withStyle(t, style{notifies: true}, func(t *testing.T, f *fake) {
		pod := ready(f.start(t), server("web"))
		f.setLingers(true)
		pod.Stop(time.Minute)
		pass(time.Second)
		f.forget("web")
		pass(time.Minute)
		want(t, "the phase", pod.Sync().Phase, v1.PodFailed)
		want(t, "calls of DeletePod", f.count("DeletePod"), 1)
	})
}

func TestFinishedPodIsKeptUntilRemove(t *testing.T) {
	eachStyle(t, func(t *testing.T, f *fake) {
		agent := f.start(t)
		pod := ready(agent, server("web"))
		agent.Close()
		f.store(exited(f.stored("web"), 3))
		restart(f, agent, pod)
		pod.Stop(time.Minute)
		want(t, "the exit code", pod.AwaitFinished().Containers[0].State.Terminated.ExitCode, 3)

		restart(f, agent, pod)
		pod.Stop(time.Minute)
		pass(time.Hour)
		logs, err := pod.Logs("main", provider.LogOptions{})
		want(t, "the logs", fmt.Sprint(logs, err), fmt.Sprint(string(pod.Spec.UID), nil))
		pod.Remove()
		want(t, "the provider's pod", f.stored("web"), nil)
	})
}

func TestPolledPodThatVanishesFails(t *testing.T) {
	withStyle(t, style{}, func(t *testing.T, f *fake) {
		pod := ready(f.start(t), server("web"))
		f.failWith("GetPodStatus", errors.New("timeout"))
		pass(time.Hour)
		want(t, "the phase while the backend is away", pod.Sync().Phase, v1.PodRunning)
		f.failWith("GetPodStatus", nil)
		f.forget("web")
		pass(time.Minute)
		status := pod.AwaitFinished()
		want(t, "the reason", status.Reason, "NotFound")
		want(t, "the exit code", status.Containers[0].State.Terminated.ExitCode, -137)
	})
}

func TestPodThatTheProviderDeletesFails(t *testing.T) {
	withStyle(t, style{notifies: true}, func(t *testing.T, f *fake) {
		pod := ready(f.start(t), server("web"))
		leaving := f.stored("web")
		leaving.DeletionTimestamp = new(metav1.Now())
		f.store(leaving)
		pass(time.Minute)
		f.forget("web")
		want(t, "the reason", pod.AwaitFinished().Reason, "NotFound")
	})
}

func TestRestartAdopts(t *testing.T) {
	eachStyle(t, func(t *testing.T, f *fake) {
		agent := f.start(t)
		pod := ready(agent, server("web"))
		agent.Close()
		// The API server never heard that the pod runs, and the backend is away at first.
		pod.Spec.Status = v1.PodStatus{Phase: v1.PodPending}
		f.failWith("GetPod", errors.New("timeout"))
		f.failWith("GetPods", errors.New("timeout"))
		agent.Reopen()
		if _, err := agent.Provider.List(t.Context()); !errors.Is(err, provider.ErrUnreachable) {
			t.Errorf("List gave %v, want ErrUnreachable", err)
		}
		pod.Sync()
		pass(time.Minute)
		f.failWith("GetPod", nil)
		pass(time.Minute)
		pod.AwaitReady()
		want(t, "calls that change pods", []int{f.count("CreatePod"), f.count("UpdatePod"), f.count("DeletePod")}, []int{1, 0, 0})
		f.failWith("GetPods", nil)
	})
}

// azure-aci's GetPods leaves out each pod that it fails to read.
func TestPartialListDoesNotLoseAPod(t *testing.T) {
	withStyle(t, style{notifies: true}, func(t *testing.T, f *fake) {
		agent := f.start(t)
		spec := server("once")
		spec.Spec.RestartPolicy = v1.RestartPolicyNever
		once, always := ready(agent, spec), ready(agent, server("always"))
		restart(f, agent, once, always)
		f.listsNothing = true
		f.failWith("GetPod", errors.New("throttled"))
		once.Sync()
		always.Sync()
		pass(time.Minute)
		want(t, "the phase while the backend is throttled", once.Sync().Phase, v1.PodRunning)
		want(t, "calls of CreatePod", f.count("CreatePod"), 2)
		want(t, "calls of GetPods", f.count("GetPods"), 2)
	})
}

// nomad's DeletePod works only with the name that its GetPod gives.
func TestLastDeletionPassesTheProvidersPod(t *testing.T) {
	withStyle(t, style{plainErrors: true}, func(t *testing.T, f *fake) {
		f.edit = func(pod *v1.Pod) { pod.Name = "job-" + pod.Name }
		pod := ready(f.start(t), server("web"))
		f.setLingers(true)
		f.hook("DeletePod", func(_ context.Context, name string) error {
			if name == "job-web" {
				f.forget("web")
			}
			return nil
		})
		pod.Stop(10 * time.Second)
		pass(time.Minute)
		want(t, "the provider still has the pod", f.stored("web") != nil, false)
	})
}

// tensile-kube's GetPod reads a cache.
func TestPodIsDeletedBeforeTheProviderShowsIt(t *testing.T) {
	withStyle(t, style{}, func(t *testing.T, f *fake) {
		f.failWith("GetPod", f.notFound())
		f.failWith("GetPodStatus", f.notFound())
		pod := f.start(t).Start(server("web"))
		pass(time.Second)
		pod.Stop(time.Minute)
		pod.AwaitFinished()
		want(t, "the provider still has the pod", f.stored("web") != nil, false)
	})
}

// macOS-vz-kubelet's GetPod takes all but the status from the pod lister.
func TestUIDFromTheListerAdoptsNoEarlierPod(t *testing.T) {
	withStyle(t, style{}, func(t *testing.T, f *fake) {
		agent := f.start(t)
		ready(agent, server("web"))
		earlier := f.stored("web")
		pass(time.Minute)
		agent.Close()
		successor := agent.Add(server("web"))
		f.edit = func(pod *v1.Pod) { pod.UID = successor.Spec.UID }
		restart(f, agent, successor)
		wantUnharmed(t, f, successor, earlier)
	})
}

func TestPodOfUpstreamsAgentIsAdopted(t *testing.T) {
	eachStyle(t, func(t *testing.T, f *fake) {
		agent := f.start(t)
		pod := agent.Add(server("web"))
		want(t, "CreatePod's error", f.CreatePod(t.Context(), pod.Spec.DeepCopy()), nil)
		pod.Spec.Status = f.stored("web").Status
		want(t, "the list", restart(f, agent, pod), []types.UID{pod.Spec.UID})
		pod.Sync()
		pass(time.Minute)
		pod.AwaitReady()
		want(t, "calls that change pods", []int{f.count("CreatePod"), f.count("DeletePod")}, []int{1, 0})
	})
}

func TestProviderThatForgetsOnRestart(t *testing.T) {
	eachStyle(t, func(t *testing.T, f *fake) {
		agent := f.start(t)
		spec := server("once")
		spec.Spec.RestartPolicy = v1.RestartPolicyNever
		once, always := ready(agent, spec), ready(agent, server("always"))
		agent.Close()
		f.forget("once")
		f.forget("always")
		restart(f, agent, once, always)
		want(t, "the reason", once.AwaitFinished().Reason, "NotFound")
		always.Sync()
		pass(time.Minute)
		always.AwaitReady()
		want(t, "calls of CreatePod", f.count("CreatePod"), 3)
		want(t, "the pod that runs once", f.stored("once"), nil)
	})
}

func TestDanglingPodIsDeleted(t *testing.T) {
	eachStyle(t, func(t *testing.T, f *fake) {
		agent := f.start(t)
		ready(agent, server("dangling"))
		kept := ready(agent, server("kept"))
		strangers := slices.DeleteFunc(restart(f, agent, kept), func(uid types.UID) bool { return uid == kept.Spec.UID })
		want(t, "the number of unknown pods", len(strangers), 1)
		orphan := agent.Add(server(""))
		orphan.Spec = &v1.Pod{ObjectMeta: metav1.ObjectMeta{UID: strangers[0]}}
		orphan.Stop(time.Minute)
		orphan.AwaitFinished()
		orphan.Remove()
		want(t, "the dangling pod", f.stored("dangling"), nil)
		want(t, "the list", agent.List(), []types.UID{kept.Spec.UID})
	})
}

// azure-aci's GetPods makes a request for each pod, and interLink's restores its pods.
func TestSlowListIsWaitedFor(t *testing.T) {
	withStyle(t, style{}, func(t *testing.T, f *fake) {
		agent := f.start(t)
		ready(agent, server("dangling"))
		spec := server("once")
		spec.Spec.RestartPolicy = v1.RestartPolicyNever
		once := ready(agent, spec)
		agent.Close()
		f.failWith("GetPod", f.notFound())
		f.hook("GetPods", func(ctx context.Context, _ string) error {
			time.Sleep(2 * time.Minute)
			f.failWith("GetPod", nil)
			return ctx.Err()
		})
		agent.Reopen()
		if _, err := agent.Provider.List(t.Context()); !errors.Is(err, provider.ErrUnreachable) {
			t.Errorf("List gave %v, want ErrUnreachable", err)
		}
		once.Sync()
		pass(5 * time.Minute)
		want(t, "the phase", once.Sync().Phase, v1.PodRunning)
		uids, err := agent.Provider.List(t.Context())
		want(t, "the number of pods, and the error", fmt.Sprint(len(uids), err), "2 <nil>")
	})
}

// wantWaiting checks that nothing of an earlier pod of the name shows through the successor.
func wantWaiting(t *testing.T, agent *providertest.Agent, successor *providertest.Pod) {
	t.Helper()
	status := successor.Sync()
	want(t, "the successor's phase", status.Phase, v1.PodPending)
	want(t, "the successor's addresses", status.PodIPs, nil)
	if logs, err := successor.Logs("main", provider.LogOptions{}); !errors.Is(err, provider.ErrNotStarted) {
		t.Errorf("the successor's logs are %q and %v, want ErrNotStarted", logs, err)
	}
	if err := agent.Provider.(provider.Executor).Exec(t.Context(), successor.Ref("main"), []string{"true"}, provider.Streams{}); err == nil {
		t.Error("an exec in the successor reached the earlier pod")
	}
	summary, _ := agent.Provider.(provider.StatsReader).Stats(t.Context())
	want(t, "the pods in the stats", len(summary.Pods), 0)
	metrics, _ := agent.Provider.(provider.ResourceMetricsReader).ResourceMetrics(t.Context())
	want(t, "the metrics", string(metrics), "")
}

// wantUnharmed checks that the successor runs, whatever is said of the earlier pod.
func wantUnharmed(t *testing.T, f *fake, successor *providertest.Pod, earlier *v1.Pod) {
	t.Helper()
	successor.AwaitReady()
	f.announce(exited(earlier, 1))
	pass(time.Minute)
	status := successor.Sync()
	want(t, "the successor's phase", status.Phase, v1.PodRunning)
	want(t, "the successor's container", status.Containers[0].ContainerID, "fake://"+string(successor.Spec.UID)+"/main")
	logs, _ := successor.Logs("main", provider.LogOptions{})
	want(t, "the successor's logs", logs, string(successor.Spec.UID))
}

func TestRecreatedPodWaitsForTheOldOne(t *testing.T) {
	eachStyle(t, func(t *testing.T, f *fake) {
		agent := f.start(t)
		old := ready(agent, server("web"))
		earlier := f.stored("web")
		f.setLingers(true)
		old.Stop(0)
		successor := agent.Start(server("web"))
		f.announce(earlier)
		pass(time.Hour)
		wantWaiting(t, agent, successor)

		f.forget("web")
		old.AwaitFinished()
		successor.AwaitReady()
		f.setLingers(false)
		old.Stop(0)
		old.Remove()
		wantUnharmed(t, f, successor, earlier)
	})
}

func TestPodRecreatedWhileNoAgentRan(t *testing.T) {
	eachStyle(t, func(t *testing.T, f *fake) {
		agent := f.start(t)
		ready(agent, server("web"))
		earlier := f.stored("web")
		f.setLingers(true)
		successor := agent.Add(server("web"))
		listed := restart(f, agent, successor)
		if len(listed) != 1 || listed[0] == successor.Spec.UID {
			t.Fatalf("List gave %v, want one pod that is not the successor", listed)
		}
		f.announce(earlier)
		successor.Sync()
		pass(time.Hour)
		wantWaiting(t, agent, successor)

		f.setLingers(false)
		pass(time.Minute)
		successor.AwaitReady()
		// The agent comes to the orphan only now.
		status, err := agent.Provider.Stop(t.Context(), &v1.Pod{ObjectMeta: metav1.ObjectMeta{UID: listed[0]}}, time.Now())
		if err != nil || !status.Finished() {
			t.Errorf("the orphan is %s with error %v, want it finished", status.Phase, err)
		}
		wantUnharmed(t, f, successor, earlier)
	})
}

func TestCachedStatusOfTheOldPodIsPassedOver(t *testing.T) {
	eachStyle(t, func(t *testing.T, f *fake) {
		agent := f.start(t)
		old := ready(agent, server("web"))
		earlier := exited(f.stored("web"), 1)
		earlier.Status.StartTime = new(metav1.Now())
		pass(time.Minute)
		old.Stop(0)
		successor := ready(agent, server("web"))

		current := f.stored("web")
		stale := current.DeepCopy()
		stale.Status = earlier.Status
		f.store(stale)
		pass(30 * time.Second)
		f.store(current)
		wantUnharmed(t, f, successor, earlier)
	})
}

func TestNotificationsAloneGiveTheStatus(t *testing.T) {
	for _, dropsUID := range []bool{false, true} {
		withStyle(t, style{notifies: true, dropsUID: dropsUID}, func(t *testing.T, f *fake) {
			f.failWith("GetPodStatus", errors.New("not implemented"))
			pod := ready(f.start(t), server("web"))
			stored := f.stored("web")
			last := exited(stored, 3)
			stored.Status = v1.PodStatus{}
			f.mu.Lock()
			f.pods["web"] = stored
			f.mu.Unlock()
			f.announce(last)
			want(t, "the exit code", pod.AwaitFinished().Containers[0].State.Terminated.ExitCode, 3)
		})
	}
}

func TestStoppingTheSuccessorLeavesTheOldPod(t *testing.T) {
	eachStyle(t, func(t *testing.T, f *fake) {
		agent := f.start(t)
		ready(agent, server("web"))
		successor := agent.Start(server("web"))
		want(t, "the successor's phase", successor.Stop(0).Phase, v1.PodFailed)
		successor.Remove()
		pass(time.Minute)
		want(t, "calls of DeletePod", f.count("DeletePod"), 0)
	})
}

// azure-aci and upstream's mock give no status for an init container.
func TestUnreportedInitContainerIsOver(t *testing.T) {
	withStyle(t, style{}, func(t *testing.T, f *fake) {
		f.edit = func(pod *v1.Pod) { pod.Status.InitContainerStatuses = nil }
		spec := server("web")
		spec.Spec.InitContainers = []v1.Container{{Name: "init"}}
		inits := ready(f.start(t), spec).Sync().InitContainers
		if len(inits) != 1 || inits[0].State.Terminated == nil || inits[0].State.Terminated.ExitCode != 0 {
			t.Errorf("the init containers of a running pod are %v, want one that has ended well", inits)
		}
	})
}

func TestSparseStatuses(t *testing.T) {
	isReady := []v1.PodCondition{{Type: v1.PodReady, Status: v1.ConditionTrue}}
	running := v1.ContainerState{Running: &v1.ContainerStateRunning{}}
	both := v1.ContainerState{Running: running.Running, Terminated: &v1.ContainerStateTerminated{ExitCode: 2}}
	for name, c := range map[string]struct {
		status v1.PodStatus
		want   string
	}{
		"no containers":        {v1.PodStatus{Phase: v1.PodRunning, Conditions: isReady}, "Running running true"},
		"no readiness":         {v1.PodStatus{Phase: v1.PodRunning}, "Running running false"},
		"ready by condition":   {v1.PodStatus{Phase: v1.PodRunning, Conditions: isReady, ContainerStatuses: []v1.ContainerStatus{{Name: "main", State: running}}}, "Running running true"},
		"running when ended":   {v1.PodStatus{Phase: v1.PodSucceeded, Conditions: isReady, ContainerStatuses: []v1.ContainerStatus{{Name: "main", State: running}}}, "Succeeded exit 0 false"},
		"two states":           {v1.PodStatus{Phase: v1.PodFailed, ContainerStatuses: []v1.ContainerStatus{{Name: "main", State: both}}}, "Failed exit 2 false"},
		"a phase of one's own": {v1.PodStatus{Phase: "Initializing"}, "Running running false"},
	} {
		t.Run(name, func(t *testing.T) {
			withStyle(t, style{}, func(t *testing.T, f *fake) {
				pod := ready(f.start(t), server("web"))
				stored := f.stored("web")
				stored.Status = c.status
				f.store(stored)
				pass(time.Minute)
				status := pod.Sync()
				state := "running"
				if exit := status.Containers[0].State.Terminated; exit != nil {
					state = fmt.Sprint("exit ", exit.ExitCode)
				}
				want(t, "the status", fmt.Sprintf("%s %s %t", status.Phase, state, status.Containers[0].Ready), c.want)
			})
		})
	}
}
