package plugin

import (
	"context"
	"errors"
	"fmt"
	"net/http"
	"time"

	"github.com/vkubelet/vkubelet/provider"
)

const (
	reasonNotSubmitted = "FailedSubmit"
	reasonUnconfirmed  = "SubmissionUnconfirmed"
	reasonRefused      = "PluginRefused"

	// trustTime is how long a job that was taken stands in for a ping.
	trustTime = time.Second
)

// submit makes one attempt: the record, the claim in the journal, and only then the request.
func (p *plugin) submit(life lifetime, j *job) {
	request := p.prepare(life.run, j)
	if request == nil {
		return
	}
	release := p.takeTurn(life)
	if release == nil {
		return
	}
	defer release()
	if !p.answersNow(life.run, j) || !p.beginSending(j) {
		return
	}
	defer p.endSending(j)

	if err := p.save(j); err != nil {
		p.postpone(j, "Cannot save the pod's record: "+err.Error())
		return
	}
	claimed, err := p.claim(life.drain, j)
	if err != nil {
		p.postpone(j, "Cannot record the submission in the pod's status: "+err.Error())
	}
	if !claimed {
		return
	}
	p.mu.Lock()
	calledOff := j.stopping() || life.run.Err() != nil
	p.tookJob = time.Time{}
	p.mu.Unlock()
	if calledOff {
		p.withdraw(life.drain, j, "the attempt was called off")
		return
	}

	began := time.Now()
	overdue := time.AfterFunc(createTurn, release)
	id, err := p.client.create(life.drain, request)
	if overdue.Stop() && err == nil {
		p.mu.Lock()
		p.tookJob = time.Now()
		p.mu.Unlock()
	}
	release()
	switch {
	case err == nil:
		p.mu.Lock()
		j.sent = true
		p.accept(j, id)
		p.hurryPoll()
		p.mu.Unlock()
		p.recordDue(life, j)
	case madeNothing(err):
		p.withdraw(life.drain, j, quote(err.Error(), false))
		p.refused(j, err)
	default:
		p.lose(j, err, time.Since(began))
	}
}

// prepare returns nil if the pod has to wait.
func (p *plugin) prepare(ctx context.Context, j *job) *createRequest {
	p.mu.Lock()
	pod, in, dialect := j.source, j.inputs, p.dialect
	ready := pod != nil && p.takesJobs(j)
	p.mu.Unlock()
	if !ready {
		return nil
	}
	// An adopted pod was admitted under another agent's settings.
	err := p.opts.check(dialect, pod)
	var request *createRequest
	if err == nil {
		ctx, cancel := context.WithTimeout(ctx, p.opts.Timeout)
		defer cancel()
		request, err = dialect.resolve(ctx, pod, in)
	}
	refusal, refused := errors.AsType[*provider.Rejection](err)
	blocked, _ := errors.AsType[*obstacle](err)

	p.mu.Lock()
	defer p.mu.Unlock()
	switch {
	case j.Stage != unsent || ctx.Err() != nil:
	case refused:
		j.refusal = refusal
		p.host.Observer.PodChanged(j.uid)
	case blocked != nil:
		p.obstruct(j, blocked)
		// No retryAt, so that the Sync which follows a change of the inputs counts at once.
		p.queue.AddAfter(j.uid, p.backOff(j))
	default:
		j.setSpec(dialect, pod, request)
		return request
	}
	return nil
}

// takesJobs is false until a ping has worked. One that does queues every job again.
func (p *plugin) takesJobs(j *job) bool {
	if p.outage != nil {
		p.obstruct(j, newObstacle(p.outage.Reason, p.outage.Message))
	}
	return p.pinged && p.outage == nil
}

// answersNow pings, since a request into an outage that the polls have yet to notice
// may have no known outcome, and so fail its pod.
func (p *plugin) answersNow(ctx context.Context, j *job) bool {
	p.mu.Lock()
	wanted, trusted := !j.stopping() && p.takesJobs(j), time.Since(p.tookJob) < trustTime
	p.mu.Unlock()
	return wanted && (trusted || p.ping(ctx))
}

