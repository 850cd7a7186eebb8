//go:build linux

package container

import (
	"fmt"

	v1 "k8s.io/api/core/v1"

	"github.com/vkubelet/vkubelet/provider/container/csi"
)

// CheckVolumeOffline implements provider.VolumeChecker.
func (*Settings) CheckVolumeOffline(stateDir string, pod *v1.Pod, volume *v1.Volume, bound *v1.PersistentVolume) error {
	if volume.CSI == nil && (bound == nil || bound.Spec.CSI == nil) {
		return nil
	}
	if err := csi.CheckOffline(stateDir, csi.Request{Pod: pod, Volume: volume, Bound: bound}); err != nil {
		return fmt.Errorf("its CSI volume would not be mounted: %w", err)
	}
	return nil
}
