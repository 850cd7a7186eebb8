package slurm

import (
	"cmp"
	"fmt"
	"slices"
	"syscall"
	"time"

	v1 "k8s.io/api/core/v1"

	"github.com/vkubelet/vkubelet/provider"
	"github.com/vkubelet/vkubelet/provider/slurm/batch"
	"github.com/vkubelet/vkubelet/provider/slurm/spool"
)

const (
	reasonCreating     = "ContainerCreating"
	reasonInitializing = "PodInitializing"
	reasonQueued       = "Queued"
	reasonUnconfirmed  = "SubmissionUnconfirmed"
	reasonNotSubmitted = "FailedSubmit"
	reasonSuspended    = "JobSuspended"
	reasonNoLink       = "JobUnreachable"
	reasonJobFailed    = "JobFailed"
	reasonJobLost      = "JobLost"
	reasonOOMKilled    = "OOMKilled"
)

// briefQueueing is how long even an idle site may show a job as pending.
const briefQueueing = 10 * time.Second

// status is what the pod shows. held says why a container keeps the job from being submitted, or returns nil.
func (f *facts) status(m *moment, held func(container string) *v1.ContainerStateWaiting) provider.Status {
	state := f.state()
	switch {
	case f.outcome != nil:
		return f.outcome.Clone()
	case f.report != nil || f.hasRun:
		return f.runningStatus(m)
	case state.is(statePreparing, stateSubmitting):
		return waitingStatus(f.pod, held)
	}
	waiting := f.queueWaiting()
	if waiting != nil && waiting.Reason == reasonQueued && f.initializesAsUsual(m) {
		waiting = &v1.ContainerStateWaiting{Reason: reasonInitializing, Message: waiting.Message}
	}
	status := waitingStatus(f.pod, func(string) *v1.ContainerStateWaiting { return waiting })
	if waiting != nil {
		status.Message = waiting.Message
	}
	return status
}

// initializesAsUsual reports whether a pod with init containers has been queued too briefly to
// show it as the reason. Clients of such a pod expect PodInitializing.
func (f *facts) initializesAsUsual(m *moment) bool {
	return startingReason(f.pod) == reasonInitializing && f.shownAsQueued() == nil && !m.reached(f.submission.at.Add(briefQueueing))
}

// queueWaiting says why a pod that has been handed to Slurm has not started. It is nil for the moment until the first poll.
func (f *facts) queueWaiting() *v1.ContainerStateWaiting {
	own, name := f.ownJob(), f.jobName()
	switch {
	case f.state() == stateUnconfirmed:
		return &v1.ContainerStateWaiting{Reason: reasonUnconfirmed, Message: "It is not known whether Slurm took the job; looking for it in the queue"}
	case f.state() == stateEnding:
		return &v1.ContainerStateWaiting{Reason: startingReason(f.pod), Message: name + " has ended"}
	case own == nil && f.queue.away:
		return &v1.ContainerStateWaiting{Reason: reasonQueued, Message: name + " was submitted, and Slurm's controller does not answer"}
	case own == nil:
		return f.shownAsQueued()
	case !own.State.Pending():
		return &v1.ContainerStateWaiting{Reason: startingReason(f.pod), Message: fmt.Sprintf("%s is starting on %s", name, own.Node)}
	case own.Reason == "":
		return &v1.ContainerStateWaiting{Reason: reasonQueued, Message: name + " is pending"}
	}
	return &v1.ContainerStateWaiting{Reason: reasonQueued, Message: name + " is pending: " + own.Reason}
}

// shownAsQueued returns what an earlier agent showed, so that a restart rewrites no queued pod's status.
func (f *facts) shownAsQueued() *v1.ContainerStateWaiting {
	if f.pod != nil && len(f.pod.Status.ContainerStatuses) > 0 {
		if waiting := f.pod.Status.ContainerStatuses[0].State.Waiting; waiting != nil && waiting.Reason == reasonQueued {
			return waiting
		}
	}
	return nil
}

func (f *facts) jobName() string {
	if f.submission.jobID == "" {
		return "The pod's Slurm job"
	}
	return "Slurm job " + f.submission.jobID
}

