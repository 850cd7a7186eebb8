package pods

import (
	"context"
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

	// clockCheckPeriod is the longest that a step of the clock goes unnoticed.
	clockCheckPeriod = 10 * time.Second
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
	// The cap keeps the Duration from overflowing.
	return time.Duration(min(max(grace, 1), math.MaxInt32)) * time.Second
}

func (s podSync) pastDeadline() bool {
	until, limited := podspec.ActiveUntil(s.pod, s.previous())
	return limited && !s.c.wallClock().Before(until)
}

// armDeadline queues the pod once its deadline has passed. A timer counts elapsed
// time and would miss a step of the clock, so this reads the clock again now and then.
func (s podSync) armDeadline(ctx context.Context) {
	s.disarmDeadline()
	until, limited := podspec.ActiveUntil(s.pod, s.previous())
	if !limited {
		return
	}
	ctx, s.state.cancelDeadline = context.WithCancel(ctx)
	c, uid := s.c, s.pod.UID
	go func() {
		for c.wallClock().Before(until) {
			select {
			case <-ctx.Done():
				return
			case <-time.After(min(until.Sub(c.wallClock()), clockCheckPeriod)):
			}
		}
		c.PodChanged(uid)
	}()
}

func (s podSync) disarmDeadline() {
	if s.state.cancelDeadline != nil {
		s.state.cancelDeadline()
	}
}

// failIfPastDeadline decides whether the pod that is being stopped has run out of time.
func (s podSync) failIfPastDeadline(report provider.Status) {
	if s.state.failure != nil || provider.IsTerminal(s.pod.Status.Phase) || !s.pastDeadline() {
		return
	}
	if until, _ := podspec.ActiveUntil(s.pod, s.previous()); endedBefore(s.pod, report, until) {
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
