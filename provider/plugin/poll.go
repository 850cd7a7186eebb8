package plugin

import (
	"cmp"
	"context"
	"math/rand/v2"
	"net/http"
	"slices"
	"time"

	v1 "k8s.io/api/core/v1"
	"k8s.io/apimachinery/pkg/api/equality"
	"k8s.io/apimachinery/pkg/types"
)

const (
	// gatherTime lets a burst of submissions share a poll.
	gatherTime = 200 * time.Millisecond
	// pollsPerPing spares the backend while the polls show that it is up.
	pollsPerPing = 6

	reasonNotReported = "JobNotReported"
)

func (p *plugin) hurryPoll() {
	select {
	case p.pollSoon <- struct{}{}:
	default:
	}
}

func (p *plugin) watch(ctx context.Context) {
	for count := 0; ctx.Err() == nil; count++ {
		p.poll(ctx, count%pollsPerPing == 0)
		select {
		case <-ctx.Done():
		case <-time.After(p.opts.PollPeriod):
		case <-p.pollSoon:
			select {
			case <-ctx.Done():
			case <-time.After(min(gatherTime, p.opts.PollPeriod)):
			}
		}
	}
}

// finding is what one poll shows of a job. A higher one overrides a lower.
type finding uint8

const (
	unasked finding = iota
	absent          // the plugin works, but says nothing of the job
	denied          // the plugin says that it has no such job
	purged          // Slurm no longer lists the job, and its plugin has no exit code
	found
)

// round is one poll of every unfinished job.
type round struct {
	*plugin
	jobs     []*job
	findings map[types.UID]finding
	// errors holds the failures of requests about one pod.
	errors map[types.UID]error
}

func (p *plugin) poll(ctx context.Context, pingDue bool) {
	r := round{plugin: p, findings: map[types.UID]finding{}, errors: map[types.UID]error{}}
	var doubtful []*job
	p.mu.Lock()
	for _, j := range p.jobs {
		if j.watched() && j.heard {
			r.jobs = append(r.jobs, j)
		} else if j.watched() {
			doubtful = append(doubtful, j)
		}
	}
	down, settled := p.outage != nil || !p.pinged, p.settled
	p.mu.Unlock()
	rand.Shuffle(len(doubtful), func(a, b int) { doubtful[a], doubtful[b] = doubtful[b], doubtful[a] })
	r.jobs = append(r.jobs, doubtful...)

	if len(r.jobs) == 0 {
		p.ping(ctx)
		return
	}
	if !settled && !p.ping(ctx) {
		// A report cannot be judged without the dialect.
		r.conclude(false)
		return
	}
	err := r.askAll(ctx)
	well := err == nil && !pingDue && !down || p.ping(ctx)
	if well && err != nil {
		p.host.Log.Debug("The plugin failed a batch of statuses", "pods", len(r.jobs), "err", err)
		r.narrow(ctx)
	}
	if well && len(r.jobs) > 1 {
		r.askAlone(ctx)
	}
	if ctx.Err() == nil {
		r.conclude(well)
	}
}

