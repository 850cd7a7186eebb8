package podsync

import (
	"time"

	v1 "k8s.io/api/core/v1"
	"k8s.io/apimachinery/pkg/types"
	"k8s.io/apimachinery/pkg/util/resourceversion"
)

// record is what the server has of one pod, and what it should have.
// Syncer.mu guards it; the pod and the statuses that it points to never change.
type record struct {
	// server is the newest copy known. While ahead is set, it came in an answer
	// that the watch has yet to catch up with.
	server *v1.Pod
	ahead  bool

	want *v1.PodStatus
	// due is when want must go out; zero when no new status is waiting.
	due time.Time
	// flushed is the last want that the server took, or refused.
	flushed *v1.PodStatus
	// agreedAt is the resource version at which the server was left with flushed.
	// A server drops the fields that it does not know, so comparing is not enough.
	agreedAt string
	awaited  bool

	wantDeleted bool
}

// watched takes a copy from the watch, and reports whether it may call for a write.
func (r *record) watched(pod *v1.Pod) bool {
	if r.ahead && isNewer(r.server, pod) {
		return false
	}
	r.server, r.ahead = pod, false
	return r.want != nil && !r.agreed()
}

// answered takes a copy from the answer to a request that was made knowing base.
func (r *record) answered(base, pod *v1.Pod) {
	if r.server == base || isNewer(pod, r.server) {
		pod.ManagedFields = nil
		r.server, r.ahead = pod, true
	}
}

func (r *record) agreed() bool {
	return r.flushed == r.want && r.agreedAt != "" && r.agreedAt == r.server.ResourceVersion
}

func isNewer(pod, than *v1.Pod) bool {
	order, err := resourceversion.CompareResourceVersion(pod.ResourceVersion, than.ResourceVersion)
	return err == nil && order > 0
}

// SetStatus has the agent's fields of the pod's status written, and kept so. The
// status must not change afterwards. A settling one waits a moment for a successor.
func (s *Syncer) SetStatus(uid types.UID, status *v1.PodStatus, settling bool) {
	s.mu.Lock()
	defer s.mu.Unlock()
	r := s.records[uid]
	if r == nil {
		return
	}
	previous := r.want
	if r.flushed != previous && r.due.IsZero() {
		// Its write is in flight or has failed, so its news is still owed.
		previous = &r.server.Status
	}
	if r.want == nil || !sameOwnFields(r.want, status) {
		r.want = status
	} else if r.due.IsZero() {
		return
	}
	due := time.Now()
	if settling {
		due = due.Add(s.holdFor(r.server, previous, status))
	}
	if r.due.IsZero() || due.Before(r.due) {
		r.due = due
	}
	s.queue.AddAfter(uid, time.Until(r.due))
}

// Flushed reports whether the last status set needs no more waiting for: the
// server has it, has refused it, or has lost the pod.
func (s *Syncer) Flushed(uid types.UID) bool {
	s.mu.Lock()
	defer s.mu.Unlock()
	r := s.records[uid]
	if r == nil {
		return true
	}
	r.awaited = r.flushed != r.want
	return !r.awaited
}

// Delete has the pod deleted with no grace period; never another of its name.
func (s *Syncer) Delete(uid types.UID) {
	s.mu.Lock()
	defer s.mu.Unlock()
	if r := s.records[uid]; r != nil {
		r.wantDeleted = true
		s.queue.Add(uid)
	}
}
