package plugin

import (
	"slices"
	"sync"
	"time"

	v1 "k8s.io/api/core/v1"
	"k8s.io/apimachinery/pkg/api/equality"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/types"

	"github.com/vkubelet/vkubelet/provider"
)

// stage is what is known of a pod's job.
type stage string

const (
	unsent    stage = "unsent"    // the plugin has nothing
	unsure    stage = "unsure"    // a request may have made a job
	accepted  stage = "accepted"  // the plugin has the job
	cancelled stage = "cancelled" // the plugin took /delete, and the job is winding down
	finished  stage = "finished"  // nothing runs
)

// obstacle is why a pod is not getting on.
type obstacle struct {
	reason, message string
	// event is the reason of the warning.
	event string
}

func (o *obstacle) Error() string { return o.message }

func newObstacle(reason, message string) *obstacle {
	return &obstacle{reason: reason, message: message, event: reason}
}

// job is one pod. plugin.mu guards all but uid and saving.
type job struct {
	uid types.UID
	record
	// saving orders the writes of the record, and is taken before plugin.mu.
	saving sync.Mutex
	// unsaved says that the state directory is behind.
	unsaved bool

	// source and inputs are those of the latest Sync; nil before the first.
	source *v1.Pod
	inputs provider.Inputs
	// met says that the pod's status has been taken up.
	met bool

	// sending says that a submission is under way, and sent that one of this agent's went out.
	sending, sent bool
	// lost is what became of a request whose outcome is unknown, and patience how long to look for its job.
	lost     string
	patience time.Duration
	refusal  *provider.Rejection
	obstacle *obstacle

	// stopBy is zero until Stop.
	stopBy       time.Time
	deleteFailed bool
	// outlasts says that the plugin still reports a cancelled job whose grace has run out.
	outlasts bool
	failures int
	retryAt  time.Time

	sightings
	evidence
	warnedOfImage bool
	// tokenSought says that Token is as good as it can be, if only because the pod has none.
	tokenSought, warnedOfToken bool
	// release fires when a pod that is held back may be reported as finished.
	release *time.Timer
}

// sightings is what the polls have shown of a job.
type sightings struct {
	// polled says that a poll has been tried, and heard that the last one found the job.
	polled, heard bool
	askedAlone    time.Time
	// missingSince begins the run of working polls that did not find the job, and
	// deniedSince that of those in which the plugin said that it has none.
	missingSince, deniedSince time.Time
	// missing and denied are how long these runs have lasted.
	missing, denied time.Duration
	// purgedSince is when, in that run, Slurm was first found to have purged the job.
	purgedSince time.Time
}

func (j *job) stopping() bool { return !j.stopBy.IsZero() }

func (j *job) watched() bool { return j.Stage == unsure || j.Stage == accepted || j.Stage == cancelled }

func (j *job) obstructedBy(reason string) bool {
	return j.obstacle != nil && j.obstacle.reason == reason
}

func (j *job) enter(next stage) {
	j.Stage, j.unsaved = next, true
	j.obstacle, j.failures, j.retryAt = nil, 0, time.Time{}
	if next == finished {
		j.Containers.retractAssumed(now())
	}
}

// finish ends the pod, with why for the containers whose exit is not known.
func (j *job) finish(why string) {
	j.Containers.abandon(why, now())
	j.enter(finished)
}

func now() metav1.Time { return metav1.Now().Rfc3339Copy() }

func (j *job) status() provider.Status {
	list := j.Containers.clone()
	status := provider.Status{
		Phase: list.phase(j.Stage == finished), Reason: j.Reason, Message: j.Message,
		SandboxReady:   j.Stage != finished && slices.ContainsFunc(list.all(), hasRun),
		InitContainers: list.Init, Containers: list.Main,
		Settling: j.obstacle == nil && (j.Stage == unsent || j.watched() && !j.polled),
	}
	switch {
	case j.obstacle == nil || j.Stage == finished:
	case j.Stage == unsent || j.Stage == unsure:
		waiting := &v1.ContainerStateWaiting{Reason: j.obstacle.reason, Message: j.obstacle.message}
		list.each(func(c *v1.ContainerStatus) { c.State = v1.ContainerState{Waiting: waiting} })
	default:
		status.Reason, status.Message = j.obstacle.reason, j.obstacle.message
	}
	return status
}

// changes says which of the pod's images and resources are no longer those that were submitted.
func (j *job) changes(pod *v1.Pod) (image, resources bool) {
	was := submitted(j.Pod)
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

// setSpec records the spec that is, or is about to be, submitted. The request is nil if it is not known.
func (j *job) setSpec(d Dialect, pod *v1.Pod, request *createRequest) {
	secrets, _ := confidential(pod)
	j.Pod, j.Private, j.Containers = d.outline(pod, request), len(secrets) > 0, newContainers(pod)
	if request != nil {
		j.Token, j.tokenSought = request.token, true
	}
}

func (j *job) finishUnsent() {
	j.Cleared = true
	j.finish("The pod was stopped before its job was submitted")
}
