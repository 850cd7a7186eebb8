package agent

import (
	"errors"
	"log/slog"
	"sync"
	"testing"
	"testing/synctest"
	"time"

	v1 "k8s.io/api/core/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/types"
	"k8s.io/apimachinery/pkg/util/sets"

	"github.com/vkubelet/vkubelet/provider"
)

func TestLastKnownPodsWaitNoLongerForAnAPIServerThatAnswersNowAndThen(t *testing.T) {
	for name, test := range map[string]struct {
		answersAt func(second int) bool
		claiming  bool
		want      int
	}{
		"never":              {answersAt: func(int) bool { return false }, want: 15},
		"once, at the end":   {answersAt: func(s int) bool { return s == 14 }, want: 19},
		"every ten seconds":  {answersAt: func(s int) bool { return s%10 == 3 }, want: 18},
		"always":             {answersAt: func(int) bool { return true }, want: 20},
		"throughout a claim": {answersAt: func(s int) bool { return s <= 40 }, claiming: true, want: 45},
	} {
		synctest.Test(t, func(t *testing.T) {
			var c contact
			c.begin()
			c.claiming.Store(test.claiming)
			second := 0
			for ; !c.away() && !c.stalled() && second < 100; second++ {
				if test.answersAt(second) {
					c.answered()
				}
				time.Sleep(time.Second)
			}
			if second != test.want {
				t.Errorf("answers %s: the pods waited %d s, want %d", name, second, test.want)
			}
		})
	}
}

// bootingHost is a provider, its last known pods, and a pod controller that syncs a pod when asked.
type bootingHost struct {
	provider.Provider
	fallback *fallbackInputs

	mu                   sync.Mutex
	away                 bool
	running, onLastKnown sets.Set[types.UID]
}

func (*bootingHost) Pods() (pods []*v1.Pod) {
	for _, uid := range []types.UID{"early", "late", "held"} {
		pods = append(pods, &v1.Pod{ObjectMeta: metav1.ObjectMeta{UID: uid}})
	}
	return pods
}

func (*bootingHost) WhyHeld(pod *v1.Pod) error {
	if pod.UID == "held" {
		return errors.New("it may run elsewhere")
	}
	return nil
}

func (*bootingHost) Reconnected() {}

func (h *bootingHost) KnownPods() (known []provider.KnownPod) {
	h.mu.Lock()
	defer h.mu.Unlock()
	for _, pod := range h.Pods() {
		var main v1.ContainerStatus
		if h.running.Has(pod.UID) {
			main.State.Running = &v1.ContainerStateRunning{}
		}
		known = append(known, provider.KnownPod{Pod: pod, Status: provider.Status{Containers: []v1.ContainerStatus{main}}})
	}
	return known
}

func (h *bootingHost) isAway() bool {
	h.mu.Lock()
	defer h.mu.Unlock()
	return h.away
}

func (h *bootingHost) sync(uid types.UID) {
	h.mu.Lock()
	defer h.mu.Unlock()
	h.onLastKnown.Delete(uid)
	if h.fallback.For(&v1.Pod{ObjectMeta: metav1.ObjectMeta{UID: uid}}) != nil {
		h.onLastKnown.Insert(uid)
	}
}

// someInputs differs from noInputs in giving a value that is not nil.
type someInputs struct{ noInputs }

func (someInputs) For(*v1.Pod) provider.Inputs { return struct{ provider.Inputs }{} }

func TestPodsComeBackIfTheAPIServerLeavesJustAfterTheRegistration(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		h := &bootingHost{running: sets.New[types.UID](), onLastKnown: sets.New[types.UID]()}
		h.fallback = &fallbackInputs{
			cluster: noInputs{}, lastKnown: someInputs{}, store: h, provider: h,
			away: h.isAway, changed: h.sync, log: slog.New(slog.DiscardHandler),
		}
		go h.fallback.run(t.Context(), h.fallback.podsDown())
		phase := func(away bool, length time.Duration, running types.UID, want ...types.UID) {
			t.Helper()
			h.mu.Lock()
			h.away = away
			h.running.Insert(running)
			h.mu.Unlock()
			time.Sleep(length)
			h.mu.Lock()
			defer h.mu.Unlock()
			if !h.onLastKnown.Equal(sets.New(want...)) {
				t.Errorf("the pods with last known inputs are %v, want %v", sets.List(h.onLastKnown), want)
			}
		}
		phase(false, 3*time.Second, "early")
		phase(true, time.Hour, "", "late")
		phase(false, 3*time.Second, "")
		phase(true, 3*time.Second, "", "late")
		// The pod is now down for another reason, and a later outage is an ordinary one.
		phase(false, 2*steadyContact, "")
		phase(true, time.Hour, "")
	})
}
