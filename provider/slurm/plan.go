package slurm

import (
	"slices"
	"syscall"
	"time"

	v1 "k8s.io/api/core/v1"

	"github.com/vkubelet/vkubelet/provider"
	"github.com/vkubelet/vkubelet/provider/slurm/batch"
	"github.com/vkubelet/vkubelet/provider/slurm/spool"
)

const (
	// stopSlack is how long past its grace period a job may take to report, before it is cancelled.
	stopSlack = 10 * time.Second
	// credentialLife is munge's default, after which Slurm refuses a request that is still on its way.
	// It is also longer than another agent's sbatch goes on retrying.
	credentialLife = 5 * time.Minute
	// signalExit plus a signal's number is the exit code of a container which that signal ended.
	signalExit = 128
)

// timing holds the waits that follow from the poll period, which says how fast a site is.
type timing struct {
	// lateness is how late a job may show in the queue, or a file on another host.
	lateness time.Duration
	// searchTime is how long the job of an unconfirmed attempt is looked for.
	searchTime time.Duration
	// linkTimeout is how long a pod's readiness is trusted with no link.
	linkTimeout time.Duration
	// readPeriod is how often the Report of a job with no link is read.
	readPeriod time.Duration
}

func newTiming(pollPeriod time.Duration) timing {
	// NFS caches a folder's attributes for up to a minute.
	lateness := min(max(2*pollPeriod, 5*time.Second), time.Minute)
	return timing{
		lateness:    lateness,
		searchTime:  min(max(10*pollPeriod, lateness), credentialLife),
		linkTimeout: 30*time.Second + lateness*3/2,
		readPeriod:  min(pollPeriod, 2*time.Second),
	}
}

// moment is the time at which decisions are made. It notes when the first of them may change.
type moment struct {
	timing
	now, next time.Time
}

func (m *moment) reached(at time.Time) bool {
	if !m.now.Before(at) {
		return true
	}
	if m.next.IsZero() || at.Before(m.next) {
		m.next = at
	}
	return false
}

// searchFailed reports whether an attempt with an unknown outcome has left no trace, so that
// another may be made. Should its job still turn up, the claim keeps it from running the pod too.
func (f *facts) searchFailed(m *moment) bool {
	if f.state() != stateUnconfirmed || f.submission.searchedFrom.IsZero() {
		return false
	}
	end := f.searchEnd(m.timing)
	return f.cleared(m.timing) && f.queue.readAt.After(end) && f.folder.readAt.After(end)
}

// searchEnd counts from the controller's first answer, since one that has hung takes up the requests that
// waited for it in any order. A pod that is being stopped gets no other attempt, and need not wait as long.
func (f *facts) searchEnd(t timing) time.Time {
	if f.stopping() {
		return f.submission.at.Add(t.lateness)
	}
	return f.submission.searchedFrom.Add(t.searchTime)
}

// isOver reports whether nothing of the pod can run any more, and its outcome is as well known as it will be.
func (f *facts) isOver(m *moment) bool {
	state := f.state()
	switch {
	case state.is(stateFinished, stateRemoving):
		return false
	case f.final():
		return !f.awaitsCause(m)
	case f.stopping() && f.folder.retired:
		return true
	case f.folder.claimant == noJob:
		// Nothing can run. But whoever sees the pod go may stop the agent, so the job goes first if Slurm allows.
		return f.queue.cancelled || f.queue.away || f.cleared(m.timing) || m.reached(f.folder.claimedAt.Add(m.lateness))
	case state == statePreparing:
		return f.stopping()
	case state != stateEnding || f.link.up:
		return false
	case f.stopping() && m.reached(f.queue.overAt.Add(2*m.lateness)):
		// A folder that hangs does not hold up the deletion of a pod whose job is over.
		return true
	}
	return f.knowsCause() && f.folder.readAt.After(f.queue.overAt.Add(f.reportWait(m.timing)))
}

