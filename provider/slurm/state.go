package slurm

import (
	"slices"
	"time"

	v1 "k8s.io/api/core/v1"

	"github.com/vkubelet/vkubelet/provider"
	"github.com/vkubelet/vkubelet/provider/slurm/batch"
	"github.com/vkubelet/vkubelet/provider/slurm/spool"
)

// podState says where a pod is in its life. It is derived from the facts, by facts.state alone.
type podState string

const (
	// statePreparing means that there is no job. The pod waits for its images, its inputs or its turn.
	statePreparing podState = "Preparing"
	// stateSubmitting means that the attempt is being recorded in the journal, or that sbatch runs.
	stateSubmitting podState = "Submitting"
	// stateUnconfirmed means that an attempt may have made a job, which the polls look for.
	stateUnconfirmed podState = "Unconfirmed"
	// stateQueued means that Slurm has a job, which has yet to report.
	stateQueued podState = "Queued"
	// stateRunning means that the job has reported, and that Slurm has not ended it.
	stateRunning podState = "Running"
	// stateEnding means that the job is over, and that its cause or its last Report is awaited.
	stateEnding podState = "Ending"
	// stateFinished means that nothing runs, or ever will. The logs stay.
	stateFinished podState = "Finished"
	// stateRemoving means that the agent is done with the pod, whose files and jobs are being cleared.
	stateRemoving podState = "Removing"
)

// noJob is the claimant with which the agent keeps every job from running a pod that it stops.
const noJob = "none"

// facts are all that decisions about a pod depend on. Its times are the agent's own.
type facts struct {
	// pod is that of the latest Sync or Stop, and nil before the first. An orphan's has only a UID.
	pod *v1.Pod
	// stopBy is when the grace period ends. It is zero until Stop.
	stopBy time.Time
	// adopted says that an earlier agent has worked on the pod, and hasRun that one saw a container start.
	adopted, hasRun bool

	submission submissionFacts
	queue      queueFacts
	folder     folderFacts
	link       linkFacts

	// report is the latest, by the link or from the folder. reportedAt is when the first came, and finalAt the last.
	report              *spool.Report
	reportedAt, finalAt time.Time
	// deliveredEvents is the sequence of the last event that an earlier agent had.
	deliveredEvents int64
	// reportedByLink says that the job itself has told this agent where it stands.
	reportedByLink bool

	// refusal is why the pod can never run.
	refusal *provider.Rejection
	// outcome is the last status of the pod.
	outcome *provider.Status
	removed bool
}

// submissionFacts say what has been asked of Slurm.
type submissionFacts struct {
	// journal is the entry as last seen. podGone says that it can no longer be written.
	journal provider.Submission
	podGone bool
	// unused is the entry of an attempt that failed before sbatch. The journal may have it all the same.
	unused provider.Submission
	// inFlight is set from before the journal is written until sbatch has returned.
	inFlight bool
	// jobID is the pod's job, as sbatch, the journal, the queue or the folder gave it.
	jobID string
	// uncertain says that an attempt may have made a job whose ID is not known.
	uncertain bool
	// searchedFrom is when Slurm first answered after that attempt.
	searchedFrom time.Time
	// at is when the last attempt was known to be over. An older queue says nothing of its job.
	at time.Time
}

// queueFacts are what the polls have shown of the jobs that work in the pod's folder.
type queueFacts struct {
	// readAt is when the last good squeue began, and jobs are what it listed.
	readAt time.Time
	jobs   []batch.Job
	// away says that squeue has failed since.
	away bool

	// overAt is when a poll first showed that the pod's job is over.
	overAt time.Time
	// ending is Slurm's record of that end, from squeue or sacct. pastAsked says that sacct has been tried.
	ending    *batch.Job
	pastAsked bool
	// requeued says that the job was put back in the queue after it had started.
	requeued bool

	// limitAccepted says that the job's time limit has been seen, and needed no lowering.
	limitAccepted bool

	// ordered says that the last poll had orders for the pod, and signalled that any poll sent its job a signal.
	ordered, signalled bool
	// cancelledAt is when the agent first set out to cancel the pod's job, and cancelled says that Slurm has accepted that.
	cancelledAt time.Time
	cancelled   bool
}

// folderFacts are what is known of the job's folder.
type folderFacts struct {
	// readAt is when the last good read began.
	readAt time.Time
	// claimant is the ID of the one job that may run the pod, or noJob. The agent learned of it at claimedAt.
	claimant  string
	claimedAt time.Time
	// outputState is the end that Slurm noted in the job's output, if any.
	outputState batch.State
	// written is the revision of the Manifest that the folder has, or zero for none.
	written int64
	// retired says that this Manifest has no Secrets any more, as the pod has ended.
	retired bool
	// deleted says that the folder has been removed once.
	deleted bool
}

// linkFacts describe the job's connection to this agent.
type linkFacts struct {
	up bool
	// lostAt is zero if the job has never been connected.
	lostAt time.Time
}

func (f *facts) state() podState {
	switch {
	case f.removed:
		return stateRemoving
	case f.outcome != nil:
		return stateFinished
	case f.final() || !f.queue.overAt.IsZero():
		return stateEnding
	case f.report != nil:
		return stateRunning
	case f.submission.jobID != "" || f.hasRun:
		return stateQueued
	case f.submission.inFlight:
		return stateSubmitting
	case f.submission.uncertain:
		return stateUnconfirmed
	}
	return statePreparing
}

func (s podState) is(states ...podState) bool { return slices.Contains(states, s) }

func (f *facts) stopping() bool { return !f.stopBy.IsZero() }
func (f *facts) final() bool    { return f.report != nil && f.report.Final }

