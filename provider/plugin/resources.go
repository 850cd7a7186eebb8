package plugin

import (
	"cmp"
	"fmt"
	"slices"
	"strings"

	v1 "k8s.io/api/core/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	resourcehelper "k8s.io/component-helpers/resource"

	"github.com/vkubelet/vkubelet/provider/podspec"
)

const (
	slurmFlags = "slurm-job.vk.io/flags"
	mebibyte   = 1 << 20
	// defaultMemory is for a pod that names none. The plugin always passes --mem, so the
	// site's default cannot apply, and 0 would take all of a node.
	defaultMemory = 1024 * mebibyte
)

// sizeJob makes the Slurm plugin allocate what the pod needs. That plugin reads no request: it gives the
// whole job the highest limit of any one container, or else what an annotation says, or else 1 CPU and 1 MB.
// Other plugins ignore the annotation.
func (d Dialect) sizeJob(pod *v1.Pod) {
	flags := pod.Annotations[slurmFlags]
	if hasLimit(pod, v1.ResourceCPU) || !hasFlag(flags, "--cpus-per-task", "-c") {
		flags += fmt.Sprintf(" --cpus-per-task=%d", max(1, totalOf(pod, v1.ResourceCPU)))
	}
	if hasLimit(pod, v1.ResourceMemory) || !hasFlag(flags, "--mem") {
		flags += fmt.Sprintf(" --mem=%d", (cmp.Or(totalOf(pod, v1.ResourceMemory), defaultMemory)+mebibyte-1)/mebibyte)
	}
	metav1.SetMetaDataAnnotation(&pod.ObjectMeta, slurmFlags, strings.TrimSpace(flags))
	if d == Slurm {
		for _, c := range submitted(pod) {
			delete(c.Resources.Limits, v1.ResourceCPU)
			delete(c.Resources.Limits, v1.ResourceMemory)
		}
	}
}

func hasFlag(flags string, names ...string) bool {
	return slices.ContainsFunc(strings.Fields(flags), func(flag string) bool {
		name, _, _ := strings.Cut(flag, "=")
		return slices.Contains(names, name)
	})
}

func hasLimit(pod *v1.Pod, name v1.ResourceName) bool {
	return slices.ContainsFunc(submitted(pod), func(c podspec.Container) bool {
		limit := c.Resources.Limits[name]
		return !limit.IsZero()
	})
}

// totalOf is the pod's total, rounded up. A container with no limit counts with its request.
func totalOf(pod *v1.Pod, name v1.ResourceName) int64 {
	pod = pod.DeepCopy()
	for _, c := range submitted(pod) {
		if limit := c.Resources.Limits[name]; limit.IsZero() {
			c.Resources.Limits = c.Resources.Requests
		}
	}
	limit := resourcehelper.PodLimits(pod, resourcehelper.PodResourcesOptions{})[name]
	request := resourcehelper.PodRequests(pod, resourcehelper.PodResourcesOptions{})[name]
	return max(limit.Value(), request.Value())
}
