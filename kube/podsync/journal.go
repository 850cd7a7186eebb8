package podsync

import (
	"context"
	"encoding/json"
	"fmt"

	v1 "k8s.io/api/core/v1"
	apierrors "k8s.io/apimachinery/pkg/api/errors"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/types"
	corev1client "k8s.io/client-go/kubernetes/typed/core/v1"

	"github.com/vkubelet/vkubelet/kube"
	"github.com/vkubelet/vkubelet/provider"
)

// Journal is the provider.Journal. It uses no cache, as another agent may have written last.
type Journal struct {
	Client corev1client.PodsGetter
}

// Swap implements provider.Journal.
func (j Journal) Swap(ctx context.Context, pod *v1.Pod, old, next provider.Submission) (provider.Submission, error) {
	ctx, cancel := context.WithTimeout(ctx, requestTimeout)
	defer cancel()
	for {
		found, err := j.trySwap(ctx, pod, old, next)
		switch {
		case apierrors.IsNotFound(err):
			return found, provider.ErrPodGone
		case err == nil:
			return found, nil
		case !apierrors.IsConflict(err):
			return found, fmt.Errorf("record the submission in the pod's status: %w", err)
		}
	}
}

func (j Journal) trySwap(ctx context.Context, pod *v1.Pod, old, next provider.Submission) (provider.Submission, error) {
	pods := j.Client.Pods(pod.Namespace)
	server, err := pods.Get(ctx, pod.Name, metav1.GetOptions{})
	if err != nil {
		return provider.Submission{}, err
	}
	if server.UID != pod.UID {
		return provider.Submission{}, apierrors.NewNotFound(v1.Resource("pods"), pod.Name)
	}
	if found := provider.SubmissionOf(server); found != old || found == next {
		return found, nil
	}

	condition := ownCondition{
		Type: provider.SubmittedCondition, Status: v1.ConditionFalse, Reason: string(next.Stage), Message: next.Detail,
		ObservedGeneration: server.Generation, LastTransitionTime: metav1.Now(),
	}
	switch next.Stage {
	case provider.Submitting:
		condition.Status = v1.ConditionUnknown
	case provider.Submitted:
		condition.Status = v1.ConditionTrue
	}
	type conditions struct {
		Conditions []ownCondition `json:"conditions"`
	}
	patch, err := json.Marshal(patchOf(server, conditions{[]ownCondition{condition}}))
	if err == nil {
		_, err = pods.Patch(ctx, pod.Name, types.StrategicMergePatchType, patch, kube.LenientPatch(), "status")
	}
	if err != nil {
		return provider.Submission{}, err
	}
	return next, nil
}
