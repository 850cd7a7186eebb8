package providertest

import (
	"context"
	"slices"
	"sync"

	v1 "k8s.io/api/core/v1"
	"k8s.io/apimachinery/pkg/types"

	"github.com/vkubelet/vkubelet/provider"
)

// Journal is a provider.Journal in memory. Like the API server, it outlasts a reopening.
type Journal struct {
	mu      sync.Mutex
	entries map[types.UID]provider.Submission
	err     error
}

// SetError makes Swap fail and record nothing, or with nil work again.
func (j *Journal) SetError(err error) {
	j.mu.Lock()
	defer j.mu.Unlock()
	j.err = err
}

// Of returns what is recorded of a pod.
func (j *Journal) Of(uid types.UID) provider.Submission {
	j.mu.Lock()
	defer j.mu.Unlock()
	return j.entries[uid]
}

// Swap implements provider.Journal.
func (j *Journal) Swap(_ context.Context, pod *v1.Pod, old, next provider.Submission) (provider.Submission, error) {
	j.mu.Lock()
	defer j.mu.Unlock()
	if j.err != nil {
		return provider.Submission{}, j.err
	}
	if j.entries == nil {
		j.entries = map[types.UID]provider.Submission{}
	}
	if j.entries[pod.UID] == old {
		j.entries[pod.UID] = next
	}
	return j.entries[pod.UID], nil
}

// show puts the pod's entry in its status.
func (j *Journal) show(pod *v1.Pod) {
	if entry := j.Of(pod.UID); entry.Stage != "" {
		pod.Status.Conditions = append(slices.Clip(pod.Status.Conditions),
			v1.PodCondition{Type: provider.SubmittedCondition, Reason: string(entry.Stage), Message: entry.Detail})
	}
}
