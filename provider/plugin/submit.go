package plugin

import (
	"context"
	"crypto/rand"
	"errors"
	"fmt"
	"net/http"
	"strings"
	"time"

	"github.com/vkubelet/vkubelet/provider"
)

const (
	reasonNotSubmitted = "FailedSubmit"
	reasonUnconfirmed  = "SubmissionUnconfirmed"
	reasonRefused      = "PluginRefused"

	// createLockTimeout keeps a slow /create from holding up the other pods.
	createLockTimeout = 2 * time.Second
	// pingValidity is how long a /create that worked stands in for a ping.
	pingValidity = time.Second
)

// submit makes one attempt: the checkpoint, the claim in the journal, and only then the request.
func (p *plugin) submit(ctx workerContext, j *podJob) {
	request := p.prepare(ctx.run, j)
	if request == nil {
		return
	}
	unlock := p.lockWrites(ctx.run)
	if unlock == nil {
		return
	}
	defer unlock()
	if !p.pingBeforeCreate(ctx.run, j) || j.stopping() || !p.transition(j, onAttemptStarted) {
		return
	}
	defer p.endAttempt(j)

	var err error
	p.unlocked(func() { err = p.save(j) })
	if err != nil {
		p.postpone(j, "Cannot save the pod's record: "+err.Error())
		return
	}
	claimed, err := p.claim(ctx.drain, j)
	if err != nil {
		p.postpone(j, "Cannot record the submission in the pod's status: "+err.Error())
	}
	if !claimed {
		return
	}
	p.backend.lastCreate = time.Time{}
	if j.stopping() || ctx.run.Err() != nil {
		p.withdraw(ctx.drain, j, "the attempt was called off")
		return
	}

	began := time.Now()
	lockTimer := time.AfterFunc(createLockTimeout, unlock)
	var id string
	p.unlocked(func() { id, err = p.client.create(ctx.drain, request) })
	if lockTimer.Stop() && err == nil {
		p.backend.lastCreate = time.Now()
	}
	unlock()
	switch {
	case err == nil:
		p.markSubmitted(j, id)
		p.pollSoon()
		p.writeJournalDue(ctx, j)
	case madeNothing(err):
		p.withdraw(ctx.drain, j, quote(err.Error(), fullText))
		p.markNotSubmitted(j, err)
	default:
		p.markOutcomeUnknown(j, err, time.Since(began))
	}
}

// prepare builds the request. It returns nil if the pod is refused, or has to wait.
func (p *plugin) prepare(ctx context.Context, j *podJob) (request *createRequest) {
	if !p.acceptsJobs(j) {
		return nil
	}
	pod, in, dialect := j.pod, j.inputs, p.backend.dialect
	var err error
	p.unlocked(func() {
		ctx, cancel := context.WithTimeout(ctx, p.settings.Timeout)
		defer cancel()
		// An adopted pod was admitted under another agent's settings.
		if err = p.settings.check(dialect, pod); err == nil {
			request, err = dialect.resolve(ctx, pod, in)
		}
	})
	refusal, refused := errors.AsType[*provider.Rejection](err)
	waiting, _ := errors.AsType[*waitingReason](err)
	switch {
	case j.state != stateUnsubmitted || ctx.Err() != nil:
	case refused:
		p.refuse(j, refusal)
	case waiting != nil:
		p.setWaiting(j, *waiting)
		// retryAt is not set, so that the Sync which follows a change of the inputs counts at once.
		p.queue.AddAfter(j.uid, j.backoff.Step())
	default:
		j.outline = dialect.outline(pod, request)
		j.containers = newContainerStatuses(pod)
		j.token, j.tokenChecked = request.token, true
		return request
	}
	return nil
}

// acceptsJobs is false until a ping has worked, which then queues every pod again. It shows an outage on the pod.
func (p *plugin) acceptsJobs(j *podJob) bool {
	if p.backend.outage != nil {
		p.setWaitingReason(j, p.backend.outage.Reason, p.backend.outage.Message)
	}
	return p.backend.pinged && p.backend.outage == nil
}

// pingBeforeCreate reports whether the plugin is up. A /create that is sent during an outage
// which the polls have not yet noticed may have no known outcome, and so fail its pod.
func (p *plugin) pingBeforeCreate(ctx context.Context, j *podJob) bool {
	return !j.stopping() && p.acceptsJobs(j) && (time.Since(p.backend.lastCreate) < pingValidity || p.ping(ctx))
}

