package plugin

import (
	"cmp"
	"context"
	"errors"
	"sync"
	"time"

	"k8s.io/apimachinery/pkg/util/wait"
)

// backoffSteps is how many failures it takes for the back-off to reach its cap.
const backoffSteps = 6

// workerContext has the contexts of a task. No request begins once run is
// cancelled, and one that has begun may go on until drain is.
type workerContext struct{ run, drain context.Context }

// runWorker runs the pods' tasks. The queue hands a pod to one worker at a time.
func (p *plugin) runWorker(ctx workerContext) {
	for {
		uid, closed := p.queue.Get()
		if closed {
			return
		}
		p.mu.Lock()
		if j := p.jobs[uid]; j != nil && ctx.run.Err() == nil {
			p.runNextTask(ctx, j)
			p.unlocked(func() { p.trySave(j) })
		}
		p.mu.Unlock()
		p.queue.Done(uid)
	}
}

// runNextTask does what the pod needs now, if anything.
func (p *plugin) runNextTask(ctx workerContext, j *podJob) {
	if left := time.Until(j.retryAt); left > 0 {
		p.queue.AddAfter(j.uid, left)
		return
	}
	// /delete makes a plugin forget the job and its log, so first learn of an exit that came while no agent ran.
	mayDelete := j.polls.tried && (j.exitCheck.report == nil || j.exitCheck.logRead)
	switch {
	case j.state == stateRemoving:
		p.cleanUp(ctx, j)
	case j.state == stateRemoved:
	case j.state.unsent() && j.stopping():
		p.finish(j, stoppedUnsent)
	case j.state == stateUnsubmitted && j.pod != nil:
		p.submit(ctx, j)
	case j.state == stateUnconfirmed && j.adopted:
		p.resolveUnconfirmed(ctx, j)
	case j.state.is(stateSubmitted, stateCancelling) && j.stopping() && mayDelete:
		p.cancel(ctx, j)
	case j.state == stateCancelled && j.polls.pastGrace && mayDelete:
		p.cancelAgain(ctx, j)
	case j.journalDue.Stage != "":
		p.writeJournalDue(ctx, j)
	case j.state.polled() && j.exitCheck.report != nil:
		p.verifyExits(ctx, j)
	case j.state == stateSubmitted && j.pod != nil && !j.stopping() && !j.token.known() && !j.tokenChecked:
		p.estimateToken(ctx, j)
	}
}

func (p *plugin) resetBackoff(j *podJob) {
	j.backoff = wait.Backoff{Duration: p.settings.PollPeriod / 4, Factor: 2, Steps: backoffSteps, Cap: 8 * p.settings.PollPeriod}
	j.retryAt = time.Time{}
}

// retryLater holds back all of the pod's tasks for the next step of its back-off.
func (p *plugin) retryLater(j *podJob) {
	delay := j.backoff.Step()
	j.retryAt = time.Now().Add(delay)
	p.queue.AddAfter(j.uid, delay)
}

// lockWrites makes /create and /delete reach the plugin one at a time: the Slurm plugin builds its scripts
// in a variable that all requests share. It returns nil if the agent is stopping. unlock may be called twice.
func (p *plugin) lockWrites(ctx context.Context) (unlock func()) {
	p.unlocked(func() {
		select {
		case p.writeLock <- struct{}{}:
			unlock = sync.OnceFunc(func() { <-p.writeLock })
		case <-ctx.Done():
		}
	})
	if unlock != nil && ctx.Err() != nil {
		unlock()
		return nil
	}
	return unlock
}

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
