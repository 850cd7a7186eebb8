package supervisor_test

import (
	"context"
	"errors"
	"fmt"
	"os/exec"
	"reflect"
	"runtime"
	"slices"
	"strings"
	"sync"
	"syscall"
	"testing"
	"testing/synctest"
	"time"

	v1 "k8s.io/api/core/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/types"

	"github.com/vkubelet/vkubelet/provider"
	"github.com/vkubelet/vkubelet/provider/providertest"
	"github.com/vkubelet/vkubelet/provider/supervisor"
)

func TestFiveMethodsMeetTheContract(t *testing.T) {
	// A runtime outlives each reopening, as its processes do.
	runtimes := map[string]*execRuntime{}
	providertest.Run(t, func(ctx context.Context, host provider.Host) (provider.Provider, error) {
		if runtimes[host.StateDir] == nil {
			runtimes[host.StateDir] = newExecRuntime()
		}
		return supervisor.Open(ctx, host, supervisor.Config{Name: "exec", Runtime: runtimes[host.StateDir]})
	}, providertest.Options{Runs: true, Durable: true})
}

func TestSupervisorDoesNotLinkTheKeeper(t *testing.T) {
	out, err := exec.Command("go", "list", "-deps", ".").Output()
	if err != nil || !strings.Contains(string(out), "supervisor/probe") {
		t.Fatalf("go list gave no dependencies: %v", err)
	}
	for path := range strings.FieldsSeq(string(out)) {
		if strings.Contains(path, "supervisor/keeper") {
			t.Errorf("it links %s", path)
		}
	}
}

// bench is a supervisor whose containers are only states, so that it can run on a fake clock.
// It is its own runtime and observer.
type bench struct {
	*execRuntime
	t    *testing.T
	pods *supervisor.Supervisor

	mu sync.Mutex
	// inspect, if set, comes before each inspection.
	inspect func(ctx context.Context, id string) error
	// start, if set, comes before each start.
	start    func(id string) error
	statuses map[types.UID][]provider.Status
	notices  int
}

func newBench(t *testing.T) *bench {
	b := &bench{execRuntime: newExecRuntime(), t: t, statuses: map[types.UID][]provider.Status{}}
	var err error
	b.pods, err = supervisor.Open(t.Context(), provider.Host{StateDir: t.TempDir(), Observer: b}, supervisor.Config{
		Name: "bench", Runtime: b,
		OnStatus: func(pod *v1.Pod, status provider.Status) {
			b.locked(func() { b.statuses[pod.UID] = append(b.statuses[pod.UID], status) })
		},
	})
	if err != nil {
		t.Fatal(err)
	}
	return b
}

func (b *bench) locked(f func()) {
	b.mu.Lock()
	defer b.mu.Unlock()
	f()
}

func (b *bench) PodChanged(types.UID) { b.locked(func() { b.notices++ }) }
func (*bench) NodeChanged()           {}
func (*bench) Event(provider.Event)   {}

func (b *bench) CreateContainer(_ context.Context, request supervisor.Request) (supervisor.Launch, error) {
	return supervisor.Launch{Start: func(context.Context) error {
		if b.start != nil {
			if err := b.start(request.ID); err != nil {
				return err
			}
		}
		b.set(request.ID, supervisor.State{Phase: supervisor.Running})
		return nil
	}}, nil
}

func (b *bench) Signal(_ context.Context, id string, _ syscall.Signal) error {
	b.exit(id, 0)
	return nil
}

func (b *bench) Inspect(ctx context.Context, id string) (supervisor.State, error) {
	var before func(context.Context, string) error
	if b.locked(func() { before = b.inspect }); before != nil {
		if err := before(ctx, id); err != nil {
			return supervisor.State{}, err
		}
	}
	return b.execRuntime.Inspect(ctx, id)
}

func (b *bench) exit(id string, code int) {
	b.set(id, supervisor.State{Phase: supervisor.Exited, ExitCode: code})
	b.exited <- id
}

func (b *bench) run() {
	returned := make(chan error)
	go func() { returned <- b.pods.Run(b.t.Context()) }()
	b.t.Cleanup(func() { <-returned })
}

