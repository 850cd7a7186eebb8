package supervisor

import (
	"crypto/sha256"
	"encoding/json"
	"slices"
	"strings"
	"time"

	appsv1 "k8s.io/api/apps/v1"
	v1 "k8s.io/api/core/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/types"
)

// A rollout takes down an old replica for each new one that is Ready. The kubelet needs
// about a second to report that, by when a program that crashes at once has done so.
// So a container with no probe waits as long, until its template has proved itself.
const (
	provingTime = time.Second
	// maxProvenTemplates is how many the node remembers, so that a workload which has
	// scaled to zero starts fast again.
	maxProvenTemplates = 1024
)

// templateHash identifies what one controller's containers of one revision have in common.
type templateHash [sha256.Size]byte

// templateOf is false for a container whose readiness moves no rollout, or rests on a probe.
func templateOf(pod *v1.Pod, ctr PodContainer, imageID string) (templateHash, bool) {
	owner := metav1.GetControllerOfNoCopy(pod)
	switch {
	case owner == nil, owner.Kind == "Job" && strings.HasPrefix(owner.APIVersion, "batch/"):
		return templateHash{}, false
	case ctr.role != roleMain && ctr.role != roleSidecar, ctr.ReadinessProbe != nil, ctr.StartupProbe != nil:
		return templateHash{}, false
	}
	// Not every controller labels its revisions, so the container itself counts too. Each
	// pod has its own name for the token's volume.
	container := *ctr.Container
	container.VolumeMounts = slices.Clone(container.VolumeMounts)
	for i := range container.VolumeMounts {
		container.VolumeMounts[i].Name = ""
	}
	data, err := json.Marshal(struct {
		Owner                   types.UID
		Hash, Revision, ImageID string
		Container               *v1.Container
	}{owner.UID, pod.Labels[appsv1.DefaultDeploymentUniqueLabelKey], pod.Labels[appsv1.ControllerRevisionHashLabelKey], imageID, &container})
	return sha256.Sum256(data), err == nil
}

// unproven reports whether a new run must last provingTime before it is ready.
func (s *Supervisor) unproven(pod *v1.Pod, ctr PodContainer, imageID string) bool {
	hash, rollsOut := templateOf(pod, ctr, imageID)
	if !rollsOut {
		return false
	}
	_, proven := s.provenTemplates.Get(hash)
	return !proven
}

// awaitsProof is true of a run that only time keeps from being ready.
func awaitsProof(ctr PodContainer, r *containerRun) bool {
	return ctr.ReadinessProbe == nil && !r.Ready
}

// recordProvenTemplates counts each run that has lasted as proof of its template, adopted runs included.
func (w *podWorker) recordProvenTemplates() {
	for _, ctr := range PodContainers(w.checkpoint.Pod) {
		current := w.checkpoint.current(ctr.Name)
		if !current.alive() || current.templateProven || current.Image != ctr.Image || w.checkpoint.age(current) < provingTime {
			continue
		}
		current.templateProven = true
		if hash, rollsOut := templateOf(w.checkpoint.Pod, ctr, current.ImageID); rollsOut {
			w.supervisor.provenTemplates.Add(hash, struct{}{})
		}
	}
}
