package provider

import (
	"context"
	"errors"

	v1 "k8s.io/api/core/v1"
)

// SubmittedCondition is the pod condition that holds a Submission: its reason is
// the stage, and its message the detail.
const SubmittedCondition v1.PodConditionType = "virtual-kubelet.io/Submitted"

// Submission says how far a pod's hand-over to a backend has come. It is kept in the
// pod's status, because standby agents share no disk. The zero value means never tried.
type Submission struct {
	Stage SubmissionStage
	// Detail is the attempt's own ID while Submitting, the backend's name for the
	// work once Submitted, and the cause once NotSubmitted.
	Detail string
}

// SubmissionStage is the reason of SubmittedCondition.
type SubmissionStage string

const (
	// Submitting says that a request may be on its way, or that its answer was lost.
	Submitting SubmissionStage = "Submitting"
	// Submitted says that the backend took the pod.
	Submitted SubmissionStage = "Submitted"
	// NotSubmitted says that the last attempt is known to have made nothing.
	NotSubmitted SubmissionStage = "NotSubmitted"
)

// SubmissionOf reads a copy of a pod, which may be behind the Journal.
func SubmissionOf(pod *v1.Pod) Submission {
	for _, condition := range pod.Status.Conditions {
		if condition.Type == SubmittedCondition {
			return Submission{SubmissionStage(condition.Reason), condition.Message}
		}
	}
	return Submission{}
}

// Journal keeps each pod's Submission on the API server.
type Journal interface {
	// Swap records next if the server has old, and returns what the server has
	// afterwards: of agents that race, one alone gets next back. With old equal to
	// next it only reads. It waits for the API server, so call it outside Sync.
	// After ErrPodGone nothing is recorded; after another error next may be, and
	// the same call tells.
	Swap(ctx context.Context, pod *v1.Pod, old, next Submission) (Submission, error)
}

// ErrPodGone says that the API server no longer has the pod.
var ErrPodGone = errors.New("the pod is gone from the API server")