// awaitsCause reports whether a pod whose final Report is in must wait for Slurm to say why it ended.
func (f *facts) awaitsCause(m *moment) bool {
	if f.stopping() || f.knowsCause() {
		return false
	}
	switch f.report.Stopping {
	case spool.CauseSignal, spool.CauseStop:
		return true
	case spool.CauseBroken:
		return !m.reached(f.finalAt.Add(m.lateness))
	case "":
		// Slurm's signals and the job's memory limit may reach a container before the job notices.
		return wasKilled(f.report.Status) && !m.reached(f.finalAt.Add(m.lateness))
	}
	return false
}

// wasKilled reports whether a pod has failed with a container that a signal ended, and gives no reason of its own.
func wasKilled(status provider.Status) bool {
	if status.Phase != v1.PodFailed || status.Reason != "" {
		return false
	}
	return slices.ContainsFunc(slices.Concat(status.InitContainers, status.Containers), func(c v1.ContainerStatus) bool {
		return exitedBy(c, syscall.SIGKILL) || exitedBy(c, syscall.SIGTERM)
	})
}

func exitedBy(c v1.ContainerStatus, signal syscall.Signal) bool {
	return c.State.Terminated != nil && c.State.Terminated.ExitCode == signalExit+int32(signal)
}

// knowsCause reports whether the job is over, and squeue, sacct and the output file have had their say.
func (f *facts) knowsCause() bool {
	return !f.queue.overAt.IsZero() && !f.needsPast() && f.folder.readAt.After(f.queue.overAt)
}

// needsPast reports whether sacct should be asked about a job that the queue has forgotten.
func (f *facts) needsPast() bool {
	q := f.queue
	return f.state() == stateEnding && f.submission.jobID != "" && !q.overAt.IsZero() && q.ending == nil && !q.requeued && !q.pastAsked
}

// reportWait is how long after the job's end its final Report may still show in the folder.
func (f *facts) reportWait(t timing) time.Duration {
	ending := f.queue.ending
	neverStarted := ending != nil && ending.Node == "" && f.report == nil
	lostNode := ending != nil && ending.State == batch.NodeFail
	if neverStarted || lostNode || !f.queue.cancelledAt.IsZero() {
		return 0
	}
	return t.lateness
}

// outlivesSlurm reports whether a job is still connected that Slurm has given up, as when
// slurmd has died. One that is merely missing may be so only while a controller takes over.
func (f *facts) outlivesSlurm(m *moment) bool {
	q := f.queue
	return f.link.up && !q.overAt.IsZero() && (q.ending != nil || q.requeued || q.readAt.After(q.overAt.Add(m.lateness)))
}

// wantsRead reports whether the job's folder should be read now.
func (f *facts) wantsRead(m *moment) bool {
	state := f.state()
	switch {
	case state.is(stateFinished, stateRemoving):
		return false
	case f.folder.readAt.IsZero(), state == stateEnding && !f.folder.readAt.After(f.queue.overAt):
		return true
	case f.pod == nil, f.link.up, f.final(), state.is(statePreparing, stateSubmitting):
		return false
	case state == stateQueued && !f.claimed():
		// A queued job writes nothing, so its folder is left alone for as long as Slurm can tell.
		if own := f.ownJob(); own == nil || own.State.Pending() {
			return f.queue.away && m.reached(f.folder.readAt.Add(m.lateness))
		}
	}
	return m.reached(f.folder.readAt.Add(m.readPeriod))
}

// wantsClaim reports whether the agent should claim the pod itself, so that no job can start it.
// A stop then need not wait for Slurm, and cannot race with the job's start.
func (f *facts) wantsClaim() bool {
	return f.stopping() && f.folder.claimant == "" && f.folder.written != 0 && !f.hasRun &&
		f.state().is(stateSubmitting, stateUnconfirmed, stateQueued)
}

// wantsJournal reports whether the journal lacks the job's ID.
func (f *facts) wantsJournal() bool {
	s := f.submission
	return f.pod != nil && f.pod.Name != "" && !f.removed && !s.podGone && !s.inFlight && s.jobID != "" &&
		s.journal != provider.Submission{Stage: provider.Submitted, Detail: s.jobID}
}

