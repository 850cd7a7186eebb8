package plugin

import (
	"cmp"
	"context"
	"errors"
	"math/rand/v2"
	"net/http"
	"slices"
	"strings"
	"time"

	v1 "k8s.io/api/core/v1"
	"k8s.io/apimachinery/pkg/types"
)

const (
	// pollDebounce lets a burst of submissions share a poll.
	pollDebounce = 200 * time.Millisecond
	// pollsPerPing makes pings rare while the polls show that the plugin is up.
	pollsPerPing = 6

	reasonNotReported = "JobNotReported"
)

func (p *plugin) pollSoon() {
	select {
	case p.pollWanted <- struct{}{}:
	default:
	}
}

func (p *plugin) runPoller(ctx context.Context) {
	for count := 0; ctx.Err() == nil; count++ {
		p.mu.Lock()
		p.poll(ctx, count%pollsPerPing == 0)
		p.mu.Unlock()
		select {
		case <-ctx.Done():
		case <-time.After(p.settings.PollPeriod):
		case <-p.pollWanted:
			select {
			case <-ctx.Done():
			case <-time.After(min(pollDebounce, p.settings.PollPeriod)):
			}
		}
	}
}

// pollResult is what one poll shows of a job. A higher one overrides a lower.
type pollResult uint8

const (
	unasked pollResult = iota
	absent             // the plugin works, but says nothing of the job
	denied             // the plugin says that it has no such job
	purged             // Slurm no longer lists the job, and its plugin has no exit code
	found
)

// pollHistory is what the polls have shown of a job.
type pollHistory struct {
	// tried says that there has been a poll, and found that the last one found the job.
	tried, found bool
	// pastGrace says that a poll found the cancelled job after its grace period, so /delete is due again.
	pastGrace  bool
	askedAlone time.Time
	// missing covers every poll that did not find the job, and the others only those with that result.
	missing, denied, purged streak
}

// streak is how long the polls have given one result, with no outage and no report of the job between.
type streak struct {
	since  time.Time
	length time.Duration
}

func (s *streak) extend() {
	s.since = cmp.Or(s.since, time.Now())
	s.length = time.Since(s.since)
}

func (h *pollHistory) add(result pollResult, healthy bool) {
	if healthy || result == found {
		h.found = result == found
	}
	if result == found || !healthy {
		h.missing, h.denied, h.purged = streak{}, streak{}, streak{}
		return
	}
	if result >= absent {
		h.missing.extend()
	}
	switch result {
	case denied:
		h.denied.extend()
	case purged:
		h.purged.extend()
	}
}

// pollRound is one poll of every unfinished job.
type pollRound struct {
	jobs    []*podJob
	results map[types.UID]pollResult
	// errors holds the failures of requests about one pod.
	errors map[types.UID]error
}

func (r pollRound) note(j *podJob, result pollResult) {
	r.results[j.uid] = max(r.results[j.uid], result)
}

func (p *plugin) poll(ctx context.Context, pingDue bool) {
	r := pollRound{results: map[types.UID]pollResult{}, errors: map[types.UID]error{}}
	var doubtful []*podJob
	for _, j := range p.jobs {
		if j.state.polled() && j.polls.found {
			r.jobs = append(r.jobs, j)
		} else if j.state.polled() {
			doubtful = append(doubtful, j)
		}
	}
	pingDue = pingDue || p.backend.outage != nil || !p.backend.pinged
	rand.Shuffle(len(doubtful), func(a, b int) { doubtful[a], doubtful[b] = doubtful[b], doubtful[a] })
	r.jobs = append(r.jobs, doubtful...)

	if len(r.jobs) == 0 {
		p.ping(ctx)
		return
	}
	if !p.backend.dialectFinal && !p.ping(ctx) {
		// A report cannot be judged without the dialect.
		p.conclude(r, false)
		return
	}
	err := p.askAll(ctx, r)
	healthy := err == nil && !pingDue || p.ping(ctx)
	if healthy && err != nil {
		p.host.Log.Debug("the plugin failed a batch of statuses", "pods", len(r.jobs), "error", err)
		p.askFewer(ctx, r)
	}
	if healthy && len(r.jobs) > 1 {
		p.askAlone(ctx, r)
	}
	if ctx.Err() == nil {
		p.conclude(r, healthy)
	}
}

// ask applies every entry of the answer. It reports whether the answer had pods that
// were not asked about, which shows that it came from a cache.
func (p *plugin) ask(ctx context.Context, r pollRound, jobs []*podJob) (cached bool, err error) {
	pods, asked := make([]*v1.Pod, len(jobs)), map[types.UID]bool{}
	for i, j := range jobs {
		pods[i], asked[j.uid] = j.outline, true
	}

	handle := func(report podReport) {
		p.mu.Lock()
		defer p.mu.Unlock()
		cached = cached || !asked[report.UID]
		switch j := p.jobs[report.UID]; {
		case j == nil || !j.state.polled():
		case report.hasJob():
			r.note(j, found)
			p.handleReport(j, report)
		default:
			r.note(j, denied)
		}
	}
	p.unlocked(func() { err = p.client.status(ctx, pods, handle) })
	switch {
	case err == nil:
		for _, j := range jobs {
			r.note(j, absent)
		}
	case len(jobs) == 1 && statusCode(err) == http.StatusNotFound:
		r.note(jobs[0], denied)
	case len(jobs) == 1:
		r.note(jobs[0], absent)
		r.errors[jobs[0].uid] = err
	}
	return cached, err
}

