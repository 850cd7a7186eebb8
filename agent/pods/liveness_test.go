package pods

import (
	"context"
	"testing"
	"time"

	v1 "k8s.io/api/core/v1"

	"github.com/vkubelet/vkubelet/provider"
)

// hanging is a provider whose Sync waits to be released.
type hanging struct {
	*backend
	release chan struct{}
}

func (h hanging) Sync(ctx context.Context, pod *v1.Pod, in provider.Inputs) (provider.Status, error) {
	select {
	case <-h.release:
	case <-ctx.Done():
	}
	return h.backend.Sync(ctx, pod, in)
}

func (r *rig) wantLiveAfter(d time.Duration, want bool) {
	r.Helper()
	r.pass(d)
	if err := r.controller.CheckLive(); (err == nil) != want {
		r.Fatalf("CheckLive gave %v, want live=%t", err, want)
	}
}

func TestAStuckWorkerFailsLiveness(t *testing.T) {
	withRig(t, func(r *rig) {
		r.wantLiveAfter(time.Hour, true)
		release := make(chan struct{})
		r.controller.provider = hanging{r.backend, release}
		r.create("a")
		r.wantLiveAfter(time.Minute, true)
		r.wantLiveAfter(stuckAfter, false)
		close(release)
		r.wantLiveAfter(0, true)
	})
}

func TestWorkThatNoWorkerTakesFailsLiveness(t *testing.T) {
	withRig(t, func(r *rig) {
		r.stopAgent()
		r.controller = New(r.controller.opts)
		defer r.controller.queue.ShutDown()
		ended, cancel := context.WithCancel(r.Context())
		cancel()
		defer r.controller.api.Run(ended)

		r.controller.PodChanged("a")
		r.wantLiveAfter(0, true)
		r.wantLiveAfter(time.Hour, true) // Run may wait for the API server that long.
		r.controller.progress.setRunning(true)
		r.wantLiveAfter(0, true)
		r.wantLiveAfter(stuckAfter, false)
	})
}

func TestASilentAPIServerDoesNotFailLiveness(t *testing.T) {
	withRig(t, func(r *rig) {
		r.controller.opts.RereadNode = func(ctx context.Context, _ string) (*v1.Node, error) {
			<-ctx.Done()
			return nil, ctx.Err()
		}
		for _, name := range []string{"a", "b", "c", "d", "e", "f", "g", "h", "i", "j", "k", "l"} {
			r.create(name, func(pod *v1.Pod) { pod.Spec.NodeSelector = map[string]string{"not": "yet"} })
		}
		for range 100 {
			r.wantLiveAfter(10*time.Second, true)
		}
	})
}