// ask applies every entry of the answer. It reports whether that told of pods that
// were not asked about, as one from a cache does.
func (r round) ask(ctx context.Context, jobs []*job) (cached bool, err error) {
	pods, asked := make([]*v1.Pod, len(jobs)), map[types.UID]bool{}
	r.mu.Lock()
	for i, j := range jobs {
		pods[i], asked[j.uid] = j.Pod, true
	}
	r.mu.Unlock()

	err = r.client.status(ctx, pods, func(report podReport) {
		cached = cached || !asked[report.UID]
		r.mu.Lock()
		defer r.mu.Unlock()
		switch j := r.plugin.jobs[report.UID]; {
		case j == nil || !j.watched():
		case report.hasJob():
			r.note(j, found)
			r.apply(j, report)
		default:
			r.note(j, denied)
		}
	})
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

func (r round) note(j *job, f finding) { r.findings[j.uid] = max(r.findings[j.uid], f) }

// narrow is for plugins that fail a whole batch because of one pod. It drops ever more
// of the list's end, where the doubtful jobs are. The first request that works must be
// a large one, as the Slurm plugin repeats its answer for the next ten seconds.
func (r round) narrow(ctx context.Context) {
	for drop := 1; drop < len(r.jobs); drop *= 2 {
		if _, err := r.ask(ctx, r.jobs[:len(r.jobs)-drop]); err == nil {
			return
		}
	}
}

// askAlone follows up the jobs that the batch left out, those that have waited longest
// first, for about one period. The HTCondor plugin answers only for the first pod of a list.
func (r round) askAlone(ctx context.Context) {
	left := slices.DeleteFunc(slices.Clone(r.jobs), func(j *job) bool { return r.findings[j.uid] > absent })
	r.mu.Lock()
	slices.SortStableFunc(left, func(a, b *job) int { return a.askedAlone.Compare(b.askedAlone) })
	r.mu.Unlock()
	end := time.Now().Add(max(r.opts.PollPeriod, time.Second))
	for i, j := range left {
		cached, _ := r.ask(ctx, []*job{j}) // ask has noted a failure
		r.mu.Lock()
		j.askedAlone = time.Now()
		r.mu.Unlock()
		if cached {
			return
		}
		if time.Now().After(end) {
			for _, skipped := range left[i+1:] {
				r.findings[skipped.uid] = unasked
			}
			return
		}
	}
}

// apply takes a report of a job that the plugin has.
func (p *plugin) apply(j *job, report podReport) {
	if j.Stage == unsure {
		p.accept(j, string(report.JobID))
		p.queue.Add(j.uid)
	}
	if p.suspect(j, report) != "" {
		j.unverified, j.reportedAt = &report, time.Now()
		j.claimedAt = cmp.Or(j.claimedAt, j.reportedAt)
		p.queue.Add(j.uid)
		return
	}
	j.evidence = evidence{}
	p.unobstruct(j, reasonNotStarted)
	if p.dialect == Kubernetes {
		report = inferInit(j.Pod, report)
	}
	p.take(j, report)
}

// take updates the job's containers from a report that is believed.
func (p *plugin) take(j *job, report podReport) {
	before := j.Containers.clone()
	j.Containers.update(j.uid, report, j.Private, now())
	if j.Containers.over() {
		j.enter(finished)
	}
	if j.Stage == finished || !equality.Semantic.DeepEqual(before, j.Containers) {
		p.host.Observer.PodChanged(j.uid)
	}
}

// conclude acts on what the round did not find. Silence counts only while the plugin is well.
func (r round) conclude(well bool) {
	r.mu.Lock()
	defer r.mu.Unlock()
	for _, j := range r.jobs {
		f := r.findings[j.uid]
		if !j.watched() {
			continue
		}
		if !j.polled {
			j.polled = true
			r.queue.Add(j.uid)
			r.host.Observer.PodChanged(j.uid)
		}
		j.see(f, well)
		switch {
		case j.Stage == cancelled && well && r.hasWoundDown(j, f),
			// The Slurm plugin fails /delete for a job that it has deleted already.
			j.Stage == accepted && j.deleteFailed && j.denied >= r.opts.settle:
			j.finish("The job was cancelled, and the plugin reported no exit code")
			r.host.Observer.PodChanged(j.uid)
		case f == purged && well && time.Since(j.purgedSince) >= r.opts.settle:
			r.apply(j, purgedReport(j))
		case j.Stage == cancelled && f == found && j.stopping() && time.Now().After(j.stopBy):
			j.outlasts = true
			r.queue.Add(j.uid)
		case j.Stage == unsure && j.missing >= j.patience:
			r.queue.Add(j.uid)
		case j.Stage == accepted && !j.stopping():
			r.showSilence(j, r.errors[j.uid])
			r.warnOfToken(j)
		}
	}
}

// hasWoundDown reports whether a cancelled job is over, though the plugin gave no exit code.
// Time alone ends none that is reported as running.
func (r round) hasWoundDown(j *job, f finding) bool {
	overdue := j.stopping() && time.Since(j.stopBy) >= r.opts.settle
	switch {
	case f == found:
		// Some plugins go on listing a job that was cancelled in the queue.
		return overdue && !slices.ContainsFunc(j.Containers.all(), isRunning)
	case r.dialect == Slurm:
		// The plugin forgets a job as it cancels it, but Slurm lets it run on for KillWait, by default 30 s.
		return j.missing >= r.opts.settle
	case r.errors[j.uid] != nil:
		// Some fail for a job that they have forgotten.
		return overdue && j.missing >= r.opts.settle
	case f == absent:
		// The Kubernetes plugin also leaves out a pod that it has failed to read.
		return j.missing >= r.opts.PollPeriod
	}
	return f == denied
}

func (s *sightings) see(f finding, well bool) {
	if well || f == found {
		s.heard = f == found
	}
	if f == found || !well {
		s.missingSince, s.deniedSince, s.purgedSince, s.missing, s.denied = time.Time{}, time.Time{}, time.Time{}, 0, 0
		return
	}
	if f >= absent {
		s.missingSince = cmp.Or(s.missingSince, time.Now())
		s.missing = time.Since(s.missingSince)
	}
	if f == purged {
		s.purgedSince = cmp.Or(s.purgedSince, time.Now())
	}
	if f == denied {
		s.deniedSince = cmp.Or(s.deniedSince, time.Now())
		s.denied = time.Since(s.deniedSince)
	}
}

// showSilence tells of a job that the plugin no longer reports. It may still run, so
// the pod stays as it was.
func (p *plugin) showSilence(j *job, err error) {
	switch {
	case j.heard:
		p.unobstruct(j, reasonNotReported)
	case j.missing >= p.opts.settle && j.purgedSince.IsZero() && !j.obstructedBy(reasonNotReported):
		message := "The plugin no longer reports the job, which may still run. If the backend has lost it, delete the pod."
		if err != nil {
			message += " Last error: " + describe(err, j.Private)
		}
		p.obstruct(j, newObstacle(reasonNotReported, message))
	}
}
