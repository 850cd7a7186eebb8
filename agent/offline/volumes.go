package offline

import (
	"fmt"

	v1 "k8s.io/api/core/v1"

	"github.com/vkubelet/vkubelet/kube/inputs"
)

// CheckVolumes returns the first error that check has for a volume which the pod mounts.
// It gives check the last known PersistentVolume of a claim, and nil for any other volume.
func (s *Store) CheckVolumes(pod *v1.Pod, check func(*v1.Volume, *v1.PersistentVolume) error) error {
	for volume, claim := range inputs.VolumeClaims(pod) {
		var binding inputs.Binding
		if claim != (inputs.Source{}) {
			var err error
			if binding, err = s.disk.Binding(claim); err != nil {
				return fmt.Errorf("it needs %s, but %w", claim, err)
			}
		}
		if err := check(volume, binding.Volume); err != nil {
			return err
		}
	}
	return nil
}
