package plugin

import (
	"slices"
	"sync"
	"time"

	v1 "k8s.io/api/core/v1"
	"k8s.io/apimachinery/pkg/api/equality"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/types"
	"k8s.io/apimachinery/pkg/util/wait"

	"github.com/vkubelet/vkubelet/provider"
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
	// journalSeen is the last entry that was read, and journalDue the one that is yet to be written.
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
	// holdTimer fires when a finished pod that is held back may be reported.
	holdTimer *time.Timer
	// tokenChecked says that token needs no estimate, if only because the pod has none.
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