func benchPod(uid types.UID) *v1.Pod {
	return &v1.Pod{
		ObjectMeta: metav1.ObjectMeta{Name: "pod", UID: uid},
		Spec:       v1.PodSpec{RestartPolicy: v1.RestartPolicyOnFailure, Containers: []v1.Container{{Name: "main"}}},
	}
}

func (b *bench) sync(uid types.UID) provider.Status {
	b.t.Helper()
	status, err := b.pods.Sync(b.t.Context(), benchPod(uid), supervisor.NoCluster{})
	if err != nil {
		b.t.Fatal(err)
	}
	return status
}

// latest returns the last status that was pushed, once nothing more is happening.
func (b *bench) latest(uid types.UID) (status provider.Status) {
	synctest.Wait()
	b.locked(func() { status = b.statuses[uid][len(b.statuses[uid])-1] })
	return status
}

func TestOneSyncRunsAPodToItsEnd(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		b := newBench(t)
		b.sync("a")
		time.Sleep(time.Minute)
		if status := b.latest("a"); status.SandboxReady || status.Phase != v1.PodPending {
			t.Fatalf("before Run: %+v", status)
		}
		b.run()
		synctest.Wait()
		b.exit("a_main_0", 1)
		synctest.Wait()
		b.exit("a_main_1", 0)
		if status := b.latest("a"); status.Phase != v1.PodSucceeded || status.Containers[0].RestartCount != 1 {
			t.Fatalf("at the end: %+v", status)
		}

		var phases []v1.PodPhase
		for i, status := range b.statuses["a"] {
			phases = append(phases, status.Phase)
			if i > 0 && reflect.DeepEqual(status, b.statuses["a"][i-1]) {
				t.Errorf("status %d is no news", i)
			}
		}
		if !slices.Equal(slices.Compact(phases), []v1.PodPhase{v1.PodPending, v1.PodRunning, v1.PodSucceeded}) {
			t.Errorf("the phases were %v", phases)
		}
		// The first status was Sync's to return.
		if b.sync("a"); b.notices != len(b.statuses["a"])-1 {
			t.Errorf("%d calls of PodChanged for %d statuses", b.notices, len(b.statuses["a"]))
		}
	})
}

func TestIdlePodHoldsNoGoroutine(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		b := newBench(t)
		b.run()
		b.sync("a")
		if status := b.latest("a"); status.Phase != v1.PodRunning {
			t.Fatalf("got %+v", status)
		}
		stacks := make([]byte, 1<<20)
		if stacks = stacks[:runtime.Stack(stacks, true)]; strings.Contains(string(stacks), "podWorker") {
			t.Errorf("a worker has a goroutine:\n%s", stacks)
		}
	})
}

func TestHungRuntimeHoldsUpNoOtherPod(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		b := newBench(t)
		b.run()
		b.sync("hung")
		b.sync("other")
		synctest.Wait()
		b.locked(func() {
			b.inspect = func(ctx context.Context, id string) error {
				if strings.HasPrefix(id, "hung") {
					<-ctx.Done()
				}
				return ctx.Err()
			}
		})
		b.exit("hung_main_0", 1)
		b.exit("other_main_0", 1)
		if status := b.latest("other"); status.Containers[0].RestartCount != 1 {
			t.Errorf("the other pod was not restarted: %+v", status)
		}
		if active := b.pods.Active(); len(active) != 2 {
			t.Errorf("%d pods are active", len(active))
		}
		if status := b.sync("hung"); status.Phase != v1.PodRunning {
			t.Errorf("Sync did not return the last status: %+v", status)
		}
		began := time.Now()
		if b.sync("hung"); time.Since(began) > 0 {
			t.Error("a second Sync waited for the same step")
		}
	})
}

func TestFailedStepIsRetriedWithBackOff(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		b := newBench(t)
		b.run()
		b.sync("a")
		synctest.Wait()
		var tries []time.Time
		b.locked(func() {
			b.inspect = func(context.Context, string) (err error) {
				b.locked(func() {
					if tries = append(tries, time.Now()); len(tries) < 4 {
						err = errors.New("no answer")
					}
				})
				return err
			}
		})
		b.exit("a_main_0", 0)
		time.Sleep(time.Minute)
		if status := b.latest("a"); status.Phase != v1.PodSucceeded {
			t.Fatalf("got %+v", status)
		}
		for i, want := range []time.Duration{500 * time.Millisecond, time.Second, 2 * time.Second} {
			if got := tries[i+1].Sub(tries[i]); got != want {
				t.Errorf("retry %d came after %s, want %s", i+1, got, want)
			}
		}
	})
}