// askAll asks about every job, but for those that Slurm turns out to have purged.
//
// Slurm lists a job for some minutes after its end. From then on its plugin reads the files that the job's
// script has left. If there are none, as after a cancellation in the queue, it fails the whole request.
func (p *plugin) askAll(ctx context.Context, r pollRound) error {
	for jobs := slices.Clone(r.jobs); len(jobs) > 0; {
		_, err := p.ask(ctx, r, jobs)
		i := slices.IndexFunc(jobs, func(j *podJob) bool { return reportsPurge(err, j.uid) })
		if i < 0 {
			return err
		}
		r.note(jobs[i], purged)
		jobs = p.likelyPurgedFirst(slices.Delete(jobs, i, i+1))
	}
	return nil
}

func reportsPurge(err error, uid types.UID) bool {
	answer, ok := errors.AsType[*answerError](err)
	return ok && strings.Contains(answer.text, string(uid)+"/run-") && strings.Contains(answer.text, ".status: no such file")
}

// likelyPurgedFirst reduces the load on Slurm, since the plugin queries one job after another until one fails.
func (p *plugin) likelyPurgedFirst(jobs []*podJob) []*podJob {
	var likely, others []*podJob
	for _, j := range jobs {
		if j.waitsFor(reasonNotStarted) || !j.polls.purged.since.IsZero() {
			likely = append(likely, j)
		} else {
			others = append(others, j)
		}
	}
	return append(likely, others...)
}

// askFewer is for plugins that fail a whole batch because of one pod. It drops ever more
// of the list's end, where the doubtful jobs are. The first request that works must be
// a large one, as the Slurm plugin repeats its answer for the next ten seconds.
func (p *plugin) askFewer(ctx context.Context, r pollRound) {
	for drop := 1; drop < len(r.jobs); drop *= 2 {
		if _, err := p.ask(ctx, r, r.jobs[:len(r.jobs)-drop]); err == nil {
			return
		}
	}
}

// askAlone follows up the jobs that the batch left out, those that have waited longest
// first, for about one period. The HTCondor plugin answers only for the first pod of a list.
func (p *plugin) askAlone(ctx context.Context, r pollRound) {
	left := slices.DeleteFunc(slices.Clone(r.jobs), func(j *podJob) bool { return r.results[j.uid] > absent })
	slices.SortStableFunc(left, func(a, b *podJob) int { return a.polls.askedAlone.Compare(b.polls.askedAlone) })
	end := time.Now().Add(max(p.settings.PollPeriod, time.Second))
	for i, j := range left {
		cached, _ := p.ask(ctx, r, []*podJob{j}) // ask has noted a failure
		j.polls.askedAlone = time.Now()
		if cached {
			return
		}
		if time.Now().After(end) {
			for _, skipped := range left[i+1:] {
				r.results[skipped.uid] = unasked
			}
			return
		}
	}
}

// conclude acts on what the round did not find. A missing job counts only while the plugin is healthy.
func (p *plugin) conclude(r pollRound, healthy bool) {
	for _, j := range r.jobs {
		if !j.state.polled() {
			continue
		}
		if !j.polls.tried {
			j.polls.tried = true
			p.queue.Add(j.uid)
			p.host.Observer.PodChanged(j.uid)
		}
		result, err := r.results[j.uid], r.errors[j.uid]
		j.polls.add(result, healthy)
		switch {
		case j.state == stateCancelled && healthy && p.cancelledJobEnded(j, result, err),
			// The Slurm plugin fails /delete for a job that it has deleted already.
			j.state == stateCancelling && j.polls.denied.length >= p.settings.settle:
			p.finish(j, "The job was cancelled, and the plugin reported no exit code")
		case result == purged && j.polls.purged.length >= p.settings.settle:
			p.handleReport(j, purgedReport(j))
		case j.state == stateCancelled && result == found && j.stopping() && time.Now().After(j.stopBy):
			j.polls.pastGrace = true
			p.queue.Add(j.uid)
		case j.searchTimedOut():
			p.queue.Add(j.uid)
		case j.state == stateSubmitted && !j.stopping():
			p.showNotReported(j, err)
			p.warnOfToken(j)
		}
	}
}

// cancelledJobEnded reports whether a cancelled job is over, though the plugin gave no exit code.
// A job that is reported as running is never over, however long it takes.
func (p *plugin) cancelledJobEnded(j *podJob, result pollResult, err error) bool {
	overdue := j.stopping() && time.Since(j.stopBy) >= p.settings.settle
	switch {
	case result == found:
		// Some plugins go on listing a job that was cancelled in the queue.
		return overdue && !slices.ContainsFunc(j.containers.all(), isRunning)
	case p.backend.dialect == Slurm:
		// The plugin forgets a job as it cancels it, but Slurm lets it run on for KillWait, by default 30 s.
		return j.polls.missing.length >= p.settings.settle
	case err != nil:
		// Some fail for a job that they have forgotten.
		return overdue && j.polls.missing.length >= p.settings.settle
	case result == absent:
		// The Kubernetes plugin also leaves out a pod that it has failed to read.
		return j.polls.missing.length >= p.settings.PollPeriod
	}
	return result == denied
}

// showNotReported warns of a job that the plugin no longer reports. It may still run, so
// the pod stays as it was.
func (p *plugin) showNotReported(j *podJob, err error) {
	switch {
	case j.polls.found:
		p.clearWaitingReason(j, reasonNotReported)
	case j.polls.missing.length >= p.settings.settle && j.polls.purged.since.IsZero() && !j.waitsFor(reasonNotReported):
		message := "The plugin no longer reports the job, which may still run. If the backend has lost it, delete the pod."
		if err != nil {
			message += " Last error: " + describe(err, j.textLimit)
		}
		p.setWaitingReason(j, reasonNotReported, message)
	}
}