// reportMayLag reports whether the API server may have a later status than the Report. An earlier
// agent had its Reports by the link, and the folder's copy is written and seen some time after.
func (f *facts) reportMayLag(t timing) bool {
	return f.hasRun && !f.reportedByLink && f.state() == stateRunning && !f.folder.readAt.After(f.reportedAt.Add(t.lateness))
}

// claimed reports whether a job has taken the right to run the pod.
func (f *facts) claimed() bool { return f.folder.claimant != "" && f.folder.claimant != noJob }

// ownJob returns the pod's job from the last queue, or nil.
func (f *facts) ownJob() *batch.Job {
	for i := range f.queue.jobs {
		if f.queue.jobs[i].ID == f.submission.jobID {
			return &f.queue.jobs[i]
		}
	}
	return nil
}

// queueIsCurrent reports whether the last queue can speak of every job that was submitted.
func (f *facts) queueIsCurrent() bool {
	return !f.submission.inFlight && f.queue.readAt.After(f.submission.at)
}

func isLive(job batch.Job) bool { return !job.State.Ended() }

// cleared reports whether Slurm has no job in the pod's folder, and is not about to get one.
func (f *facts) cleared(t timing) bool {
	s := f.submission
	switch {
	case s.inFlight || slices.ContainsFunc(f.queue.jobs, isLive):
		return false
	case s.uncertain:
		return f.queue.readAt.After(s.at.Add(t.lateness))
	}
	return s.jobID == "" && !f.hasRun || f.queueIsCurrent()
}

// noteJournal takes in an entry that is not this agent's own unfinished attempt.
func (f *facts) noteJournal(entry provider.Submission, now time.Time) {
	f.submission.journal = entry
	if f.submission.jobID != "" {
		return
	}
	switch entry.Stage {
	case provider.Submitted:
		f.noteJob(entry.Detail, now)
	case provider.Submitting:
		f.noteUncertain(now)
	}
}

func (f *facts) noteUncertain(now time.Time) {
	f.submission.uncertain = true
	f.submission.searchedFrom = time.Time{}
	f.submission.at = now
}

// noteJob makes a job the pod's own, unless another has claimed the pod.
func (f *facts) noteJob(id string, now time.Time) {
	if id == f.submission.jobID || f.claimed() && id != f.folder.claimant {
		return
	}
	if f.submission.jobID != "" {
		// The job that is given up may have claimed the pod since the folder was read.
		f.folder.readAt = time.Time{}
	}
	f.submission.jobID = id
	f.submission.uncertain = false
	f.submission.at = now
	f.queue = queueFacts{readAt: f.queue.readAt, jobs: f.queue.jobs, away: f.queue.away}
}

func (f *facts) noteClaimant(id string, now time.Time) {
	if f.folder.claimant != "" || id == "" {
		return
	}
	f.folder.claimant = id
	f.folder.claimedAt = now
	if f.claimed() {
		f.noteJob(id, now)
	}
}

// noteReport ignores a Report that is older than the last, as the folder's may be.
func (f *facts) noteReport(report *spool.Report, now time.Time) {
	f.noteClaimant(report.JobID, now)
	if report.JobID != f.folder.claimant || f.final() || f.report != nil && report.Revision <= f.report.Revision {
		return
	}
	if f.report == nil {
		f.reportedAt = now
		f.deliveredEvents = report.Delivered
	}
	f.report = report
	if report.Final {
		f.finalAt = now
	}
}

// noteQueue takes in the jobs of the pod's folder, from a squeue that began at readAt.
func (f *facts) noteQueue(jobs []batch.Job, readAt, now time.Time) {
	f.queue.readAt = readAt
	f.queue.jobs = jobs
	f.queue.away = false
	if !f.queueIsCurrent() {
		return
	}
	if f.submission.uncertain && f.submission.searchedFrom.IsZero() {
		f.submission.searchedFrom = now
	}
	// The job of an attempt whose answer was lost is found by its folder.
	if own := f.ownJob(); len(jobs) > 0 && (f.submission.jobID == "" || own == nil || !isLive(*own)) {
		live := slices.IndexFunc(jobs, isLive)
		if live >= 0 || f.submission.jobID == "" {
			f.noteJob(jobs[max(live, 0)].ID, f.submission.at)
		}
	}
	if f.submission.jobID == "" && !f.hasRun {
		return
	}
	switch own := f.ownJob(); {
	case own == nil:
	case own.State.Ended():
		f.queue.ending = own
	case own.State.Pending() && f.report != nil && readAt.After(f.reportedAt):
		f.queue.requeued = true
	case f.queue.requeued:
	default:
		f.queue.overAt = time.Time{}
		f.queue.ending = nil
		f.queue.pastAsked = false
		return
	}
	if f.queue.overAt.IsZero() {
		f.queue.overAt = now
	}
}

// notePast takes in sacct's answer, in which the ID may be that of an older job.
func (f *facts) notePast(past []batch.Job, dir spool.JobDir) {
	f.queue.pastAsked = true
	for _, job := range past {
		if job.ID == f.submission.jobID && job.WorkDir == string(dir) && job.State.Ended() {
			f.queue.ending = &job
		}
	}
}

func (f *facts) noteOrders(o orders, now time.Time) {
	f.queue.ordered = o.any()
	f.queue.signalled = f.queue.signalled || o.signal != ""
	if f.queue.cancelledAt.IsZero() && slices.Contains(slices.Concat(o.cancel, o.dequeue), f.submission.jobID) {
		f.queue.cancelledAt = now
	}
}
