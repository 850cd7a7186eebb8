package plugin

import (
	"regexp"
	"slices"

	v1 "k8s.io/api/core/v1"
	"k8s.io/apimachinery/pkg/api/resource"
	resourcehelper "k8s.io/component-helpers/resource"

	"github.com/vkubelet/vkubelet/provider/podcheck"
)

const (
	slurmFlags = "slurm-job.vk.io/flags"
	mebibyte   = 1 << 20
)

var (
	cpuFlag    = regexp.MustCompile(`(^|\s)(--cpus-per-task|-c)[=\s]`)
	memoryFlag = regexp.MustCompile(`(^|\s)--mem[=\s]`)
)

// sizeJob makes the Slurm plugin allocate what the pod needs. That plugin reads no
// request, and gives the whole job the highest limit of any one container, or else 1 CPU and 1 MB.
func sizeJob(pod *v1.Pod) {
	all := submitted(pod)
	for name, flag := range map[v1.ResourceName]*regexp.Regexp{v1.ResourceCPU: cpuFlag, v1.ResourceMemory: memoryFlag} {
		limitOf := func(c podcheck.Container) *resource.Quantity {
			return c.Resources.Limits.Name(name, resource.DecimalSI)
		}
		largest := func() podcheck.Container {
			return slices.MaxFunc(all, func(a, b podcheck.Container) int { return limitOf(a).Cmp(*limitOf(b)) })
		}
		if limitOf(largest()).IsZero() && flag.MatchString(pod.Annotations[slurmFlags]) {
			continue // a limit would override the author's flag
		}
		for _, c := range all {
			if request := c.Resources.Requests[name]; limitOf(c).IsZero() && !request.IsZero() {
				setLimit(c.Container, name, request)
			}
		}

		total := resourcehelper.PodLimits(pod, resourcehelper.PodResourcesOptions{})[name]
		if requested := resourcehelper.PodRequests(pod, resourcehelper.PodResourcesOptions{})[name]; requested.Cmp(total) > 0 {
			total = requested
		}
		// The plugin reads a fraction of a byte as no limit, and less than 1 MiB as all of a node.
		bytes, whole := total.AsInt64()
		unreadable := name == v1.ResourceMemory && !total.IsZero() && (!whole || bytes < mebibyte)
		if c := largest(); unreadable || total.Cmp(*limitOf(c)) > 0 {
			setLimit(c.Container, name, total)
		}
	}
}

// setLimit rounds memory up, as the plugin rounds it down.
func setLimit(c *v1.Container, name v1.ResourceName, amount resource.Quantity) {
	if name == v1.ResourceMemory {
		amount = *resource.NewQuantity((amount.Value()+mebibyte-1)/mebibyte*mebibyte, resource.BinarySI)
	}
	if c.Resources.Limits == nil {
		c.Resources.Limits = v1.ResourceList{}
	}
	c.Resources.Limits[name] = amount
}
