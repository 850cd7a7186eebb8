package provider_test

import (
	"context"
	"maps"
	"slices"
	"sync"
	"time"

	v1 "k8s.io/api/core/v1"
	"k8s.io/apimachinery/pkg/api/resource"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/types"

	"github.com/vkubelet/vkubelet/provider"
	"github.com/vkubelet/vkubelet/provider/podspec"
)

// settings are the provider's environment variables.
type settings struct {
	Slots int64 `env:"VKUBELET_TIMER_SLOTS" envDefault:"100" min:"1" doc:"The most pods at once."`
}

func (s *settings) Open(_ context.Context, host provider.Host) (provider.Provider, error) {
	return &timers{
		slots:    s.Slots,
		support:  podspec.Supports("containers.command"),
		observer: host.Observer,
		pods:     map[types.UID]*provider.Status{},
	}, nil
}

// timers is a backend in which a pod that may end succeeds after a second.
type timers struct {
	slots    int64
	support  podspec.Support
	observer provider.Observer

	mu   sync.Mutex
	pods map[types.UID]*provider.Status
}

func (t *timers) Run(ctx context.Context) error {
	<-ctx.Done()
	return nil
}

func (t *timers) Node(context.Context) (provider.NodeInfo, error) {
	return provider.NodeInfo{OS: "linux", Architecture: "amd64", Capacity: v1.ResourceList{
		v1.ResourceCPU:    resource.MustParse("100"),
		v1.ResourceMemory: resource.MustParse("100Gi"),
		v1.ResourcePods:   *resource.NewQuantity(t.slots, resource.DecimalSI),
	}}, nil
}

func (t *timers) Check(pod *v1.Pod) error { return t.support.Check(pod) }

func (t *timers) List(context.Context) ([]types.UID, error) {
	t.mu.Lock()
	defer t.mu.Unlock()
	return slices.Collect(maps.Keys(t.pods)), nil
}

func (t *timers) Sync(_ context.Context, pod *v1.Pod, _ provider.Inputs) (provider.Status, error) {
	t.mu.Lock()
	defer t.mu.Unlock()
	if t.pods[pod.UID] == nil {
		t.pods[pod.UID] = running(pod)
		if pod.Spec.RestartPolicy != v1.RestartPolicyAlways {
			// Slow work goes on in the background, and ends by asking for another Sync.
			time.AfterFunc(time.Second, func() {
				t.finish(pod.UID, v1.PodSucceeded, 0)
				t.observer.PodChanged(pod.UID)
			})
		}
	}
	return *t.pods[pod.UID], nil
}

func (t *timers) Stop(_ context.Context, pod *v1.Pod, _ time.Time) (provider.Status, error) {
	return t.finish(pod.UID, v1.PodFailed, 143), nil
}

func (t *timers) Remove(_ context.Context, uid types.UID) error {
	t.mu.Lock()
	defer t.mu.Unlock()
	delete(t.pods, uid)
	return nil
}

func (t *timers) finish(uid types.UID, phase v1.PodPhase, exitCode int32) provider.Status {
	t.mu.Lock()
	defer t.mu.Unlock()
	status := t.pods[uid]
	if status == nil {
		return provider.Status{Phase: v1.PodFailed}
	}
	if !status.Finished() {
		// The agent owns the slices that it was given, so these are new ones.
		*status = provider.Status{Phase: phase, Containers: slices.Clone(status.Containers)}
		for i := range status.Containers {
			container := &status.Containers[i]
			container.State = v1.ContainerState{Terminated: &v1.ContainerStateTerminated{ExitCode: exitCode, FinishedAt: metav1.Now()}}
			container.Ready, container.Started = false, new(false)
		}
	}
	return *status
}

// running takes the start time from the pod, so that a restarted agent reports the same.
func running(pod *v1.Pod) *provider.Status {
	status := &provider.Status{Phase: v1.PodRunning, SandboxReady: true}
	for _, container := range pod.Spec.Containers {
		status.Containers = append(status.Containers, v1.ContainerStatus{
			Name:        container.Name,
			Image:       container.Image,
			ContainerID: "timer://" + string(pod.UID) + "-" + container.Name,
			State:       v1.ContainerState{Running: &v1.ContainerStateRunning{StartedAt: *pod.Status.StartTime}},
			Ready:       true,
			Started:     new(true),
		})
	}
	return status
}

// A Provider for a backend that takes whole pods. A program passes the Kind to cli.Main.
func Example() {
	_ = provider.Kind{
		Name:     "timer",
		Summary:  "runs each pod as a timer",
		Settings: func() provider.Settings { return &settings{} },
	}
}
