package plugin

import (
	"cmp"
	"errors"
	"time"
)

const (
	// deleteLockTimeout keeps a slow /delete from holding up the other pods.
	deleteLockTimeout = 200 * time.Millisecond

	reasonUnknown   = "SubmissionUnknown"
	reasonNotKilled = "FailedKillPod"
)

var errStateChanged = errors.New("the pod's state has changed")

// sendDelete sends nothing if the pod leaves the given states while it waits for the write lock.
func (p *plugin) sendDelete(ctx workerContext, j *podJob, states ...podState) (err error) {
	unlock := p.lockWrites(ctx.run)
	if unlock == nil {
		return errNotSent
	}
	defer unlock()
	if !j.state.is(states...) {
		return errStateChanged
	}
	pod := *j.outline
	pod.DeletionGracePeriodSeconds = new(max(0, int64(time.Until(j.stopBy).Round(time.Second)/time.Second)))
	defer time.AfterFunc(deleteLockTimeout, unlock).Stop()
	p.unlocked(func() { err = p.client.delete(ctx.drain, &pod) })
	return err
}

// cancel asks the plugin to end a job. The polls tell when it has.
func (p *plugin) cancel(ctx workerContext, j *podJob) {
	err := p.sendDelete(ctx, j, stateSubmitted, stateCancelling)
	j.exitCheck.logRead = false
	switch {
	case err == nil:
		p.transition(j, onDeleted)
		if j.state == stateCancelled {
			j.polls.missing = streak{}
			p.event(j, "Killing", "Cancelled the job")
			p.pollSoon()
		}
	case ctx.run.Err() == nil && !errors.Is(err, errStateChanged):
		if !errors.Is(err, errNotSent) {
			p.transition(j, onDeleteFailed)
		}
		p.setWaitingReason(j, reasonNotKilled, "Cannot cancel the job, which may still run; retrying: "+describe(err, j.textLimit))
		p.retryLater(j)
	}
}

// cancelAgain repeats /delete, now with no grace. Its answer is ignored, as the job
// may have ended since the last poll.
func (p *plugin) cancelAgain(ctx workerContext, j *podJob) {
	_ = p.sendDelete(ctx, j, stateCancelled)
	j.polls.pastGrace = false
	j.exitCheck.logRead = false
	if j.state != stateCancelled {
		return
	}
	if time.Since(j.stopBy) >= p.settings.settle {
		p.setWaitingReason(j, reasonNotKilled, "The job was cancelled, but the plugin still reports it; retrying")
	}
	p.retryLater(j)
}

// failUnconfirmed fails a pod whose job the polls have not found. Remove sends
// /delete once more, in case the job turns up late.
func (p *plugin) failUnconfirmed(ctx workerContext, j *podJob) {
	err := p.sendDelete(ctx, j, stateUnconfirmed)
	switch {
	case errors.Is(err, errNotSent):
		p.retryLater(j)
	case j.state == stateSubmitted && err == nil:
		// A poll found the job while /delete was on its way.
		p.transition(j, onDeleted)
		j.stopBy = cmp.Or(j.stopBy, time.Now())
	case j.state == stateUnconfirmed:
		cause := cmp.Or(j.createError, "an earlier agent stopped while it was submitting the job")
		j.reason = reasonUnknown
		j.message = "It is not known whether the job was submitted, so it is not submitted again: " + cause +
			", and the plugin has not reported the job since. Look for it in the backend."
		p.finish(j, "")
		p.warn(j, j.reason, j.message)
	}
}

// cleanUp has the plugin delete the files of a removed pod. Some plugins fail /delete for a job
// that they do not know, so it gives up after backoffSteps retries, unless the plugin is away.
func (p *plugin) cleanUp(ctx workerContext, j *podJob) {
	err := p.sendDelete(ctx, j, stateRemoving)
	if err != nil {
		if j.backoff.Steps > 0 || errors.Is(err, errNotSent) || p.backend.outage != nil || ctx.run.Err() != nil {
			p.retryLater(j)
			return
		}
		p.host.Log.Warn("the plugin may keep the files of a finished pod",
			"pod", j.outline.Namespace+"/"+j.outline.Name, "uid", j.uid, "error", describe(err, j.textLimit))
	}
	p.transition(j, onDeleted)
}
