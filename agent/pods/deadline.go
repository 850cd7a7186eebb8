package pods

import (
	"math"
	"slices"
	"sync"
	"time"

	v1 "k8s.io/api/core/v1"
	"k8s.io/apimachinery/pkg/util/sets"

	"github.com/vkubelet/vkubelet/provider"
	"github.com/vkubelet/vkubelet/provider/podspec"
)

const (
	reasonDeadline  = "DeadlineExceeded"
	messageDeadline = "Pod was active on the node longer than the specified deadline"
)

// gracePeriod is how long the pod may take to stop. It is at least a second,
// which is all that an orphan gets.
func gracePeriod(pod *v1.Pod) time.Duration {
	var grace int64
	switch {
	case pod.DeletionGracePeriodSeconds != nil:
		grace = *pod.DeletionGracePeriodSeconds
	case pod.Spec.TerminationGracePeriodSeconds != nil:
		grace = *pod.Spec.TerminationGracePeriodSeconds
	}
	return seconds(max(grace, 1))
}

// seconds stops short of where a Duration would overflow.
func seconds(n int64) time.Duration { return time.Duration(min(n, math.MaxInt32)) * time.Second }

// activeUntil comes from the spec and the status alone, so every agent agrees on it.
// As under the kubelet, it is a time of day, which a step of the clock brings nearer or puts off.
func (s podSync) activeUntil() (time.Time, bool) {
	limit, start := s.pod.Spec.ActiveDeadlineSeconds, s.previous().StartTime
	if limit == nil || start == nil {
		return time.Time{}, false
	}
	return start.Add(seconds(*limit)), true
}

func (s podSync) pastDeadline() bool {
	until, limited := s.activeUntil()
	return limited && !s.c.wallClock().Before(until)
}

func (s podSync) armDeadline() {
	s.disarmDeadline()
	if until, limited := s.activeUntil(); limited {
		c, uid := s.c, s.pod.UID
		s.state.deadline = newWallTimer(s.c.wallClock, until, func() { c.PodChanged(uid) })
	}
}

func (s podSync) disarmDeadline() {
	if s.state.deadline != nil {
		s.state.deadline.stop()
		s.state.deadline = nil
	}
}

// failIfPastDeadline decides whether the pod that is being stopped has run out of time.
func (s podSync) failIfPastDeadline(report provider.Status) {
	if s.state.failure != nil || provider.IsTerminal(s.pod.Status.Phase) || !s.pastDeadline() {
		return
	}
	if until, _ := s.activeUntil(); endedBefore(s.pod, report, until) {
		return
	}
	s.state.failure = &provider.Rejection{Reason: reasonDeadline, Message: messageDeadline}
	s.event(false, reasonDeadline, messageDeadline)
}

// endedBefore reports whether the pod ended by itself in time, which an agent
// that was down may learn only after the deadline.
func endedBefore(pod *v1.Pod, report provider.Status, deadline time.Time) bool {
	policy := pod.Spec.RestartPolicy
	if policy == v1.RestartPolicyAlways {
		return false
	}
	// Sidecars do not affect a pod's outcome, and may outlast the rest.
	sidecars := sets.New[string]()
	for i := range pod.Spec.InitContainers {
		if init := &pod.Spec.InitContainers[i]; podspec.IsSidecar(init) {
			sidecars.Insert(init.Name)
		}
	}
	inits := slices.DeleteFunc(slices.Clone(report.InitContainers), func(status v1.ContainerStatus) bool { return sidecars.Has(status.Name) })
	ended := 0
	for i, status := range slices.Concat(inits, report.Containers) {
		exit := status.State.Terminated
		if exit == nil || exit.FinishedAt.IsZero() || !exit.FinishedAt.Time.Before(deadline) {
			return false
		}
		if exit.ExitCode != 0 && policy != v1.RestartPolicyNever {
			return false
		}
		if i >= len(inits) {
			ended++
		} else if exit.ExitCode != 0 {
			return true
		}
	}
	return ended == len(pod.Spec.Containers)
}

// clockCheckPeriod is the longest that a step of the clock goes unnoticed.
const clockCheckPeriod = 10 * time.Second

// wallTimer fires at a time of day. A time.Timer counts elapsed time, whatever the clock does.
type wallTimer struct {
	mu sync.Mutex
	// timer is nil once stopped.
	timer *time.Timer
}

func newWallTimer(now func() time.Time, at time.Time, fire func()) *wallTimer {
	t := &wallTimer{}
	t.mu.Lock()
	defer t.mu.Unlock()
	t.timer = time.AfterFunc(min(at.Sub(now()), clockCheckPeriod), func() {
		t.mu.Lock()
		defer t.mu.Unlock()
		switch left := at.Sub(now()); {
		case t.timer == nil:
		case left > 0:
			t.timer.Reset(min(left, clockCheckPeriod))
		default:
			fire()
		}
	})
	return t
}

func (t *wallTimer) stop() {
	t.mu.Lock()
	defer t.mu.Unlock()
	t.timer.Stop()
	t.timer = nil
}
