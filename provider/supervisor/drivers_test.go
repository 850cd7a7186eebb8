package supervisor_test

import (
	"context"
	"errors"
	"sync/atomic"
	"syscall"
	"testing"
	"testing/synctest"
	"time"

	v1 "k8s.io/api/core/v1"

	"github.com/vkubelet/vkubelet/provider"
	"github.com/vkubelet/vkubelet/provider/supervisor"
)

// driverBench has volumes that need a driver.
type driverBench struct {
	*edgeBench
	registered atomic.Bool
	removed    atomic.Int32
	suspending func()
}

func newDriverBench(t *testing.T) *driverBench {
	b := &driverBench{edgeBench: newEdgeBench(t, t.TempDir())}
	var err error
	if b.pods, err = supervisor.Open(t.Context(), provider.Host{StateDir: b.dir}, supervisor.Config{Name: "edge", Runtime: b}); err != nil {
		t.Fatal(err)
	}
	b.run()
	return b
}

func (b *driverBench) PrepareVolume(ctx context.Context, pod *v1.Pod, spec *v1.Volume, in provider.Inputs) (supervisor.FileTarget, error) {
	if !b.registered.Load() {
		return supervisor.FileTarget{}, errors.New("no driver")
	}
	return b.edgeBench.PrepareVolume(ctx, pod, spec, in)
}

// Signal returns only after the exit has been seen.
func (b *driverBench) Signal(ctx context.Context, id string, signal syscall.Signal) error {
	defer time.Sleep(time.Second)
	return b.edgeBench.Signal(ctx, id, signal)
}

func (b *driverBench) RemoveContainer(context.Context, supervisor.Container) error {
	b.removed.Add(1)
	return nil
}

func (b *driverBench) SuspendVolumes(context.Context) { b.suspending() }

func TestRetryMountsEndsTheBackOff(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		b := newDriverBench(t)
		b.give(tokenInputs{token: []byte("fresh")}, "waiting")
		// The tries at 15.5 and 25.5 seconds are on either side.
		time.Sleep(16 * time.Second)
		b.registered.Store(true)
		time.Sleep(time.Second)
		b.want("waiting", "ContainerCreating", 0)
		b.pods.RetryMounts()
		time.Sleep(time.Second)
		b.want("waiting", "Running", 0)
	})
}

func TestVolumesAreSuspendedBetweenOrdinaryAndCriticalPods(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		b := newDriverBench(t)
		b.registered.Store(true)
		b.give(tokenInputs{token: []byte("fresh")}, "ordinary")
		driver := benchPod("driver")
		driver.Spec.Priority = new(int32(2_000_001_000))
		if _, err := b.pods.Sync(t.Context(), driver, supervisor.NoCluster{}); err != nil {
			t.Fatal(err)
		}
		time.Sleep(time.Second)

		var running []string
		b.suspending = func() {
			if b.removed.Load() != 1 {
				t.Error("the ordinary pod's container still holds its mounts")
			}
			for _, active := range b.pods.Active() {
				if len(active.Containers) > 0 {
					running = append(running, string(active.Pod.UID))
				}
			}
		}
		if err := b.pods.Suspend(t.Context(), time.Now().Add(time.Minute)); err != nil || len(running) != 1 || running[0] != "driver" {
			t.Errorf("Suspend returned %v, and the volumes were suspended while %v ran", err, running)
		}
	})
}
