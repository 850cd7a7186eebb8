package plugin

import (
	"context"
	"crypto/rand"
	"errors"
	"strings"

	"github.com/vkubelet/vkubelet/provider"
)

func mayExist(entry provider.Submission) bool {
	return entry.Stage != "" && entry.Stage != provider.NotSubmitted
}

// isForeign reports whether the entry tells of a job that another agent may have made.
func (p *plugin) isForeign(entry provider.Submission) bool {
	return mayExist(entry) && (entry.Stage != provider.Submitting || !strings.HasPrefix(entry.Detail, p.identity))
}

// applyJournal moves a pod that this agent has not submitted to the state that the journal's entry implies.
func (p *plugin) applyJournal(j *podJob, entry provider.Submission) {
	j.journalSeen = entry
	on := onAttemptWithdrawn
	if entry.Stage == provider.Submitted {
		on = onJobFound
	} else if p.isForeign(entry) {
		on = onOutcomeUnknown
	}
	moved := p.transition(j, on)
	// A pod that was restored as unconfirmed does not move, but its search too begins here.
	searchBegins := j.state == stateUnconfirmed && j.waiting == nil
	if searchBegins {
		j.waiting = &waitingReason{reason: reasonUnconfirmed, message: "An earlier agent was submitting the job; looking for it"}
	}
	if moved || searchBegins {
		j.polls = pollHistory{}
		p.pollSoon()
	}
}

func (p *plugin) swapJournal(ctx context.Context, j *podJob, old, next provider.Submission) (entry provider.Submission, err error) {
	ctx, cancel := context.WithTimeout(ctx, p.settings.Timeout)
	defer cancel()
	pod := j.outline
	p.unlocked(func() { entry, err = p.host.Journal.Swap(ctx, pod, old, next) })
	return entry, err
}

// claim reports whether this agent, and no other, may send the request. An earlier
// attempt of its own that is still in the journal is known to have made nothing.
func (p *plugin) claim(ctx context.Context, j *podJob) (bool, error) {
	attempt := provider.Submission{Stage: provider.Submitting, Detail: p.identity + "/" + rand.Text()[:8]}
	entry := j.journalSeen
	for entry != attempt && !p.isForeign(entry) {
		var err error
		if entry, err = p.swapJournal(ctx, j, entry, attempt); err != nil {
			return false, err
		}
	}
	p.applyJournal(j, entry)
	return entry == attempt, nil
}

// withdraw records that the claimed attempt made nothing, so that any agent may make another.
func (p *plugin) withdraw(ctx context.Context, j *podJob, cause string) {
	entry, err := p.swapJournal(ctx, j, j.journalSeen, provider.Submission{Stage: provider.NotSubmitted, Detail: cause})
	if err != nil {
		// This agent still knows that it made nothing, but another would report the outcome as unknown.
		p.host.Log.Debug("cannot record that a job was not submitted", "uid", j.uid, "error", err)
		return
	}
	p.applyJournal(j, entry)
}

// writeJournalDue writes Submitted to the journal.
func (p *plugin) writeJournalDue(ctx workerContext, j *podJob) {
	entry, err := p.swapJournal(ctx.drain, j, j.journalSeen, j.journalDue)
	if err == nil {
		j.journalSeen = entry
	}
	if j.journalSeen.Stage == provider.Submitted || errors.Is(err, provider.ErrPodGone) {
		j.journalDue = provider.Submission{}
		j.dirty = true
		return
	}
	p.queue.AddAfter(j.uid, j.backoff.Step())
}

// resolveUnconfirmed looks in the journal for the outcome of another agent's attempt,
// and fails the pod once the polls have looked for its job for long enough.
func (p *plugin) resolveUnconfirmed(ctx workerContext, j *podJob) {
	if j.createError == "" {
		entry, err := p.swapJournal(ctx.run, j, j.journalSeen, j.journalSeen) // this only reads
		switch {
		case j.state != stateUnconfirmed || errors.Is(err, provider.ErrPodGone):
		case err != nil:
			p.retryLater(j)
			return
		default:
			p.applyJournal(j, entry)
		}
	}
	if j.searchTimedOut() {
		p.failUnconfirmed(ctx, j)
	}
}
