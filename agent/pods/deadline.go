package pods

import (
	"math"
	"slices"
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
func (w work) activeUntil() (time.Time, bool) {
	limit, start := w.pod.Spec.ActiveDeadlineSeconds, w.previous().StartTime
	if limit == nil || start == nil {
		return time.Time{}, false
	}
	return start.Add(seconds(*limit)), true
}

func (w work) pastDeadline() bool {
	until, limited := w.activeUntil()
	return limited && !w.c.wallClock().Before(until)
}

func (w work) armDeadline() {
	w.disarmDeadline()
	if until, limited := w.activeUntil(); limited {
		c, uid := w.c, w.pod.UID
		w.deadline = newWallTimer(w.c.wallClock, until, func() { c.PodChanged(uid) })
	}
}

func (w work) disarmDeadline() {
	if w.deadline != nil {
		w.deadline.stop()
		w.deadline = nil
	}
}

// judgeDeadline decides whether the pod that is being stopped has run out of time.
func (w work) judgeDeadline(report provider.Status) {
	if w.verdict != nil || provider.IsTerminal(w.pod.Status.Phase) || !w.pastDeadline() {
		return
	}
	if until, _ := w.activeUntil(); endedBefore(w.pod, report, until) {
		return
	}
	w.verdict = &provider.Rejection{Reason: reasonDeadline, Message: messageDeadline}
	w.event(false, reasonDeadline, messageDeadline)
}

// endedBefore reports whether the pod came to its own end in time, which an agent
// that was down may learn only after the deadline.
func endedBefore(pod *v1.Pod, report provider.Status, deadline time.Time) bool {
	policy := pod.Spec.RestartPolicy
	if policy == v1.RestartPolicyAlways {
		return false
	}
	// Sidecars have no say in how a pod ends, and may outlast the rest.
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