// waitingStatus is that of a pod whose containers have yet to be created. With no reason to show, it is Settling.
func waitingStatus(pod *v1.Pod, why func(container string) *v1.ContainerStateWaiting) provider.Status {
	status := provider.Status{Phase: v1.PodPending, OffHost: true, Settling: true}
	if pod == nil {
		return status
	}
	usual := &v1.ContainerStateWaiting{Reason: startingReason(pod)}
	describe := func(specs []v1.Container) (list []v1.ContainerStatus) {
		for i := range specs {
			waiting := why(specs[i].Name)
			status.Settling = status.Settling && waiting == nil
			list = append(list, v1.ContainerStatus{
				Name: specs[i].Name, Image: specs[i].Image, Started: new(false),
				State: v1.ContainerState{Waiting: cmp.Or(waiting, usual).DeepCopy()},
			})
		}
		return list
	}
	status.InitContainers = describe(pod.Spec.InitContainers)
	status.Containers = describe(pod.Spec.Containers)
	return status
}

// startingReason is what the kubelet shows for a container that nothing holds back.
func startingReason(pod *v1.Pod) string {
	if pod != nil && len(pod.Spec.InitContainers) > 0 {
		return reasonInitializing
	}
	return reasonCreating
}

// lastKnown is the job's latest status, or else the one that the API server has.
func (f *facts) lastKnown(t timing) provider.Status {
	var status provider.Status
	switch {
	case f.report != nil && !f.reportMayLag(t):
		status = f.report.Status.Clone()
	case f.hasRun:
		shown := &f.pod.Status
		status = provider.Status{
			Phase: shown.Phase, SandboxReady: true,
			InitContainers: shown.InitContainerStatuses, Containers: shown.ContainerStatuses, EphemeralContainers: shown.EphemeralContainerStatuses,
		}.Clone()
	}
	status.OffHost = true
	return status
}

// runningStatus is for a pod whose job has started, until its outcome is decided.
func (f *facts) runningStatus(m *moment) provider.Status {
	status := f.lastKnown(m.timing)
	if status.Finished() {
		status.Phase, status.Reason, status.Message, status.Disrupted = v1.PodPending, "", "", false
		if slices.ContainsFunc(status.Containers, hasStarted) {
			status.Phase = v1.PodRunning
		}
	}
	own := f.ownJob()
	switch {
	case f.state() == stateEnding:
		status.Message = f.jobName() + " has ended"
		withdrawReadiness(&status)
	case own != nil && (own.State == batch.Suspended || own.State == "STOPPED"):
		status.Reason, status.Message = reasonSuspended, f.jobName()+" is suspended"
		withdrawReadiness(&status)
	case !f.link.up && m.reached(cmp.Or(f.link.lostAt, f.reportedAt, f.submission.at).Add(m.linkTimeout)),
		// What an earlier agent found out holds until the job connects.
		!f.link.up && f.pod != nil && f.pod.Status.Reason == reasonNoLink:
		status.Reason = reasonNoLink
		status.Message = f.jobName() + " has no connection to the agent"
		withdrawReadiness(&status)
	case status.Message == "" && f.report != nil:
		status.Message = fmt.Sprintf("%s runs on %s", f.jobName(), f.report.Host)
	}
	return status
}

// finalStatus is the outcome of a pod that isOver.
func (f *facts) finalStatus(t timing) provider.Status {
	status := f.lastKnown(t)
	status.SandboxReady, status.Settling, status.ResizeError = false, false, ""
	if failure := f.failure(); failure != nil {
		status.Phase = v1.PodFailed
		status.Reason, status.Message, status.Disrupted = failure.Reason, failure.Message, failure.Disrupted
	} else if !f.final() || !status.Finished() {
		status.Phase = v1.PodFailed
	}
	eachContainer(&status, func(c *v1.ContainerStatus) {
		switch {
		case c.State.Waiting != nil && c.LastTerminationState.Terminated != nil && !f.final():
			// It was waiting for a restart, so its last exit is its true one.
			c.State, c.LastTerminationState = c.LastTerminationState, v1.ContainerState{}
		case c.State.Running != nil:
			exit := provider.UnknownExit()
			exit.StartedAt, exit.ContainerID = c.State.Running.StartedAt, c.ContainerID
			c.State = v1.ContainerState{Terminated: exit}
			c.Ready, c.Started = false, new(false)
		}
		if status.Reason == reasonOOMKilled && exitedBy(*c, syscall.SIGKILL) && hasStarted(*c) {
			c.State.Terminated.Reason = reasonOOMKilled
		}
	})
	return status
}

