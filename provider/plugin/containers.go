package plugin

import (
	"cmp"
	"slices"

	v1 "k8s.io/api/core/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/types"
	"k8s.io/utils/ptr"

	"github.com/vkubelet/vkubelet/provider"
)

const (
	reasonCreating     = "ContainerCreating"
	reasonInitializing = "PodInitializing"
	reasonCompleted    = "Completed"

	// assumed marks an init container's end that no report has confirmed. A standby has
	// only the pod's status, which has no other field for the mark, so never reword it.
	assumed = "Not reported by the plugin; assumed, as the job has started"
)

// containerStatuses is what is known of a job's containers, in the order of the spec.
// What an entry points to is never modified, so that shallow copies can be handed out.
//
// None has Resources, which makes the API server refuse to resize a running pod.
type containerStatuses struct {
	Init []v1.ContainerStatus `json:"init,omitempty"`
	Main []v1.ContainerStatus `json:"main"`
}

func newContainerStatuses(pod *v1.Pod) containerStatuses {
	waiting := func(specs []v1.Container, reason string) (list []v1.ContainerStatus) {
		for i := range specs {
			list = append(list, v1.ContainerStatus{
				Name: specs[i].Name, Image: specs[i].Image, Started: new(false),
				State: v1.ContainerState{Waiting: &v1.ContainerStateWaiting{Reason: reason}},
			})
		}
		return list
	}
	reason := reasonCreating
	if len(pod.Spec.InitContainers) > 0 {
		reason = reasonInitializing
	}
	return containerStatuses{Init: waiting(pod.Spec.InitContainers, reason), Main: waiting(pod.Spec.Containers, reason)}
}

func (c containerStatuses) clone() containerStatuses {
	return containerStatuses{slices.Clone(c.Init), slices.Clone(c.Main)}
}

func (c containerStatuses) all() []v1.ContainerStatus { return slices.Concat(c.Init, c.Main) }

func (c containerStatuses) each(visit func(*v1.ContainerStatus)) {
	for _, list := range [][]v1.ContainerStatus{c.Init, c.Main} {
		for i := range list {
			visit(&list[i])
		}
	}
}

// main returns nil for a name that is no main container's.
func (c containerStatuses) main(name string) *v1.ContainerStatus {
	if i := slices.IndexFunc(c.Main, func(s v1.ContainerStatus) bool { return s.Name == name }); i >= 0 {
		return &c.Main[i]
	}
	return nil
}

// resume copies the statuses that an earlier agent published.
func (c containerStatuses) resume(status *v1.PodStatus) {
	published := slices.Concat(status.InitContainerStatuses, status.ContainerStatuses)
	c.each(func(own *v1.ContainerStatus) {
		for _, theirs := range published {
			if theirs.Name == own.Name && !hasEnded(*own) && (hasRun(theirs) || hasEnded(theirs)) {
				*own = *theirs.DeepCopy()
			}
		}
	})
}

// update applies a plugin's report. Containers that the pod lacks are ignored.
func (c containerStatuses) update(uid types.UID, report podReport, limit textLimit, now metav1.Time) {
	reports := slices.Concat(report.InitContainers, report.Containers)
	reportOf := func(name string) int {
		return slices.IndexFunc(reports, func(r containerReport) bool { return r.Name == name && r.hasState() })
	}
	c.each(func(status *v1.ContainerStatus) {
		if i := reportOf(status.Name); i >= 0 && (!hasEnded(*status) || isAssumed(*status) && reports[i].State.Terminated != nil) {
			*status = withReport(*status, uid, reports[i], limit, now)
		}
	})

	started := slices.ContainsFunc(c.Main, hasRun)
	for i := range c.Init {
		init := &c.Init[i]
		// Only the Docker plugin reports init containers. Left waiting, they would
		// show a running pod as initialising for ever.
		if started && !hasEnded(*init) && reportOf(init.Name) < 0 {
			init.ContainerID = containerID(uid, init.Name)
			*init = withExit(*init, v1.ContainerStateTerminated{Reason: reasonCompleted, Message: assumed}, now)
		}
		init.Ready = succeeded(*init)
	}
}

// retractAssumed is for a pod that has ended. If it failed, an init container may be why.
func (c containerStatuses) retractAssumed(now metav1.Time) {
	if every(c.all(), succeeded) {
		return
	}
	exit := *provider.UnknownExit()
	exit.Message = "The plugin does not say how this container ended, and the job has failed"
	for i, init := range c.Init {
		if isAssumed(init) {
			c.Init[i] = withExit(init, exit, now)
		}
	}
}

