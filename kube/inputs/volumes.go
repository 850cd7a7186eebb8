package inputs

import (
	"iter"

	v1 "k8s.io/api/core/v1"
)

// VolumeClaims yields each volume that a container mounts, with its claim or else the zero Source.
func VolumeClaims(pod *v1.Pod) iter.Seq2[*v1.Volume, Source] {
	return func(yield func(*v1.Volume, Source) bool) {
		mounted := mountedVolumes(pod)
		for i := range pod.Spec.Volumes {
			volume := &pod.Spec.Volumes[i]
			if claim, _ := claimOf(pod, volume); mounted.Has(volume.Name) && !yield(volume, claim) {
				return
			}
		}
	}
}
