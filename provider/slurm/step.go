package slurm

import (
	"context"
	"fmt"
	"reflect"
	"time"

	v1 "k8s.io/api/core/v1"
	"k8s.io/apimachinery/pkg/types"

	"github.com/vkubelet/vkubelet/provider"
	"github.com/vkubelet/vkubelet/provider/slurm/link"
	"github.com/vkubelet/vkubelet/provider/slurm/spool"
)

// podJob is all that the agent holds for one pod. slurmProvider.mu guards all but uid, dir and preparing.
// An idle one has no goroutine.
type podJob struct {
	uid types.UID
	dir spool.JobDir
	// preparing ends when nothing more will be started, and with it the pulls and the wait for a turn to submit.
	preparing    context.Context
	endPreparing context.CancelFunc

	// abandonAttempt ends the submission in flight.
	abandonAttempt context.CancelFunc

	facts    facts
	contents contents
	// link is the job's connection, and sent the revision of the Manifest that it has carried.
	link *link.Job
	sent int64

	tasks map[task]taskState
	timer *time.Timer
	// stepped, if not nil, is closed at the next step.
	stepped chan struct{}

	// status is replaced at each step, and never modified.
	status provider.Status
	// lastEvent is the sequence of the last of the job's events to be recorded.
	lastEvent int64
	// announced says that the job's start has had its event.
	announced bool
	// limitWarnedAt is when a connection from a Service last had an event for being one too many.
	limitWarnedAt time.Time
}

// track returns the podJob of a UID, and makes it if need be.
func (p *slurmProvider) track(uid types.UID) *podJob {
	j := p.jobs[uid]
	if j == nil {
		j = &podJob{uid: uid, dir: p.dir.Job(uid), tasks: map[task]taskState{}}
		j.preparing, j.endPreparing = context.WithCancel(p.life)
		j.facts.queue.away = p.outage != nil
		p.jobs[uid] = j
	}
	return j
}

// knownPod is nil if neither the agent nor the folder has told of the pod.
func (j *podJob) knownPod() *v1.Pod {
	if pod := j.facts.pod; pod != nil && pod.Name != "" {
		return pod
	}
	if j.contents.manifest != nil {
		return j.contents.manifest.Pod
	}
	return nil
}

func (p *slurmProvider) moment() *moment { return &moment{timing: p.timing, now: time.Now()} }

// step follows every change of a pod that the agent does not know of.
func (p *slurmProvider) step(j *podJob) {
	if p.jobs[j.uid] != j {
		return
	}
	before, rejected := j.status, j.facts.rejection() != nil
	p.update(j)
	if j.facts.pod != nil && !j.facts.removed && (rejected || !reflect.DeepEqual(before, j.status)) {
		p.host.Observer.PodChanged(j.uid)
	}
}

// update decides what follows from the pod's facts, starts the tasks that are due, and works out the status.
func (p *slurmProvider) update(j *podJob) {
	f, m := &j.facts, p.moment()
	if f.searchFailed(m) {
		f.submission.uncertain = false
	}
	if f.submission.inFlight && f.claimed() {
		// The job has started, so an sbatch that hangs has nothing more to tell.
		j.abandonAttempt()
	}
	p.recordEvents(j)
	// Until the agent has told of the pod, it is not known whether it is being stopped.
	if f.pod != nil && f.isOver(m) {
		p.finish(j)
	}
	p.startTasks(j, m)
	if f.wantsEarlyPoll(m, j.stopIsWritten()) {
		p.pollSoon()
	}

	j.status = f.status(m, j.heldBy)
	if !p.publishesAddress(j.contents.manifest) {
		j.status.UnroutedIPs, j.status.PodIPs = j.status.PodIPs, nil
	}

	if c := &j.contents; c.manifest != nil && c.pod != nil && !f.state().is(statePreparing, stateFinished) && isResized(c.manifest.Pod, c.pod) {
		j.status.ResizeError = "Slurm cannot resize a job that has been submitted"
	}

	if j.timer != nil {
		j.timer.Stop()
	}
	if !m.next.IsZero() && !p.closing {
		j.timer = time.AfterFunc(time.Until(m.next), func() {
			p.mu.Lock()
			defer p.mu.Unlock()
			p.step(j)
		})
	}
	if j.stepped != nil {
		close(j.stepped)
		j.stepped = nil
	}
}

// publishesAddress reports whether Services may send traffic to the pod's address.
func (p *slurmProvider) publishesAddress(manifest *spool.Manifest) bool {
	return p.settings.PodsRouted && manifest != nil && (manifest.Pod.Spec.HostNetwork || manifest.Site.HostNetwork)
}

func (p *slurmProvider) finish(j *podJob) {
	f := &j.facts
	outcome := f.finalStatus(p.timing)
	if failure := f.failure(); failure != nil && failure.Reason == reasonJobFailed {
		outcome.Message += "; its output is in " + j.dir.Output()
	}
	f.outcome = &outcome
	j.endPreparing()
	if f.failure() != nil && f.rejection() == nil && !f.stopping() {
		p.event(j, provider.Event{Warning: true, Reason: outcome.Reason, Message: outcome.Message})
	}
}

func (p *slurmProvider) startTasks(j *podJob, m *moment) {
	f, c := &j.facts, &j.contents
	if f.wantsRead(m) {
		p.start(j, m, task{kind: taskRead}, p.readFolder)
	}
	if f.wantsClaim() {
		p.start(j, m, task{kind: taskClaim}, p.claim)
	}
	if f.wantsJournal() {
		p.start(j, m, task{kind: taskJournal}, p.recordJob)
	}
	// A write in flight would bring back what these delete.
	writing := j.running(taskWrite) || j.running(taskRetire) || j.running(taskClaim)
	switch {
	case f.removed:
		if !writing && (!f.folder.deleted || f.cleared(m.timing)) {
			p.start(j, m, task{kind: taskRemove}, p.removeFolder)
		}
	case f.outcome != nil || f.rejection() != nil:
		if !writing && !j.running(taskCompose) && c.manifest != nil && !f.folder.retired {
			p.start(j, m, task{kind: taskRetire}, p.retireManifest)
		}
	case f.pod == nil || f.folder.readAt.IsZero() && c.manifest == nil:
		// An earlier agent's Manifest has the job's key, so it must be read before another is made.
	case f.final(), f.folder.retired && f.state() != statePreparing:
	default:
		p.keepManifest(j, m)
		if j.maySubmit() {
			p.start(j, m, task{kind: taskSubmit}, p.submit)
		}
	}
}

// recordEvents passes on the job's events, each once.
func (p *slurmProvider) recordEvents(j *podJob) {
	report := j.facts.report
	if report == nil || j.facts.pod == nil || provider.IsTerminal(j.facts.pod.Status.Phase) {
		return
	}
	if !j.announced {
		j.announced = true
		p.event(j, provider.Event{Reason: "JobStarted", Message: fmt.Sprintf("Slurm job %s started on %s", report.JobID, report.Host)})
	}
	for _, event := range report.Events {
		if event.Sequence > max(j.lastEvent, j.facts.deliveredEvents) {
			j.lastEvent = event.Sequence
			p.event(j, provider.Event{Container: event.Container, Warning: event.Warning, Reason: event.Reason, Message: event.Message})
		}
	}
}

// event records nothing for a pod that is gone.
func (p *slurmProvider) event(j *podJob, event provider.Event) {
	if event.Pod = j.facts.pod; event.Pod != nil && event.Pod.Name != "" && !j.facts.removed {
		p.host.Observer.Event(event)
	}
}
