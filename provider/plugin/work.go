package plugin

import (
	"cmp"
	"context"
	"errors"
	"sync"
	"time"

	"github.com/vkubelet/vkubelet/provider"
)

const (
	// A turn ends this long after its request began, so that a slow one does not hold up the other pods.
	createTurn = 2 * time.Second
	deleteTurn = 200 * time.Millisecond
	// cleanUpTries bounds /delete for a finished job, since some plugins fail it for one that they do not know.
	cleanUpTries = 6

	reasonUnknown   = "SubmissionUnknown"
	reasonNotKilled = "FailedKillPod"
)

// lifetime has a context for what may begin, and a longer one for what has begun.
type lifetime struct{ run, drain context.Context }

func (p *plugin) work(life lifetime) {
	for {
		uid, closed := p.queue.Get()
		if closed {
			return
		}
		p.mu.Lock()
		j := p.jobs[uid]
		var task func(lifetime, *job)
		if j != nil && life.run.Err() == nil {
			task = p.nextTask(j)
		}
		p.mu.Unlock()
		if task != nil {
			task(life, j)
			p.trySave(j)
		}
		p.queue.Done(uid)
	}
}

// nextTask returns what the job needs now, if anything.
func (p *plugin) nextTask(j *job) func(lifetime, *job) {
	if wait := time.Until(j.retryAt); wait > 0 {
		p.queue.AddAfter(j.uid, wait)
		return nil
	}
	switch {
	case j.Removed && !j.Cleared:
		return p.cleanUp
	case j.Removed:
	case j.Stage == unsent && j.stopping():
		j.finishUnsent()
		p.host.Observer.PodChanged(j.uid)
	case j.Stage == unsent && j.source != nil && j.refusal == nil:
		return p.submit
	case j.Stage == unsure && j.met:
		return p.inquire
	// /delete makes a plugin forget, so first hear of an exit that came while no agent ran.
	case j.Stage == accepted && j.stopping() && j.polled && (j.unverified == nil || j.logRead):
		return p.cancel
	case j.Stage == cancelled && j.outlasts && (j.unverified == nil || j.logRead):
		return p.cancelAgain
	case j.Due.Stage != "":
		return p.recordDue
	case j.watched() && j.unverified != nil:
		return p.verify
	case j.Stage == accepted && j.source != nil && !j.stopping() && !j.Token.known() && !j.tokenSought:
		return p.estimateToken
	}
	return nil
}

// backOff is the pause after another failure.
func (p *plugin) backOff(j *job) time.Duration {
	j.failures++
	return p.opts.PollPeriod / 8 << min(j.failures, 6)
}

func (p *plugin) retryLater(j *job) {
	pause := p.backOff(j)
	j.retryAt = time.Now().Add(pause)
	p.queue.AddAfter(j.uid, pause)
}

// takeTurn has changes reach the plugin one at a time: the Slurm plugin builds its
// scripts in a variable that all requests share. It returns nil if the agent is stopping.
func (p *plugin) takeTurn(life lifetime) (release func()) {
	select {
	case p.turn <- struct{}{}:
	case <-life.run.Done():
		return nil
	}
	release = sync.OnceFunc(func() { <-p.turn })
	if life.run.Err() != nil {
		release()
		return nil
	}
	return release
}

var errOvertaken = errors.New("the job has moved on")

// delete sends nothing if the job leaves the stage while it waits for its turn.
func (p *plugin) delete(life lifetime, j *job, from stage) error {
	release := p.takeTurn(life)
	if release == nil {
		return errNotSent
	}
	defer release()
	p.mu.Lock()
	pod, overtaken := *j.Pod, j.Stage != from && !j.Removed
	pod.DeletionGracePeriodSeconds = new(max(0, int64(time.Until(j.stopBy).Round(time.Second)/time.Second)))
	p.mu.Unlock()
	if overtaken {
		return errOvertaken
	}
	defer time.AfterFunc(deleteTurn, release).Stop()
	return p.client.delete(life.drain, &pod)
}

