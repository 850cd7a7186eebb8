package supervisor

import (
	"testing"
	"time"

	"github.com/google/go-cmp/cmp"
	v1 "k8s.io/api/core/v1"

	"github.com/vkubelet/vkubelet/provider"
)

// changingInputs has sources that change when the test says so.
type changingInputs struct {
	provider.Inputs
	version uint64
}

func (in *changingInputs) FilesVersion() uint64 { return in.version }

func TestVolumesFollowABurstAtOnceAndAStormSlowly(t *testing.T) {
	in := &changingInputs{}
	p := &podWorker{supervisor: &Supervisor{}, checkpoint: newCheckpoint(&v1.Pod{Spec: v1.PodSpec{Containers: named("main")}}), inputs: in}
	p.checkpoint.setClock()
	// refreshes reports whether the volumes are written now, a second later than last time.
	refreshes := func() bool {
		p.checkpoint.Epoch = p.checkpoint.Epoch.Add(time.Second)
		for _, a := range plan(p.planInput(), p.checkpoint.now()).actions {
			if a == (startOp{opKey: opKey{kind: opMount}}) {
				commit, err := p.mountVolumes()(t.Context())
				if err != nil {
					t.Fatal(err)
				}
				commit()
				return true
			}
		}
		return false
	}
	storm := func(seconds int) (written int) {
		for range seconds {
			in.version++
			if refreshes() {
				written++
			}
		}
		return written
	}
	refreshes()
	got := []int{storm(refreshBurst), storm(10), storm(120)}
	if diff := cmp.Diff([]int{refreshBurst, 0, 4}, got); diff != "" {
		t.Errorf("refreshes (-want +got):\n%s", diff)
	}

	p.checkpoint.Pod.Spec.EphemeralContainers = []v1.EphemeralContainer{{}}
	if !refreshes() {
		t.Error("a debug container has to wait for its volumes")
	}
	storm(1)
	p.checkpoint.Epoch = p.checkpoint.Epoch.Add(refreshInterval)
	if !refreshes() || refreshes() {
		t.Error("the storm's last change must be written, once")
	}
}
