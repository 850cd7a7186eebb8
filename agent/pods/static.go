package pods

import (
	"context"
	"slices"
	"time"

	v1 "k8s.io/api/core/v1"
	"k8s.io/apimachinery/pkg/types"

	"github.com/vkubelet/vkubelet/kube"
	"github.com/vkubelet/vkubelet/kube/podsync"
	"github.com/vkubelet/vkubelet/provider"
	"github.com/vkubelet/vkubelet/provider/podspec"
)

// staticPods is the source of the pods that come from files. A pod whose file has changed or
// gone is deleted gracefully. As on the API server, its name stays taken until nothing is left
// of it, so its successor starts afterwards, and afresh even if it has the same UID.
type staticPods struct {
	memory
	c *Controller
	// mirrors is nil in a standalone controller.
	mirrors *podsync.Mirrors
	changed kube.Signal
}

// StaticPodsChanged has Options.StaticPods read again. It never blocks, and may be called at any time.
func (c *Controller) StaticPodsChanged() { c.static.changed.Notify() }

// SetStatus counts as written at once, because a static pod does not depend on its mirror pod.
func (s *staticPods) SetStatus(uid types.UID, status *v1.PodStatus, intermediate bool) {
	if pod := s.setStatus(uid, status); pod != nil {
		s.c.written(context.Background(), pod)
	}
	if s.mirrors != nil {
		s.mirrors.SetStatus(uid, status, intermediate)
	}
}

func (*staticPods) Flushed(types.UID) bool { return true }

func (s *staticPods) Delete(uid types.UID) {
	s.remove(uid)
	if p, found := s.c.newPodSync(uid); found {
		p.log().Info("removed a static pod whose file was changed or removed")
		s.c.gone(p.pod)
	}
}

func (s *staticPods) remove(uid types.UID) {
	s.drop(uid)
	if s.mirrors != nil {
		s.mirrors.Remove(uid)
	}
}

// adopt takes over the static pods that the provider holds, and adds the others. It runs while no
// worker does, and starts over each time, as another controller may have run since the last.
func (s *staticPods) adopt(listed []types.UID) {
	if s.c.opts.StaticPods == nil {
		return
	}
	for _, pod := range s.Pods() {
		s.remove(pod.UID)
		s.c.nodeOf(pod).ledger.Release(pod.UID)
		s.c.forget(pod.UID)
	}
	files := s.c.opts.StaticPods()
	for _, known := range provider.KnownPods(s.c.provider) {
		if i := indexOf(files, known.Pod.UID); i >= 0 {
			s.adoptKnown(files[i], known)
		} else if podspec.IsStatic(known.Pod) {
			s.adoptKnown(known.Pod, known)
		}
	}
	// The provider may hold a pod and have no record of it to give.
	for _, pod := range files {
		if slices.Contains(listed, pod.UID) {
			s.add(pod, true)
		}
	}
	s.follow(files)
}

// adoptKnown gives the pod the start time and the status of the provider's record.
func (s *staticPods) adoptKnown(spec *v1.Pod, known provider.KnownPod) {
	pod := *spec
	pod.DeletionTimestamp, pod.DeletionGracePeriodSeconds = nil, nil
	pod.Status = v1.PodStatus{Phase: v1.PodPending, QOSClass: spec.Status.QOSClass, StartTime: known.Pod.Status.StartTime}
	status := compose(&pod, &pod.Status, known.Status, time.Now())
	// A pod whose source calls it finished gets a Stop, which the next agent would take for a removed file.
	if !known.Status.Finished() {
		pod.Status = *status
	}
	if !s.add(&pod, true) {
		return
	}
	s.setStatus(pod.UID, status)
	if known.Status.Finished() {
		s.c.nodeOf(&pod).ledger.Release(pod.UID)
	}
	if wasDeleted(&pod, known, s.c.wallClock()) {
		s.beginDeletion(pod.UID)
	}
}

// wasDeleted reports whether an earlier controller began to stop the pod because its file
// was gone. If the file is back, the pod then starts afresh, which no other pod may.
func wasDeleted(pod *v1.Pod, known provider.KnownPod, now time.Time) bool {
	if until, limited := podspec.ActiveUntil(pod, &pod.Status); limited && !now.Before(until) {
		return false
	}
	// A pod that ends by itself is terminating too, until its sidecars and its sandbox have stopped.
	endsByItself := pod.Spec.RestartPolicy != v1.RestartPolicyAlways && !known.Status.Finished() && !anyRunning(known.Status.Containers)
	return known.Terminating && !endsByItself
}

// run follows the files until ctx ends.
func (s *staticPods) run(ctx context.Context) {
	for s.c.opts.StaticPods != nil {
		select {
		case <-ctx.Done():
			return
		case <-s.changed:
			s.follow(s.c.opts.StaticPods())
		}
	}
}

// follow deletes the pods that have no file, and adds those whose name is free.
func (s *staticPods) follow(files []*v1.Pod) {
	for _, pod := range s.Pods() {
		if pod.DeletionTimestamp == nil && indexOf(files, pod.UID) < 0 {
			s.beginDeletion(pod.UID)
		}
	}
	for _, pod := range files {
		if _, taken := s.Pod(pod.Namespace, pod.Name); !taken {
			s.add(pod, false)
		}
	}
}

// add reports whether the pod is new to the controller.
func (s *staticPods) add(pod *v1.Pod, inProvider bool) bool {
	return s.c.add(s, pod, inProvider, func() {
		s.put(pod)
		if s.mirrors != nil {
			s.mirrors.Add(pod)
		}
	})
}

func (s *staticPods) beginDeletion(uid types.UID) {
	p, found := s.c.newPodSync(uid)
	if !found {
		return
	}
	now := wholeSeconds(time.Now())
	deleted := func(pod *v1.Pod) *v1.Pod {
		marked := *pod
		marked.DeletionTimestamp = now
		return &marked
	}
	s.update(uid, deleted)
	if s.mirrors != nil {
		s.mirrors.MarkLeaving(uid)
	}
	p.node.ledger.MarkLeaving(uid)
	s.c.updated(nil, deleted(p.pod))
}

func indexOf(pods []*v1.Pod, uid types.UID) int {
	return slices.IndexFunc(pods, func(pod *v1.Pod) bool { return pod.UID == uid })
}