// failure says why the pod has failed whatever its containers' exits were, or is nil if those decide.
func (f *facts) failure() *batch.Failure {
	var cause spool.Cause
	if f.report != nil {
		cause = f.report.Stopping
	}
	bySlurm := f.slurmFailure()
	switch {
	case f.final() && cause == "" && (bySlurm == nil || !wasKilled(f.report.Status)):
		return nil
	case cause == spool.CauseDeadline:
		return &batch.Failure{Reason: "DeadlineExceeded", Message: "Pod was active on the node longer than the specified deadline"}
	case cause == spool.CauseTimeLimit:
		timedOut := batch.Job{ID: f.submission.jobID, State: batch.Timeout}
		if own := f.ownJob(); own != nil {
			timedOut.TimeLimit = own.TimeLimit
		}
		return timedOut.Failure()
	case cause == spool.CauseUnsupported:
		return &batch.Failure{Reason: provider.ReasonUnsupportedField, Message: f.report.Message}
	case f.stopping() && (cause == spool.CauseStop || bySlurm == nil || !f.queue.cancelledAt.IsZero()) && cause != spool.CauseBroken:
		return nil
	case bySlurm != nil:
		return bySlurm
	case cause == spool.CauseBroken:
		return &batch.Failure{Reason: reasonJobFailed, Message: fmt.Sprintf("%s has failed: %s", f.jobName(), f.report.Message)}
	case cause == spool.CauseSignal:
		return &batch.Failure{Reason: "Cancelled", Message: f.jobName() + " was stopped by a signal"}
	case f.queue.ending != nil:
		message := fmt.Sprintf("%s exited with code %d and left no final report", f.jobName(), f.queue.ending.ExitCode)
		return &batch.Failure{Reason: reasonJobFailed, Message: message}
	}
	// Whatever a pod can do to its own job leaves a last Report or a note in the output. A node that fails leaves neither.
	return &batch.Failure{Reason: reasonJobLost, Message: f.jobName() + " has left the queue, and Slurm no longer says why", Disrupted: true}
}

// slurmFailure is Slurm's own cause for the job's end, from squeue or sacct, or else from the job's output.
func (f *facts) slurmFailure() *batch.Failure {
	noted := batch.Job{ID: f.submission.jobID, State: f.folder.outputState}
	switch {
	case f.queue.requeued && noted.State != batch.Preempted && noted.State != batch.NodeFail:
		noted.State = batch.Requeued
	case f.queue.requeued, f.queue.ending == nil:
	case f.queue.ending.State == batch.Cancelled && f.queue.ending.Node != "" && f.folder.claimant == "" && noted.State == "":
		// A job that may not be requeued is cancelled by the node whose prolog fails.
		message := fmt.Sprintf("%s was cancelled on %s before its script began, as when the node's prolog fails", f.jobName(), f.queue.ending.Node)
		return &batch.Failure{Reason: "LaunchFailed", Message: message, Disrupted: true}
	case f.queue.ending.Failure() != nil:
		return f.queue.ending.Failure()
	case f.queue.ending.Restarts > 0 && !f.final():
		// This is the end of a later run, which never starts the pod.
		noted.State = cmp.Or(noted.State, batch.Requeued)
	}
	return noted.Failure()
}

// rejection is for a pod that has ended before any container could start, because no such pod can run here.
func (f *facts) rejection() *provider.Rejection {
	if f.final() && f.report.Stopping == spool.CauseUnsupported {
		return &provider.Rejection{Reason: provider.ReasonUnsupportedField, Message: f.report.Message, Local: true}
	}
	return f.refusal
}

func hasStarted(c v1.ContainerStatus) bool { return c.ContainerID != "" }

func eachContainer(status *provider.Status, visit func(*v1.ContainerStatus)) {
	for _, list := range [][]v1.ContainerStatus{status.InitContainers, status.Containers, status.EphemeralContainers} {
		for i := range list {
			visit(&list[i])
		}
	}
}

// withdrawReadiness leaves a completed init container as it is, which counts as ready.
func withdrawReadiness(status *provider.Status) {
	eachContainer(status, func(c *v1.ContainerStatus) { c.Ready = c.Ready && c.State.Running == nil })
}
