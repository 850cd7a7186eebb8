//go:build linux

package apptainer

import (
	"slices"
	"strings"

	v1 "k8s.io/api/core/v1"
	"k8s.io/utils/ptr"
)

const (
	gpuResource v1.ResourceName = "nvidia.com/gpu"
	// gpuLibraries is where Apptainer puts the driver's libraries.
	gpuLibraries = "/.singularity.d/libs"
)

func gpuCount(spec *v1.Container) int {
	limit := spec.Resources.Limits[gpuResource]
	return int(limit.Value())
}

// visibleDevices is the container's share of the job's CUDA_VISIBLE_DEVICES. Containers that
// run at the same time get different ones.
func visibleDevices(pod *v1.Pod, spec *v1.Container, ofJob string) string {
	first := 0
	for i, other := range slices.Concat(pod.Spec.InitContainers, pod.Spec.Containers) {
		if other.Name == spec.Name {
			break
		}
		if i >= len(pod.Spec.InitContainers) || ptr.Deref(other.RestartPolicy, "") == v1.ContainerRestartPolicyAlways {
			first += gpuCount(&other)
		}
	}
	devices := strings.Split(ofJob, ",")
	if first+gpuCount(spec) > len(devices) {
		return ofJob
	}
	return strings.Join(devices[first:first+gpuCount(spec)], ",")
}

// withGPULibraries puts the driver's libraries last in the library path, where the system's own would be.
func withGPULibraries(environ []string) []string {
	const variable = "LD_LIBRARY_PATH="
	i := slices.IndexFunc(environ, func(entry string) bool { return strings.HasPrefix(entry, variable) })
	switch {
	case i < 0:
		return append(environ, variable+gpuLibraries)
	case environ[i] == variable:
		environ[i] += gpuLibraries
	default:
		environ[i] += ":" + gpuLibraries
	}
	return environ
}
