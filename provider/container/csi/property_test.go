//go:build linux

package csi

import (
	"errors"
	"flag"
	"fmt"
	"maps"
	"os"
	"slices"
	"sync/atomic"
	"testing"

	spec "github.com/container-storage-interface/spec/lib/go/csi"
	"google.golang.org/grpc/codes"
	"google.golang.org/grpc/status"
	"k8s.io/apimachinery/pkg/types"
	"pgregory.net/rapid"

	"github.com/vkubelet/vkubelet/provider/providertest/isolate"
)

// simulation takes a node through pods' lives, with a fault at any call, and damage between two agents.
type simulation struct {
	*rig
	pods map[types.UID]*simulatedPod
	made int
}

type simulatedPod struct {
	request Request
	// path is set once its containers use the volume.
	path        string
	terminating bool
}

func TestVolumesSurviveAnyCrash(t *testing.T) {
	isolate.Need(t)
	if seed := flag.Lookup("rapid.seed"); seed.Value.String() == "0" {
		if err := seed.Value.Set("1"); err != nil {
			t.Fatal(err)
		}
	}
	rapid.Check(t, func(t *rapid.T) {
		s := &simulation{rig: startRig(t, func(*timing) {}), pods: map[types.UID]*simulatedPod{}}
		if rapid.IntRange(0, 3).Draw(t, "driver") == 3 {
			s.driver.locked(func() { s.driver.capabilities = []spec.NodeServiceCapability_RPC_Type{} })
		}
		for range rapid.IntRange(4, 12).Draw(t, "steps") {
			s.step(t)
			s.check()
		}
		for uid := range s.pods {
			s.mustUnmount(uid)
		}
		s.awaitNothingLeft()
		if mounts := s.driver.mounted(); len(mounts) > 0 {
			t.Fatalf("the driver was never asked to undo %v", mounts)
		}
	})
}

func (s *simulation) step(t *rapid.T) {
	s.planFault(t)
	switch action := rapid.SampledFrom([]string{"add", "delete", "retry", "restart", "reboot", "restart driver"}).Draw(t, "action"); {
	case action == "add" || len(s.pods) == 0:
		s.made++
		uid := types.UID(fmt.Sprint(s.made))
		s.pods[uid] = &simulatedPod{request: rapid.SampledFrom([]Request{claim(uid, "h"), claim(uid, "g"), inline(uid)}).Draw(t, "volume")}
		s.sync(uid)
	case action == "delete" || action == "retry":
		uid := rapid.SampledFrom(slices.Sorted(maps.Keys(s.pods))).Draw(t, "pod")
		s.pods[uid].terminating = s.pods[uid].terminating || action == "delete"
		s.sync(uid)
	case action == "restart driver":
		s.stopPlug()
		s.register()
	default:
		s.locked(s.stop)
		s.recover(t, action == "reboot")
	}
	s.settle()
	if s.lifetime.Err() != nil {
		s.recover(t, rapid.Bool().Draw(t, "reboot"))
		s.settle()
	}
}

// sync does for a pod what the provider does.
func (s *simulation) sync(uid types.UID) {
	switch pod := s.pods[uid]; {
	case pod.terminating:
		if pod.path = ""; s.Unmount(s.t.Context(), uid) == nil {
			delete(s.pods, uid)
		}
	case pod.path == "":
		if path, err := s.Mount(s.t.Context(), pod.request); err == nil {
			pod.path = path
		}
	case !s.Resume(pod.request, pod.path):
		s.t.Fatalf("the volume of pod %s is forgotten", uid)
	}
}

// settle waits for the work in the background, so that a seed repeats.
func (s *simulation) settle() {
	s.eventually("no volume is being unstaged", func() (idle bool) {
		s.locked(func() {
			idle = !slices.ContainsFunc(slices.Collect(maps.Values(s.volumes)), func(v *volume) bool { return len(v.users) == 0 })
		})
		return idle || s.lifetime.Err() != nil
	})
	s.driver.setInterceptor(nil)
}

// planFault spoils one of the next calls.
func (s *simulation) planFault(t *rapid.T) {
	fault := rapid.SampledFrom([]string{"none", "none", "crash", "crash among files", "time-out", "refusal"}).Draw(t, "fault")
	at, withEffect := rapid.Int32Range(1, 2).Draw(t, "call"), rapid.Bool().Draw(t, "effect")
	m, calls := s.Manager, new(atomic.Int32)
	s.driver.setInterceptor(func(method, path string, do func() error) error {
		if calls.Add(1) != at || fault == "none" {
			return do()
		}
		if fault == "refusal" {
			return status.Error(codes.Internal, fault)
		}
		var err error
		if withEffect {
			err = do()
		}
		// The agent has yet to write the second copy, or has already removed it.
		if undoes := method == unstage || method == unpublish; fault == "crash among files" && undoes == withEffect && s.driver.mounted()[path] == "" {
			err = errors.Join(err, os.RemoveAll(dataFileOf(path)))
		}
		if err != nil {
			s.t.Errorf("%s: %v", method, err)
		}
		if fault != "time-out" {
			m.locked(m.stop)
		}
		return status.Error(codes.DeadlineExceeded, fault)
	})
}

// recover starts the next agent.
func (s *simulation) recover(t *rapid.T, reboot bool) {
	s.kill()
	s.driver.setInterceptor(nil)
	if mounts := slices.Sorted(maps.Keys(s.driver.mounted())); len(mounts) > 0 {
		path := mounts[rapid.IntRange(0, len(mounts)-1).Draw(t, "damaged")]
		r, err := s.store.mounts.Read(dataFileOf(path))
		s.must(err)
		switch rapid.SampledFrom([]string{"none", "state", "lost state", "vol_data.json"}).Draw(t, "damage") {
		case "state":
			s.must(os.Truncate(s.store.path(r.name()), 9))
		case "lost state":
			s.must(os.Remove(s.store.path(r.name())))
		case "vol_data.json":
			s.must(os.Truncate(r.dataFile(), 0))
		}
	}
	if reboot {
		s.loseMounts()
		for _, pod := range s.pods {
			pod.path = ""
		}
	}
	s.open()
	s.check()
	s.run()
	s.register()
}

func (s *simulation) check() {
	mounts := s.driver.mounted()
	for path, handle := range mounts {
		if (handle == "h" || handle == "g") && !s.isInUse(handle) {
			s.t.Fatalf("%s may be detached while it is mounted at %s", handle, path)
		}
		if slices.ContainsFunc(slices.Collect(maps.Keys(s.pods)), func(uid types.UID) bool {
			return IsTarget(path, uid) && !slices.Contains(s.Pods(), uid)
		}) {
			s.t.Fatalf("%s would stay if its pod were an orphan", path)
		}
	}
	for uid, pod := range s.pods {
		if pod.path != "" && mounts[pod.path] == "" {
			s.t.Fatalf("pod %s has lost its volume", uid)
		}
	}
}
