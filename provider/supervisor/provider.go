package supervisor

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"maps"
	"slices"
	"time"

	v1 "k8s.io/api/core/v1"
	"k8s.io/apimachinery/pkg/types"

	"github.com/vkubelet/vkubelet/provider"
)

// Node describes the host. It is not ready while no container could be started.
func (s *Supervisor) Node(ctx context.Context) (provider.NodeInfo, error) {
	info, err := s.runtime.Node(ctx)
	s.stepBrokenSandboxes()
	if s.suspended.Load() {
		info.NotReady = &provider.Problem{Reason: "KubeletNotReady", Message: "node is shutting down"}
	} else if err := s.runtime.Unreachable(); err != nil {
		info.NotReady = &provider.Problem{Reason: "KubeletNotReady", Message: err.Error()}
	}
	return info, err
}

// List returns every pod that the Supervisor holds anything for.
func (s *Supervisor) List(context.Context) ([]types.UID, error) {
	s.mu.Lock()
	defer s.mu.Unlock()
	return slices.AppendSeq(s.orphans.UnsortedList(), maps.Keys(s.workers)), nil
}

// Sync sets the desired pod and its inputs, and returns the pod's latest status. One call
// is enough to run a pod to its end: call it again when the pod or its inputs change.
//
// The pod needs a UID and the API server's defaults, must have passed Check, and must not
// be modified afterwards.
func (s *Supervisor) Sync(ctx context.Context, pod *v1.Pod, inputs provider.Inputs) (provider.Status, error) {
	w, err := s.lockWorker(pod)
	if err != nil {
		return provider.Status{}, err
	}
	defer w.mu.Unlock()
	w.trace.follow(ctx)
	w.setDesired(pod, inputs)
	return w.awaitStep(ctx)
}

// Stop terminates the pod, gracefully until by and by force after it, and returns its
// latest status. A later call can only bring the deadline forward.
func (s *Supervisor) Stop(ctx context.Context, pod *v1.Pod, by time.Time) (provider.Status, error) {
	if s.worker(pod.UID) == nil && !s.isOrphan(pod.UID) {
		return provider.Status{Phase: v1.PodFailed}, nil
	}
	w, err := s.lockWorker(pod)
	if err != nil {
		return provider.Status{}, err
	}
	defer w.mu.Unlock()
	beginTermination{w.checkpoint.steadyDeadline(cmp.Or(by, time.Now()))}.apply(w)
	return w.awaitStep(ctx)
}

// lockWorker returns the pod's worker, locked. A new pod's checkpoint is saved before anything
// is made for the pod, so that a crash leaves nothing that List does not know.
func (s *Supervisor) lockWorker(pod *v1.Pod) (*podWorker, error) {
	if w := s.worker(pod.UID); w != nil {
		w.mu.Lock()
		return w, nil
	}
	if s.isRemoving(pod.UID) {
		return nil, errors.New("the runtime has yet to forget an earlier pod of this UID")
	}
	checkpoint := newCheckpoint(pod)
	checkpoint.Sandbox.BootID = s.bootID
	if s.isOrphan(pod.UID) {
		if err := s.adoptRuns(checkpoint); err != nil {
			return nil, err
		}
	}
	checkpoint.setClock()
	if err := s.store.save(checkpoint); err != nil {
		return nil, err
	}
	w := s.newWorker(checkpoint)
	if path, damaged := s.store.damagedPath(pod.UID); damaged && pod.Name != "" {
		w.warning("", ReasonDamagedRecord, fmt.Sprintf("The pod's record was damaged, and has been rebuilt from its containers and its status. "+
			"The damaged one is kept as %s until the pod is deleted.", path))
	}
	// A step that came before the caller's change would treat the pod as offline.
	w.mu.Lock()
	s.mu.Lock()
	defer s.mu.Unlock()
	if s.suspended.Load() {
		w.suspendBy = checkpoint.now()
	}
	s.workers[pod.UID] = w
	s.orphans.Delete(pod.UID)
	return w, nil
}
