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

// follow brings a job that this agent has not sent in line with the journal.
func (p *plugin) follow(j *job, entry provider.Submission) {
	j.Journal = entry
	next := unsent
	if entry.Stage == provider.Submitted {
		next = accepted
	} else if p.isForeign(entry) {
		next = unsure
	}
	if next == j.Stage {
		return
	}
	j.enter(next)
	j.sightings = sightings{}
	if next == unsure {
		j.obstacle = newObstacle(reasonUnconfirmed, "An earlier agent was submitting the job; looking for it")
	}
	p.hurryPoll()
	p.host.Observer.PodChanged(j.uid)
}

func (p *plugin) swap(ctx context.Context, j *job, old, next provider.Submission) (provider.Submission, error) {
	ctx, cancel := context.WithTimeout(ctx, p.opts.Timeout)
	defer cancel()
	p.mu.Lock()
	pod := j.Pod
	p.mu.Unlock()
	return p.host.Journal.Swap(ctx, pod, old, next)
}

// claim reports whether this agent, and no other, may send the request. An earlier
// attempt of its own that is still in the journal is known to have made nothing.
func (p *plugin) claim(ctx context.Context, j *job) (bool, error) {
	attempt := provider.Submission{Stage: provider.Submitting, Detail: p.identity + "/" + rand.Text()[:8]}
	p.mu.Lock()
	entry := j.Journal
	p.mu.Unlock()
	for entry != attempt && !p.isForeign(entry) {
		var err error
		if entry, err = p.swap(ctx, j, entry, attempt); err != nil {
			return false, err
		}
	}
	p.mu.Lock()
	defer p.mu.Unlock()
	p.follow(j, entry)
	return entry == attempt, nil
}

// withdraw records that the claimed attempt made nothing, so that any agent may make another.
func (p *plugin) withdraw(ctx context.Context, j *job, cause string) {
	p.mu.Lock()
	attempt := j.Journal
	p.mu.Unlock()
	entry, err := p.swap(ctx, j, attempt, provider.Submission{Stage: provider.NotSubmitted, Detail: cause})
	if err != nil {
		// This agent still knows. Another would report the outcome as unknown.
		p.host.Log.Debug("Cannot record that a job was not submitted", "uid", j.uid, "err", err)
		return
	}
	p.mu.Lock()
	defer p.mu.Unlock()
	p.follow(j, entry)
}

// recordDue writes Submitted to the journal.
func (p *plugin) recordDue(life lifetime, j *job) {
	p.mu.Lock()
	old, due := j.Journal, j.Due
	p.mu.Unlock()
	entry, err := p.swap(life.drain, j, old, due)

	p.mu.Lock()
	defer p.mu.Unlock()
	if err == nil {
		j.Journal = entry
	}
	if j.Journal.Stage == provider.Submitted || errors.Is(err, provider.ErrPodGone) {
		j.Due, j.unsaved = provider.Submission{}, true
		return
	}
	p.queue.AddAfter(j.uid, p.backOff(j))
}
