package slurm

import (
	"cmp"
	"context"
	"crypto/rand"
	"errors"
	"fmt"
	"time"

	v1 "k8s.io/api/core/v1"

	"github.com/vkubelet/vkubelet/provider"
	"github.com/vkubelet/vkubelet/provider/slurm/batch"
	"github.com/vkubelet/vkubelet/provider/slurm/job"
)

// Slurm's controller serves all of a site's users, and slows down for each of them under a flood of sbatch.
const (
	maxSubmissions       = 4
	submissionsPerSecond = 5
	submissionBurst      = 20
)

// makeRequest works out what to ask of Slurm, before the Manifest is written, which has the time limit and the binary.
func (p *slurmProvider) makeRequest(j *podJob) work {
	c, pod := &j.contents, j.facts.pod
	return func() (func(), error) {
		partitions, err := p.capacity.partitions(j.preparing)
		if err != nil {
			return nil, err
		}
		request, err := p.settings.request(pod, partitions)
		if err == nil {
			// An adopted pod was admitted under another agent's settings.
			err = p.settings.CheckPod(pod)
		}
		if refusal, refused := errors.AsType[*provider.Rejection](err); refused {
			return func() { j.facts.refusal = refusal }, nil
		}
		if err != nil {
			return nil, err
		}
		if err := p.capacity.requireConfig(j.preparing, pod); err != nil {
			return nil, err
		}
		binary, err := p.installBinary()
		if err != nil {
			return nil, err
		}
		request.Script, request.Args = job.Script, []string{binary, string(j.dir)}
		request.WorkDir, request.Output = string(j.dir), j.dir.Output()
		return func() {
			c.request = &request
			c.binary = binary
			c.timeLimit = request.TimeLimit
			c.dirty = true
		}, nil
	}
}

// maySubmit reports whether the pod has no job, and the folder has all that one needs.
func (j *podJob) maySubmit() bool {
	f, c := &j.facts, &j.contents
	if f.state() != statePreparing || f.stopping() || f.queue.away || f.awaitsFirstPoll() || f.submission.podGone {
		return false
	}
	return c.request != nil && c.complete() && !c.dirty && !j.running(taskCompose) &&
		c.manifest != nil && c.manifest.Revision == f.folder.written
}

// submit waits for its turn, and makes one attempt: the entry in the journal, and only then sbatch.
func (p *slurmProvider) submit(j *podJob) work {
	return func() (func(), error) {
		if p.submitSlots.Acquire(j.preparing, 1) != nil {
			return nil, nil // The pod no longer needs a job.
		}
		var pause time.Duration
		defer func() { time.AfterFunc(pause, func() { p.submitSlots.Release(1) }) }()
		if p.submitRate.Wait(j.preparing) != nil {
			return nil, nil // The pod no longer needs a job.
		}
		ctx, abandon := context.WithCancel(p.life)
		defer abandon()
		a := p.beginAttempt(j, abandon)
		if a == nil {
			return nil, nil
		}
		err := p.try(ctx, j.preparing, a)
		if errors.Is(err, batch.ErrNotSubmitted) {
			// The next pod would most likely fare no better, so the turn stays taken for a while.
			pause = p.timing.lateness / 4
		}
		return func() { p.endAttempt(j, a, err) }, err
	}
}

// attempt is one try at submitting a job, and what has come of it.
type attempt struct {
	pod     *v1.Pod
	request batch.Request
	// journal is the entry as last seen. overtaken says that it is another agent's, so that this one made no call.
	journal   provider.Submission
	overtaken bool
	// unused is the attempt's own entry, until sbatch is run for it.
	unused provider.Submission

	jobID   string
	refusal *batch.Refusal
	// unanswered is the error of an sbatch that may have made a job.
	unanswered error
}

