package plugin

import (
	"errors"
	"path/filepath"
	"slices"
	"sync"
	"time"

	v1 "k8s.io/api/core/v1"
	"k8s.io/apimachinery/pkg/api/equality"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/types"
	"k8s.io/apimachinery/pkg/util/wait"

	"github.com/vkubelet/vkubelet/provider"
	"github.com/vkubelet/vkubelet/provider/records"
)

// podJob is all that is known of one pod and its job. plugin.mu guards all but uid and saveMu.
type podJob struct {
	uid   types.UID
	state podState

	// pod and inputs are those of the latest Sync, and nil before the first.
	pod    *v1.Pod
	inputs provider.Inputs
	// stopBy is when the grace period ends. It is zero until Stop.
	stopBy time.Time
	// adopted says that the status which earlier agents published has been read.
	adopted bool

	// outline is the pod as /status and /delete get it.
	outline *v1.Pod
	// textLimit bounds how much of the plugin's text about the pod is shown.
	textLimit textLimit
	token     tokenLife
	// journalSeen is the journal's entry as last read, and journalDue an entry that has yet to be written.
	journalSeen, journalDue provider.Submission

	containers containerStatuses
	// reason and message are those of a finished pod.
	reason, message string
	waiting         *waitingReason
	// refusal is the reason for stateRefused.
	refusal *provider.Rejection
	// createError is why this agent's /create ended in stateUnconfirmed. It is empty for another agent's.
	createError string
	// searchTimeout is how long the polls look for the job in stateUnconfirmed.
	searchTimeout time.Duration

	polls     pollHistory
	exitCheck exitCheck
	backoff   wait.Backoff
	retryAt   time.Time
	// endTimer fires when the delay of delayEnd is over.
	endTimer *time.Timer
	// tokenChecked says that token has been read or estimated, or that the pod has none.
	tokenChecked                 bool
	warnedOfToken, warnedOfImage bool

	// dirty marks changes that the checkpoint lacks.
	dirty bool
	// saveMu orders the writes of the checkpoint, and is taken before plugin.mu.
	saveMu sync.Mutex
}

// waitingReason is why a pod makes no progress.
type waitingReason struct {
	reason, message string
	// eventReason is the reason of the warning event, where that differs.
	eventReason string
}

func (w *waitingReason) Error() string { return w.message }

func (j *podJob) stopping() bool { return !j.stopBy.IsZero() }

func (j *podJob) waitsFor(reason string) bool { return j.waiting != nil && j.waiting.reason == reason }

func now() metav1.Time { return metav1.Now().Rfc3339Copy() }

func (j *podJob) status() provider.Status {
	list := j.containers.clone()
	status := provider.Status{
		Phase: list.phase(j.state.finished()), Reason: j.reason, Message: j.message,
		SandboxReady:   !j.state.finished() && slices.ContainsFunc(list.all(), hasRun),
		InitContainers: list.Init, Containers: list.Main,
		Settling: j.waiting == nil && (j.state.unsent() || j.state.polled() && !j.polls.tried),
	}
	switch {
	case j.waiting == nil || j.state.finished():
	case j.state.unsent() || j.state == stateUnconfirmed:
		waiting := &v1.ContainerStateWaiting{Reason: j.waiting.reason, Message: j.waiting.message}
		list.each(func(c *v1.ContainerStatus) { c.State = v1.ContainerState{Waiting: waiting} })
	default:
		status.Reason, status.Message = j.waiting.reason, j.waiting.message
	}
	return status
}

// changes reports whether the pod's images and resources differ from those that were submitted.
func (j *podJob) changes(pod *v1.Pod) (image, resources bool) {
	was := submitted(j.outline)
	for i, is := range submitted(pod) {
		if i < len(was) {
			image = image || is.Image != was[i].Image
			resources = resources || !equality.Semantic.DeepEqual(is.Resources, was[i].Resources)
		}
	}
	return image, resources
}

// refusedEphemerals answers `kubectl debug`, which comes after the pod's admission.
func refusedEphemerals(pod *v1.Pod) (list []v1.ContainerStatus) {
	for i := range pod.Spec.EphemeralContainers {
		spec := &pod.Spec.EphemeralContainers[i]
		list = append(list, v1.ContainerStatus{Name: spec.Name, Image: spec.Image, State: v1.ContainerState{
			Waiting: &v1.ContainerStateWaiting{Reason: reasonUnsupported, Message: notAdded},
		}})
	}
	return list
}

