package plugin

import "slices"

// podState says where a pod is in its life. Only transition changes it.
type podState string

const (
	// stateUnsubmitted means that the plugin has nothing. The submission is retried with back-off.
	stateUnsubmitted podState = "Unsubmitted"
	// stateRefused means that the pod cannot be submitted as it is. It is tried again only if its spec changes.
	stateRefused podState = "Refused"
	// stateSubmitting means that a worker is claiming the attempt or sending /create. Stop waits for the outcome.
	stateSubmitting podState = "Submitting"
	// stateUnconfirmed means that a request may have made a job. The polls look for it, and /create is not repeated.
	stateUnconfirmed podState = "Unconfirmed"
	// stateSubmitted means that the plugin has the job. After Stop, a worker sends /delete.
	stateSubmitted podState = "Submitted"
	// stateCancelling means that /delete failed, but may have taken effect. It is retried with back-off.
	stateCancelling podState = "Cancelling"
	// stateCancelled means that the plugin accepted /delete. The job may still run, so it is still polled.
	stateCancelled podState = "Cancelled"
	// stateFinished means that nothing runs. The plugin keeps the job's logs until Remove.
	stateFinished podState = "Finished"
	// stateCleared means that nothing runs, and the plugin has nothing to delete.
	stateCleared podState = "Cleared"
	// stateRemoving means that the agent is done with the pod. /delete is retried, by a later agent too.
	stateRemoving podState = "Removing"
	// stateRemoved means that only the checkpoint is left to delete.
	stateRemoved podState = "Removed"
)

// trigger is something that has happened to a pod.
type trigger string

const (
	onAttemptStarted trigger = "AttemptStarted"
	// onAttemptEnded says that this agent's attempt is over. It counts only if no other outcome was noted.
	onAttemptEnded trigger = "AttemptEnded"
	// onAttemptWithdrawn says that the journal has no attempt that may have made a job.
	onAttemptWithdrawn trigger = "AttemptWithdrawn"
	// onOutcomeUnknown says that this agent's attempt, or another's, may have made a job.
	onOutcomeUnknown trigger = "OutcomeUnknown"
	onRefused        trigger = "Refused"
	onSpecChanged    trigger = "SpecChanged"
	onJobFound       trigger = "JobFound"
	onDeleteFailed   trigger = "DeleteFailed"
	onDeleted        trigger = "Deleted"
	// onEnded says that no container runs, or ever will.
	onEnded  trigger = "Ended"
	onRemove trigger = "Remove"
)

// next returns the state that follows a trigger, or s if the trigger does not apply. That is usual,
// as no lock is held during a request, and a poll may have moved the pod by the time of the answer.
func (s podState) next(on trigger) podState {
	switch {
	case on == onAttemptStarted && s == stateUnsubmitted:
		return stateSubmitting
	case on == onAttemptEnded && s == stateSubmitting,
		on == onAttemptWithdrawn && s == stateUnconfirmed,
		on == onSpecChanged && s == stateRefused:
		return stateUnsubmitted
	case on == onRefused && s.is(stateUnsubmitted, stateSubmitting):
		return stateRefused
	case on == onOutcomeUnknown && s.is(stateUnsubmitted, stateRefused, stateSubmitting):
		return stateUnconfirmed
	case on == onJobFound && s.is(stateUnsubmitted, stateRefused, stateSubmitting, stateUnconfirmed):
		return stateSubmitted
	case on == onDeleteFailed && s == stateSubmitted:
		return stateCancelling
	case on == onDeleted && s.is(stateSubmitted, stateCancelling):
		return stateCancelled
	case on == onEnded && s.is(stateUnconfirmed, stateSubmitted, stateCancelling):
		return stateFinished
	case on == onEnded && s.is(stateUnsubmitted, stateRefused, stateCancelled),
		on == onDeleted && s == stateFinished:
		return stateCleared
	case on == onRemove && s.is(stateCancelled, stateCleared),
		on == onDeleted && s == stateRemoving:
		return stateRemoved
	case on == onRemove && s != stateRemoved:
		return stateRemoving
	}
	return s
}

// transition moves a pod, and reports whether its state has changed.
func (p *plugin) transition(j *podJob, on trigger) bool {
	before := j.state
	j.state = before.next(on)
	if j.state == before {
		return false
	}
	j.dirty = true
	// Retries move a pod within its stage, so the back-off and the reason for them must last.
	if j.state.stage() != before.stage() {
		j.waiting = nil
		p.resetBackoff(j)
		if j.state.finished() {
			j.containers.retractAssumed(now())
		}
		p.host.Observer.PodChanged(j.uid)
	}
	return true
}

func (s podState) is(states ...podState) bool { return slices.Contains(states, s) }

func (s podState) unsent() bool   { return s.stage() == stageUnsent }
func (s podState) finished() bool { return s.stage() == stageFinished }
func (s podState) polled() bool   { return !s.unsent() && !s.finished() }
func (s podState) removed() bool  { return s.is(stateRemoving, stateRemoved) }

// jobStage groups the states by what the plugin has. Checkpoints store it.
type jobStage string

const (
	stageUnsent    jobStage = "unsent"
	stageUnsure    jobStage = "unsure"
	stageAccepted  jobStage = "accepted"
	stageCancelled jobStage = "cancelled"
	stageFinished  jobStage = "finished"
)

func (s podState) stage() jobStage {
	switch s {
	case stateUnsubmitted, stateRefused, stateSubmitting:
		return stageUnsent
	case stateUnconfirmed:
		return stageUnsure
	case stateSubmitted, stateCancelling:
		return stageAccepted
	case stateCancelled:
		return stageCancelled
	}
	return stageFinished
}