func (p *plugin) beginSending(j *job) bool {
	p.mu.Lock()
	defer p.mu.Unlock()
	if j.Stage == unsent && !j.stopping() && p.takesJobs(j) {
		j.sending, j.unsaved = true, true
	}
	return j.sending
}

func (p *plugin) endSending(j *job) {
	p.mu.Lock()
	defer p.mu.Unlock()
	j.sending, j.unsaved = false, j.unsaved || j.Stage == unsent
	if j.stopping() {
		j.retryAt = time.Time{}
		p.queue.Add(j.uid)
	}
}

func (p *plugin) postpone(j *job, why string) {
	p.mu.Lock()
	defer p.mu.Unlock()
	p.obstruct(j, newObstacle(reasonNotSubmitted, why))
	p.retryLater(j)
}

// madeNothing is true only with proof. No 5xx is any: the Slurm plugin answers 504 if
// sbatch so much as warns, and the HTCondor plugin 500 for failures after the submission.
func madeNothing(err error) bool {
	switch statusCode(err) {
	case http.StatusUnauthorized, http.StatusForbidden, http.StatusNotFound, http.StatusMethodNotAllowed,
		http.StatusProxyAuthRequired, http.StatusTooManyRequests:
		return true
	}
	return errors.Is(err, errNotSent) || faultsPod(err)
}

// faultsPod reports whether the plugin would refuse the same pod again.
func faultsPod(err error) bool {
	code := statusCode(err)
	return code == http.StatusBadRequest || code == http.StatusRequestEntityTooLarge || code == http.StatusUnprocessableEntity
}

func (p *plugin) refused(j *job, err error) {
	p.mu.Lock()
	defer p.mu.Unlock()
	switch {
	case faultsPod(err):
		j.refusal = &provider.Rejection{Reason: reasonRefused, Message: describe(err, j.Private)}
		p.host.Observer.PodChanged(j.uid)
		return
	case errors.Is(err, errNotSent):
		p.beginOutage(err)
	default:
		p.obstruct(j, newObstacle(reasonNotSubmitted, describe(err, j.Private)))
	}
	p.retryLater(j)
}

// lose starts the search for the job of a request that may have made one.
func (p *plugin) lose(j *job, err error, took time.Duration) {
	if statusCode(err) == 0 && !errors.Is(err, errNoJob) {
		took = p.opts.Timeout
	}
	p.mu.Lock()
	defer p.mu.Unlock()
	j.enter(unsure)
	j.sent, j.lost, j.patience = true, describe(err, j.Private), p.patienceAfter(took)
	p.obstruct(j, newObstacle(reasonUnconfirmed, "Looking for the job, as "+j.lost))
	p.hurryPoll()
}

// patienceAfter is how long to look for a job. The longer its request was open, the
// longer the plugin may go on working on it.
func (p *plugin) patienceAfter(took time.Duration) time.Duration { return p.opts.settle + 2*took }

// accept notes that the plugin has the job. Not every status has its ID.
func (p *plugin) accept(j *job, id string) {
	j.enter(accepted)
	j.Due = provider.Submission{Stage: provider.Submitted, Detail: id}
	if id == "" {
		p.event(j, false, "Submitted", "Found the submitted job")
	} else {
		p.event(j, false, "Submitted", "Submitted as job "+id)
	}
	if len(j.Pod.Spec.ImagePullSecrets) > 0 {
		p.event(j, true, reasonUnsupported, "spec.imagePullSecrets: not sent, so the plugin pulls with its own credentials")
	}
	if ignored := p.dialect.ignored(j.Pod); p.dialect == Portable && len(ignored) > 0 {
		p.event(j, true, reasonUnsupported, fmt.Sprintf("%s: passed on, though interLink's Slurm or Kubernetes plugin would ignore them: %s", ignored, setDialect))
	}
	if p.dialect == Kubernetes && len(j.Pod.Spec.InitContainers) > 0 {
		p.event(j, true, reasonUnsupported, "spec.initContainers: the kubernetes plugin does not report them, so the pod stays Pending if one fails")
	}
	p.host.Observer.PodChanged(j.uid)
}
