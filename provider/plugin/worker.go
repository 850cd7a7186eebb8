package plugin

import (
	"context"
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
