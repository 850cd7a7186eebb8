package pods

import (
	"sync"

	v1 "k8s.io/api/core/v1"
	"k8s.io/apimachinery/pkg/types"
)

// source is where a pod comes from, and where its status goes: the API server, the static
// pods' files, or the last known pods. Each tells the controller of its pods as the API server
// does: a pod appears, gets a deletion timestamp, and is gone after Delete. No method blocks.
type source interface {
	// Pods and Pod return pods with the status last set. They must not be modified.
	Pods() []*v1.Pod
	Pod(namespace, name string) (*v1.Pod, bool)
	SetStatus(uid types.UID, status *v1.PodStatus, intermediate bool)
	// Flushed reports whether the provider's record of a finished pod is no longer needed.
	Flushed(uid types.UID) bool
	// Delete is called once nothing is left of a pod that is being deleted.
	Delete(uid types.UID)
}

// memory holds the pods of a source that has no server to keep their status.
type memory struct {
	mu   sync.Mutex
	pods map[types.UID]*v1.Pod
}

func (m *memory) Pods() []*v1.Pod {
	m.mu.Lock()
	defer m.mu.Unlock()
	pods := make([]*v1.Pod, 0, len(m.pods))
	for _, pod := range m.pods {
		pods = append(pods, pod)
	}
	return pods
}

func (m *memory) Pod(namespace, name string) (*v1.Pod, bool) {
	m.mu.Lock()
	defer m.mu.Unlock()
	for _, pod := range m.pods {
		if pod.Namespace == namespace && pod.Name == name {
			return pod, true
		}
	}
	return nil, false
}

// put adds or replaces a pod.
func (m *memory) put(pod *v1.Pod) {
	m.mu.Lock()
	defer m.mu.Unlock()
	if m.pods == nil {
		m.pods = map[types.UID]*v1.Pod{}
	}
	m.pods[pod.UID] = pod
}

// update replaces a pod with what change makes of it, and returns that. It returns nil for an unknown pod.
func (m *memory) update(uid types.UID, change func(*v1.Pod) *v1.Pod) *v1.Pod {
	m.mu.Lock()
	defer m.mu.Unlock()
	if pod := m.pods[uid]; pod != nil {
		m.pods[uid] = change(pod)
	}
	return m.pods[uid]
}

func (m *memory) setStatus(uid types.UID, status *v1.PodStatus) *v1.Pod {
	return m.update(uid, func(pod *v1.Pod) *v1.Pod {
		fresh := *pod
		fresh.Status = *status
		return &fresh
	})
}

func (m *memory) drop(uid types.UID) {
	m.mu.Lock()
	defer m.mu.Unlock()
	delete(m.pods, uid)
}
