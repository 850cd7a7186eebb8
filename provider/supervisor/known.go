package supervisor

import "github.com/vkubelet/vkubelet/provider"

var _ provider.OfflineRunner = (*Supervisor)(nil)

// KnownPods implements provider.OfflineRunner. It leaves out the pods whose checkpoint is lost.
func (s *Supervisor) KnownPods() []provider.KnownPod {
	var known []provider.KnownPod
	for _, w := range s.allWorkers() {
		w.mu.Lock()
		if c := w.checkpoint; !w.removed {
			known = append(known, provider.KnownPod{Pod: c.Pod, Status: w.latestStatus(), Terminating: c.StopCalled || c.terminating() && !c.Finished})
		}
		w.mu.Unlock()
	}
	return known
}

// latestStatus goes by the checkpoint until the pod has taken a step.
func (w *podWorker) latestStatus() provider.Status {
	if w.lastStep.status != nil {
		return w.lastStep.status.Clone()
	}
	return newPlanner(w.planInput(), w.checkpoint.now()).podStatus()
}
