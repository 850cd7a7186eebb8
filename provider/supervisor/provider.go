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
	"github.com/vkubelet/vkubelet/provider/podspec"
)

// Node describes the host. It is not ready while no container could be started.
func (s *Supervisor) Node(ctx context.Context) (provider.NodeInfo, error) {
	info, err := s.runtime.Node(ctx)
	s.stepStaleSandboxes()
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
// be modified afterwards. Pass the same inputs at each call, unless their source has changed:
// others have the volumes written again, and clear the back-off of what has failed to start.
func (s *Supervisor) Sync(ctx context.Context, pod *v1.Pod, inputs provider.Inputs) (provider.Status, error) {
	if err := checkNames(pod); err != nil {
		return provider.Status{}, err
	}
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
	if !w.checkpoint.StopCalled {
		w.checkpoint.StopCalled = true
		w.dirty = true
	}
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
	s.mu.Lock()
	forgotten, removing := s.removing[pod.UID]
	s.mu.Unlock()
	// A static pod whose file is put back has the UID of the one that was just removed.
	if removing {
		select {
		case <-forgotten:
		case <-time.After(stepTimeout):
			return nil, errors.New("the runtime has yet to forget an earlier pod of this UID")
		}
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

// forgetTimeout is how long a Supervisor that is closing still waits for the runtime to forget runs.
const forgetTimeout = 5 * time.Second

// Remove deletes all that is left of a finished pod, its logs included. It does not wait
// for the runtime to forget the pod's runs: those that are left when Run returns are
// orphans to the next Supervisor.
func (s *Supervisor) Remove(_ context.Context, uid types.UID) error {
	w := s.worker(uid)
	if w == nil {
		return nil
	}
	w.mu.Lock()
	pod, finished := w.checkpoint.Pod, w.checkpoint.Finished
	w.mu.Unlock()
	if !finished {
		return fmt.Errorf("pod %s has not finished", formatPod(pod))
	}
	if err := s.runtime.RemoveLogs(pod); err != nil {
		return err
	}

	w.mu.Lock()
	defer w.mu.Unlock()
	if err := s.store.remove(uid); err != nil {
		return err
	}
	w.removed = true
	w.stopTimer()

	s.mu.Lock()
	delete(s.workers, uid)
	s.removing[uid] = make(chan struct{})
	s.mu.Unlock()
	runs := w.checkpoint.allRunIDs()
	s.background(func() { s.forgetRuns(uid, runs) })
	return nil
}

// allRunIDs includes every earlier run: a crash or an error may have left any with the runtime.
func (c *podCheckpoint) allRunIDs() []string {
	var ids []string
	for name, history := range c.Containers {
		if latest := cmp.Or(history.Next, history.Current); latest != nil {
			for attempt := range latest.Attempt + 1 {
				ids = append(ids, runID(c.Pod.UID, name, attempt))
			}
		}
	}
	return ids
}

// forgetRuns has the runtime drop a removed pod's runs, and tries until it has.
func (s *Supervisor) forgetRuns(uid types.UID, ids []string) {
	ctx, cancel := context.WithCancel(context.WithoutCancel(s.lifetime))
	defer cancel()
	defer context.AfterFunc(s.lifetime, func() { time.AfterFunc(forgetTimeout, cancel) })()
	for failures := 0; len(ids) > 0; {
		err := s.runtime.Forget(ctx, ids[0])
		if err == nil {
			ids = ids[1:]
			continue
		}
		if failures == 0 {
			s.log.Warn("the runtime still has records of a removed pod; retrying", "uid", uid, "error", err)
		}
		if !sleep(s.lifetime, retryDelay(initialRetryDelay, maxRetryDelay, failures)) {
			return
		}
		failures++
	}
	s.mu.Lock()
	defer s.mu.Unlock()
	close(s.removing[uid])
	delete(s.removing, uid)
}

// Check refuses what the runtime refuses, and stop signals that this host lacks.
func (s *Supervisor) Check(pod *v1.Pod) error {
	var refused podspec.Refusals
	for _, ctr := range PodContainers(pod) {
		refused.AddNodeLocal(ctr.stopSignal(0) == 0, ctr.Path.Child("lifecycle", "stopSignal"), "this signal is not supported")
	}
	return refused.Join(s.runtime.Check(pod))
}

// CheckEphemeral implements provider.EphemeralChecker.
func (s *Supervisor) CheckEphemeral(pod *v1.Pod, index int) error {
	return s.checkAdmitted(pod, PodContainers(pod)[len(pod.Spec.InitContainers)+len(pod.Spec.Containers)+index])
}

// checkAdmitted says why a container of an admitted pod must not start.
func (s *Supervisor) checkAdmitted(pod *v1.Pod, ctr PodContainer) error {
	return podspec.AfterAdmission(s.Check(withOnlyEphemeral(pod, ctr)))
}