// orders are what a poll has Slurm do for a pod. They only name jobs that this poll has just listed
// in the pod's folder, so an ID that Slurm has given out again is never among them.
type orders struct {
	// cancel is for jobs in any state, and dequeue only for those that are still pending.
	cancel, dequeue []string
	// signal names a job that should read its Manifest now.
	signal string
}

func (o orders) any() bool { return len(o.cancel) > 0 || len(o.dequeue) > 0 || o.signal != "" }

func (f *facts) orders(m *moment, stopIsWritten bool) (o orders) {
	for _, job := range f.queue.jobs {
		own := job.ID == f.submission.jobID
		switch {
		case !isLive(job):
		case !own && (f.folder.claimant != "" || f.outcome != nil), own && f.mustCancel(m):
			o.cancel = append(o.cancel, job.ID)
		case !own && f.submission.jobID != "" && job.State.Pending():
			// Until a job has claimed the pod, a surplus one that starts may still become its own.
			o.dequeue = append(o.dequeue, job.ID)
		case own && f.stopping() && job.State.Pending():
			o.dequeue = append(o.dequeue, job.ID)
		case own && stopIsWritten && f.stopping() && !f.final() && !f.link.up && !f.queue.signalled:
			o.signal = job.ID
		}
	}
	return o
}

// mustCancel reports whether the pod's own job will not end by itself.
func (f *facts) mustCancel(m *moment) bool {
	switch {
	case f.queue.requeued:
		return true
	case f.final():
		// The job is cleaning up.
		return m.reached(f.finalAt.Add(m.lateness))
	case f.outcome != nil, f.folder.claimant == noJob:
		return true
	case !f.stopping():
		return false
	}
	// Without a folder, the job cannot be told to stop.
	lostFolder := !f.folder.readAt.IsZero() && f.folder.written == 0 && !f.link.up
	return lostFolder || m.reached(f.stopBy.Add(stopSlack))
}

// exceeds reports whether the limit that Slurm chose for the pod's job must be lowered to the ceiling. Slurm
// gives a job the longest that its QOS allows, even if that keeps it from ever starting in its partition.
func (f *facts) exceeds(ceiling time.Duration) bool {
	own := f.ownJob()
	// A later change is an administrator's, as may be the limit of a job that ran while no agent did.
	isSlurmsChoice := !f.queue.limitAccepted && (own.State.Pending() || !f.adopted)
	return isSlurmsChoice && shorter(own.TimeLimit, ceiling) != own.TimeLimit
}

// awaitsFirstPoll holds back the submission of a pod that an earlier agent has worked on, whatever the journal says.
func (f *facts) awaitsFirstPoll() bool {
	return f.adopted && f.queue.readAt.IsZero() && f.state() == statePreparing
}

// wantsPolls reports whether there is anything to ask Slurm about the pod.
func (f *facts) wantsPolls(t timing) bool {
	return !f.cleared(t) || f.state() == stateUnconfirmed || f.awaitsFirstPoll() || f.needsPast() || f.state() == stateEnding && f.pod != nil
}

// wantsEarlyPoll reports whether the pod is waiting for what only a poll can bring.
func (f *facts) wantsEarlyPoll(m *moment, stopIsWritten bool) bool {
	state := f.state()
	lately := func(at time.Time) bool { return m.now.Before(at.Add(m.lateness)) }
	switch {
	case f.queue.away, f.submission.inFlight:
		return false
	case f.orders(m, stopIsWritten).any() && !f.queue.ordered, f.needsPast(), f.awaitsFirstPoll():
		return true
	case state.is(stateFinished, stateRemoving):
		return !f.final() && f.wantsPolls(m.timing) && !f.queueIsCurrent()
	case state == statePreparing, !f.queue.overAt.IsZero():
		return false
	case state == stateUnconfirmed:
		searchEnd := f.searchEnd(m.timing)
		return !f.queueIsCurrent() || m.reached(searchEnd) && !f.queue.readAt.After(searchEnd)
	}
	return !f.queueIsCurrent() || lately(f.finalAt) || lately(f.queue.cancelledAt) || !f.link.up && lately(f.link.lostAt)
}