// jobCheckpoint is the part of a podJob that the state directory keeps, for when the pod has
// left the API server or its final status has not reached it. It holds no Secret's
// value, and never permits a submission: only the journal does.
type jobCheckpoint struct {
	Outline     *v1.Pod             `json:"pod"`
	HasSecrets  bool                `json:"private,omitempty"`
	Stage       jobStage            `json:"stage"`
	JournalSeen provider.Submission `json:"journal,omitzero"`
	JournalDue  provider.Submission `json:"due,omitzero"`
	Containers  containerStatuses   `json:"containers"`
	Reason      string              `json:"reason,omitempty"`
	Message     string              `json:"message,omitempty"`
	Token       tokenLife           `json:"token,omitzero"`
	// Cleared says that the plugin needs no further /delete, and Removed that nothing else is left to do.
	Cleared bool `json:"cleared,omitempty"`
	Removed bool `json:"removed,omitempty"`
}

func checkpointFolder(stateDir string) records.Folder[jobCheckpoint] {
	return records.Folder[jobCheckpoint](filepath.Join(stateDir, "plugin"))
}

func (j *podJob) checkpoint() jobCheckpoint {
	c := jobCheckpoint{
		Outline: j.outline, HasSecrets: j.textLimit == noText, Stage: j.state.stage(), JournalSeen: j.journalSeen, JournalDue: j.journalDue,
		Containers: j.containers.clone(), Reason: j.reason, Message: j.message, Token: j.token,
		Cleared: j.state.is(stateCancelled, stateCleared, stateRemoved), Removed: j.state.removed(),
	}
	if j.state == stateSubmitting {
		// An agent that reads this cannot know whether the request went out.
		c.Stage = stageUnsure
	}
	return c
}

// state returns the state in which a restarted agent finds the pod, or "" for an unknown stage.
func (c jobCheckpoint) state() podState {
	switch {
	case c.Removed:
		return stateRemoving
	case c.Stage == stageFinished && c.Cleared:
		return stateCleared
	}
	return map[jobStage]podState{
		stageUnsent: stateUnsubmitted, stageUnsure: stateUnconfirmed, stageAccepted: stateSubmitted,
		stageCancelled: stateCancelled, stageFinished: stateFinished,
	}[c.Stage]
}

// restore reads the checkpoints. It skips a damaged one, since the pod's status has all that a live pod needs.
func (p *plugin) restore() error {
	paths, err := p.checkpoints.Open()
	for _, path := range paths {
		c, err := p.checkpoints.Read(path)
		if err == nil && (c.Outline == nil || p.checkpoints.Path(c.Outline.UID) != path || len(c.Containers.Main) == 0 || c.state() == "") {
			err = errors.New("it does not describe the pod of its name")
		}
		if err != nil {
			p.host.Log.Warn("skipping a damaged record; if its pod is gone, cancel the job by hand", "path", path, "error", err)
			continue
		}
		j := &podJob{
			uid: c.Outline.UID, state: c.state(), outline: c.Outline, journalSeen: c.JournalSeen, journalDue: c.JournalDue,
			containers: c.Containers, reason: c.Reason, message: c.Message, token: c.Token,
		}
		if !c.HasSecrets {
			// The checkpoint need not say whether there is a token.
			j.textLimit = shortText
		}
		p.track(j)
	}
	return err
}

// save brings the pod's checkpoint up to date, and forgets a pod of which nothing is left.
func (p *plugin) save(j *podJob) (err error) {
	j.saveMu.Lock()
	defer j.saveMu.Unlock()
	p.mu.Lock()
	checkpoint, dirty, gone := j.checkpoint(), j.dirty, j.state == stateRemoved
	j.dirty = false
	p.mu.Unlock()
	switch {
	case !dirty:
		return nil
	case gone:
		err = p.checkpoints.Remove(j.uid)
	default:
		err = p.checkpoints.Save(j.uid, checkpoint)
	}

	p.mu.Lock()
	defer p.mu.Unlock()
	if err != nil {
		j.dirty = true
	} else if gone {
		delete(p.jobs, j.uid)
	}
	return err
}

// trySave is for changes that must be reported even with a full disk.
func (p *plugin) trySave(j *podJob) {
	if err := p.save(j); err != nil {
		p.host.Log.Warn("cannot save a pod's record", "uid", j.uid, "error", err)
	}
}