func containerID(uid types.UID, name string) string { return "plugin://" + string(uid) + "/" + name }

// withReport applies a report. If that has several states, the most advanced counts.
func withReport(status v1.ContainerStatus, uid types.UID, report containerReport, limit textLimit, now metav1.Time) v1.ContainerStatus {
	switch state := report.State; {
	case state.Terminated != nil:
		exit := v1.ContainerStateTerminated{ExitCode: ptr.Deref(state.Terminated.ExitCode, provider.UnknownExit().ExitCode)}
		defaultReason := "Error"
		if state.Terminated.ExitCode == nil {
			defaultReason = provider.UnknownExit().Reason
		} else if exit.ExitCode == 0 {
			defaultReason = reasonCompleted
		}
		exit.Reason, exit.Message = reasonAndMessage(state.Terminated.Reason, state.Terminated.Message, defaultReason, limit)
		exit.FinishedAt = state.Terminated.FinishedAt.or(now)
		exit.StartedAt = state.Terminated.StartedAt.or(exit.FinishedAt)
		status.ContainerID = containerID(uid, status.Name)
		return withExit(status, exit, now)
	case state.Running != nil:
		if status.State.Running == nil {
			status.State = v1.ContainerState{Running: &v1.ContainerStateRunning{StartedAt: state.Running.StartedAt.or(now)}}
		}
		status.ContainerID = containerID(uid, status.Name)
		status.Ready, status.Started = ptr.Deref(report.Ready, true), new(true)
	default:
		reason, message := reasonAndMessage(state.Waiting.Reason, state.Waiting.Message, reasonCreating, limit)
		status.State = v1.ContainerState{Waiting: &v1.ContainerStateWaiting{Reason: reason, Message: message}}
		status.Ready, status.Started = false, new(false)
	}
	return status
}

func withExit(status v1.ContainerStatus, exit v1.ContainerStateTerminated, now metav1.Time) v1.ContainerStatus {
	exit.ContainerID = status.ContainerID
	if hasRun(status) && exit.FinishedAt.IsZero() {
		exit.StartedAt, exit.FinishedAt = now, now
	}
	if running := status.State.Running; running != nil {
		exit.StartedAt = running.StartedAt
	}
	if exit.FinishedAt.Before(&exit.StartedAt) {
		exit.FinishedAt = exit.StartedAt
	}
	status.State = v1.ContainerState{Terminated: &exit}
	status.Ready, status.Started = false, new(false)
	return status
}

// abandon ends the containers whose exit will never be reported.
func (c containerStatuses) abandon(message string, now metav1.Time) {
	exit := *provider.UnknownExit()
	exit.Message = cmp.Or(message, exit.Message)
	c.each(func(status *v1.ContainerStatus) {
		if !hasEnded(*status) {
			*status = withExit(*status, exit, now)
		}
	})
}

// done reports whether nothing runs, or ever will.
func (c containerStatuses) done() bool {
	failed := func(s v1.ContainerStatus) bool { return hasEnded(s) && !succeeded(s) }
	return !slices.ContainsFunc(c.all(), isRunning) && (slices.ContainsFunc(c.Init, failed) || every(c.Main, hasEnded))
}

func (c containerStatuses) phase(finished bool) v1.PodPhase {
	switch {
	case finished && every(c.all(), succeeded):
		return v1.PodSucceeded
	case finished:
		return v1.PodFailed
	case slices.ContainsFunc(c.Main, hasRun):
		return v1.PodRunning
	}
	return v1.PodPending
}

func hasRun(s v1.ContainerStatus) bool    { return s.ContainerID != "" }
func isRunning(s v1.ContainerStatus) bool { return s.State.Running != nil }
func hasEnded(s v1.ContainerStatus) bool  { return s.State.Terminated != nil }

func isAssumed(s v1.ContainerStatus) bool {
	return hasEnded(s) && s.State.Terminated.Message == assumed
}

// succeeded looks at the reason too, as Slurm can give a job that it killed the exit code 0.
func succeeded(s v1.ContainerStatus) bool {
	exit := s.State.Terminated
	return exit != nil && exit.ExitCode == 0 && exit.Reason != "SlurmJobTimeout" && exit.Reason != "OOMKilled"
}

func every(list []v1.ContainerStatus, holds func(v1.ContainerStatus) bool) bool {
	return !slices.ContainsFunc(list, func(s v1.ContainerStatus) bool { return !holds(s) })
}