// beginAttempt returns nil if the pod has changed while it waited for its turn.
func (p *slurmProvider) beginAttempt(j *podJob, abandon context.CancelFunc) *attempt {
	p.mu.Lock()
	defer p.mu.Unlock()
	if !j.maySubmit() {
		return nil
	}
	j.facts.submission.inFlight = true
	j.abandonAttempt = abandon
	s := &j.facts.submission
	own := cmp.Or(s.unused, provider.Submission{Stage: provider.Submitting, Detail: rand.Text()[:16]})
	return &attempt{pod: j.facts.pod, request: *j.contents.request, journal: s.journal, unused: own}
}

// try returns an error if another attempt should follow only after a while. Once sbatch has begun, wanted does not end it.
func (p *slurmProvider) try(ctx, wanted context.Context, a *attempt) error {
	own := a.unused
	// An agent that was frozen while it waited for the journal asks again, as a standby may have taken over.
	for asked := (time.Time{}); a.journal != own || time.Since(asked) > p.timing.lateness; {
		asked = time.Now()
		found, err := p.host.Journal.Swap(ctx, a.pod, a.journal, own)
		if err != nil {
			return err
		}
		a.journal = found
		if a.overtaken = found != own && found.Stage != "" && found.Stage != provider.NotSubmitted; a.overtaken {
			return nil
		}
	}

	a.unused = provider.Submission{}
	err := fmt.Errorf("%w: the attempt was called off", batch.ErrNotSubmitted)
	if wanted.Err() == nil {
		a.jobID, err = p.slurm.Submit(ctx, a.request)
	}
	a.refusal, _ = errors.AsType[*batch.Refusal](err)
	if a.refusal == nil && !errors.Is(err, batch.ErrNotSubmitted) {
		a.unanswered = err
		return nil
	}
	// If this is not recorded, another agent only searches for the job before it tries.
	if found, swapErr := p.host.Journal.Swap(ctx, a.pod, own, provider.Submission{Stage: provider.NotSubmitted, Detail: err.Error()}); swapErr == nil {
		a.journal = found
	}
	if a.refusal == nil && wanted.Err() == nil {
		return err
	}
	return nil
}

func (p *slurmProvider) endAttempt(j *podJob, a *attempt, err error) {
	f, now := &j.facts, time.Now()
	f.submission.inFlight = false
	f.submission.journal = a.journal
	f.submission.unused = a.unused
	f.submission.at = now
	j.contents.request = nil
	switch {
	case a.overtaken:
		f.noteJournal(a.journal, now)
	case a.jobID != "":
		f.noteJob(a.jobID, now)
		p.event(j, provider.Event{Reason: "Submitted", Message: "Submitted as Slurm job " + a.jobID})
	case f.submission.jobID != "":
		// The job has reported before sbatch returned, or an earlier attempt's has.
	case a.refusal != nil:
		f.refusal = &provider.Rejection{Reason: provider.ReasonSubmissionRefused, Message: a.refusal.Message, Local: true}
	case a.unanswered != nil:
		f.noteUncertain(now)
		p.event(j, provider.Event{Warning: true, Reason: reasonUnconfirmed, Message: "Looking for the job in the queue, as " + a.unanswered.Error()})
	case errors.Is(err, provider.ErrPodGone):
		f.submission.podGone = true
	case err != nil:
		p.event(j, provider.Event{Warning: true, Reason: reasonNotSubmitted, Message: err.Error()})
		// A poll tells whether the controller is away, which holds back the other pods.
		p.pollDue = true
		p.pollSoon()
	}
}

// recordJob writes the job's ID to the journal.
func (p *slurmProvider) recordJob(j *podJob) work {
	s := &j.facts.submission
	pod, old, next := j.facts.pod, s.journal, provider.Submission{Stage: provider.Submitted, Detail: s.jobID}
	return func() (func(), error) {
		found, err := p.host.Journal.Swap(p.life, pod, old, next)
		switch {
		case errors.Is(err, provider.ErrPodGone):
			return func() { s.podGone = true }, nil
		case err != nil:
			return nil, err
		}
		return func() { s.journal = found }, nil
	}
}