// cancel asks the plugin to end a job. The polls tell when it has.
func (p *plugin) cancel(life lifetime, j *job) {
	err := p.delete(life, j, accepted)
	p.mu.Lock()
	defer p.mu.Unlock()
	j.logRead = false
	switch {
	case err == nil:
		j.Cleared, j.unsaved = true, true
		if j.Stage == accepted {
			j.enter(cancelled)
			j.missingSince, j.missing = time.Time{}, 0
			p.event(j, false, "Killing", "Cancelled the job")
			p.hurryPoll()
		}
	case life.run.Err() == nil && !errors.Is(err, errOvertaken):
		j.deleteFailed = j.deleteFailed || !errors.Is(err, errNotSent)
		p.obstruct(j, newObstacle(reasonNotKilled, "Cannot cancel the job, which may still run; retrying: "+describe(err, j.Private)))
		p.retryLater(j)
	}
}

// cancelAgain repeats /delete, now with no grace. Its answer says nothing, as the job
// may have ended since the last poll.
func (p *plugin) cancelAgain(life lifetime, j *job) {
	_ = p.delete(life, j, cancelled)
	p.mu.Lock()
	defer p.mu.Unlock()
	j.outlasts, j.logRead = false, false
	if j.Stage != cancelled {
		return
	}
	if time.Since(j.stopBy) >= p.opts.settle {
		p.obstruct(j, newObstacle(reasonNotKilled, "The job was cancelled, but the plugin still reports it; retrying"))
	}
	p.retryLater(j)
}

// inquire settles a submission whose job the polls have not found.
func (p *plugin) inquire(life lifetime, j *job) {
	p.mu.Lock()
	sent, entry := j.sent, j.Journal
	p.mu.Unlock()
	var err error
	if !sent {
		// The agent that made the attempt may have recorded its outcome since.
		entry, err = p.swap(life.run, j, entry, entry)
	}

	p.mu.Lock()
	switch {
	case sent || j.Stage != unsure || errors.Is(err, provider.ErrPodGone):
	case err != nil:
		p.retryLater(j)
		p.mu.Unlock()
		return
	default:
		p.follow(j, entry)
	}
	overdue := j.Stage == unsure && j.missing >= j.patience
	p.mu.Unlock()
	if overdue {
		p.giveUp(life, j)
	}
}

// giveUp fails a pod whose submission cannot be found out. Remove sends /delete
// once more, in case the job turns up late.
func (p *plugin) giveUp(life lifetime, j *job) {
	err := p.delete(life, j, unsure)
	p.mu.Lock()
	defer p.mu.Unlock()
	if errors.Is(err, errNotSent) {
		p.retryLater(j)
		return
	}
	if j.Stage != unsure {
		// The job turned up at the last moment.
		if j.Stage == accepted && err == nil {
			j.enter(cancelled)
			j.stopBy = cmp.Or(j.stopBy, time.Now())
		}
		return
	}
	cause := cmp.Or(j.lost, "an earlier agent stopped while it was submitting the job")
	j.Reason = reasonUnknown
	j.Message = "It is not known whether the job was submitted, so it is not submitted again: " + cause +
		", and the plugin has not reported the job since. Look for it in the backend."
	j.finish("")
	p.event(j, true, j.Reason, j.Message)
	p.host.Observer.PodChanged(j.uid)
}

// cleanUp has the plugin drop the files of a removed pod.
func (p *plugin) cleanUp(life lifetime, j *job) {
	err := p.delete(life, j, finished)
	p.mu.Lock()
	defer p.mu.Unlock()
	if err != nil {
		if j.failures < cleanUpTries || errors.Is(err, errNotSent) || p.outage != nil || life.run.Err() != nil {
			p.retryLater(j)
			return
		}
		p.host.Log.Warn("The plugin may keep the files of a finished pod",
			"pod", j.Pod.Namespace+"/"+j.Pod.Name, "uid", j.uid, "err", describe(err, j.Private))
	}
	j.Cleared, j.unsaved = true, true
}