func TestSuspendWaitsForAContainerThatHasJustStarted(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		b := newBench(t)
		launch, answer := make(chan struct{}), make(chan struct{})
		b.start = func(string) error { <-launch; return nil }
		b.run()
		b.sync("a")
		synctest.Wait()
		suspended := make(chan error, 1)
		go func() { suspended <- b.pods.Suspend(t.Context(), time.Now().Add(time.Minute)) }()
		synctest.Wait()
		// The launch ends, its inspection is slow, and another pod's step wakes Suspend.
		b.locked(func() { b.inspect = func(context.Context, string) error { <-answer; return nil } })
		close(launch)
		synctest.Wait()
		b.sync("other")
		synctest.Wait()
		if len(suspended) > 0 {
			t.Error("Suspend returned while a container ran")
		}
		close(answer)
		if err := <-suspended; err != nil || b.latest("a").Containers[0].State.Running != nil {
			t.Errorf("Suspend returned %v, with the status %+v", err, b.latest("a"))
		}
	})
}

func TestSyncLeavesAFinishedPodsStatusAlone(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		b := newBench(t)
		b.start = func(string) error { return errors.New("no such program") }
		b.run()
		pod := benchPod("a")
		pod.Spec.InitContainers = []v1.Container{{Name: "init"}}
		if _, err := b.pods.Sync(t.Context(), pod, supervisor.NoCluster{}); err != nil {
			t.Fatal(err)
		}
		synctest.Wait()
		b.pods.Evict("a", supervisor.Eviction{})
		final := b.latest("a")
		if status, err := b.pods.Sync(t.Context(), pod, supervisor.NoCluster{}); err != nil || !final.Finished() || !reflect.DeepEqual(status, final) {
			t.Errorf("the status went from %+v to %+v, with the error %v", final, status, err)
		}
	})
}

// Every pod takes needless steps all the time, which race with its Sync, its start, its Stop and its Remove.
func TestPodsRunOnceAndInOrderUnderConstantNotices(t *testing.T) {
	b := newBench(t)
	starts := map[string]int{}
	b.start = func(id string) error { b.locked(func() { starts[id]++ }); return nil }
	b.run()
	noise, quiet := context.WithCancel(t.Context())
	defer quiet()
	go func() {
		for {
			select {
			case b.exited <- "":
			case <-noise.Done():
				return
			}
		}
	}()
	var lives sync.WaitGroup
	for i := range 40 {
		lives.Go(func() {
			pod := benchPod(types.UID(fmt.Sprint("pod", i)))
			pod.Spec.RestartPolicy = v1.RestartPolicyNever
			status, err := b.pods.Sync(t.Context(), pod, supervisor.NoCluster{})
			for i%2 == 0 && err == nil && status.Phase == v1.PodPending {
				status, err = b.pods.Sync(t.Context(), pod, supervisor.NoCluster{})
			}
			for err == nil && !status.Finished() {
				status, err = b.pods.Stop(t.Context(), pod, time.Now().Add(time.Minute))
			}
			if err := errors.Join(err, b.pods.Remove(t.Context(), pod.UID)); err != nil {
				t.Error(err)
			}
		})
	}
	lives.Wait()
	b.mu.Lock()
	defer b.mu.Unlock()
	order := []v1.PodPhase{v1.PodPending, v1.PodRunning, v1.PodSucceeded, v1.PodFailed}
	for uid, statuses := range b.statuses {
		if first, second := starts[string(uid)+"_main_0"], starts[string(uid)+"_main_1"]; first > 1 || second > 0 {
			t.Errorf("%s was started %d times", uid, first+second)
		}
		if !slices.IsSortedFunc(statuses, func(a, b provider.Status) int { return slices.Index(order, a.Phase) - slices.Index(order, b.Phase) }) {
			t.Errorf("the phase of %s went backwards: %+v", uid, statuses)
		}
		if waiting := statuses[0].Containers[0].State.Waiting; waiting != nil && waiting.Reason != "ContainerCreating" {
			t.Errorf("%s began with %+v", uid, waiting)
		}
	}
}