func (p *plugin) endAttempt(j *podJob) {
	p.transition(j, onAttemptEnded)
	if j.stopping() {
		j.retryAt = time.Time{}
		p.queue.Add(j.uid)
	}
}

func (p *plugin) postpone(j *podJob, why string) {
	p.setWaitingReason(j, reasonNotSubmitted, why)
	p.retryLater(j)
}

// madeNothing reports whether the error proves that no job was made. A 5xx does not: the Slurm plugin
// answers 504 even if sbatch only warns, and the HTCondor plugin 500 for failures after the submission.
func madeNothing(err error) bool {
	switch statusCode(err) {
	case http.StatusUnauthorized, http.StatusForbidden, http.StatusNotFound, http.StatusMethodNotAllowed,
		http.StatusProxyAuthRequired, http.StatusTooManyRequests:
		return true
	}
	return errors.Is(err, errNotSent) || blamesPod(err)
}

// blamesPod reports whether the plugin would refuse the same pod again.
func blamesPod(err error) bool {
	code := statusCode(err)
	return code == http.StatusBadRequest || code == http.StatusRequestEntityTooLarge || code == http.StatusUnprocessableEntity
}

func (p *plugin) refuse(j *podJob, refusal *provider.Rejection) {
	j.refusal = refusal
	p.transition(j, onRefused)
	p.host.Observer.PodChanged(j.uid)
}

// markNotSubmitted handles a /create that made no job.
func (p *plugin) markNotSubmitted(j *podJob, err error) {
	switch {
	case blamesPod(err):
		p.refuse(j, &provider.Rejection{Reason: reasonRefused, Message: describe(err, j.textLimit)})
		return
	case errors.Is(err, errNotSent):
		p.beginOutage(err)
	default:
		p.setWaitingReason(j, reasonNotSubmitted, describe(err, j.textLimit))
	}
	p.retryLater(j)
}

// markOutcomeUnknown starts the search for the job of a request that may have made one.
func (p *plugin) markOutcomeUnknown(j *podJob, err error, took time.Duration) {
	if statusCode(err) == 0 && !errors.Is(err, errNoJob) {
		took = p.settings.Timeout
	}
	p.transition(j, onOutcomeUnknown)
	j.createError = describe(err, j.textLimit)
	j.searchTimeout = p.searchTimeout(took)
	p.setWaitingReason(j, reasonUnconfirmed, "Looking for the job, as "+j.createError)
	p.pollSoon()
}

// searchTimeout is how long to look for a job. The longer its request was open, the
// longer the plugin may go on working on it.
func (p *plugin) searchTimeout(took time.Duration) time.Duration { return p.settings.settle + 2*took }

func (j *podJob) searchTimedOut() bool {
	return j.state == stateUnconfirmed && j.polls.missing.length >= j.searchTimeout
}

// markSubmitted notes that the plugin has the job. Not every status has its ID.
func (p *plugin) markSubmitted(j *podJob, id string) {
	p.transition(j, onJobFound)
	j.journalDue = provider.Submission{Stage: provider.Submitted, Detail: id}
	if id == "" {
		p.event(j, "Submitted", "Found the submitted job")
	} else {
		p.event(j, "Submitted", "Submitted as job "+id)
	}
	if len(j.outline.Spec.ImagePullSecrets) > 0 {
		p.warn(j, reasonUnsupported, "spec.imagePullSecrets: not sent, so the plugin pulls with its own credentials")
	}
	if ignored := p.backend.dialect.ignored(j.outline); p.backend.dialect == Portable && len(ignored) > 0 {
		p.warn(j, reasonUnsupported, fmt.Sprintf("%s: passed on, though interLink's Slurm or Kubernetes plugin would ignore them: %s", ignored, setDialect))
	}
	if p.backend.dialect == Kubernetes && len(j.outline.Spec.InitContainers) > 0 {
		p.warn(j, reasonUnsupported, "spec.initContainers: the kubernetes plugin does not report them, so the pod stays Pending if one fails")
	}
}

// mayExist reports whether the entry means that a job may exist.
func mayExist(entry provider.Submission) bool {
	return entry.Stage != "" && entry.Stage != provider.NotSubmitted
}

// isForeign reports whether the entry means that a job may exist, other than by an unfinished attempt of this agent.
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
