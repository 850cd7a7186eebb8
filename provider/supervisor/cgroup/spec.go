package cgroup

import (
	"math"
	"slices"

	v1 "k8s.io/api/core/v1"
	"k8s.io/component-helpers/resource"
	"k8s.io/utils/ptr"

	"github.com/vkubelet/vkubelet/provider/podspec"
)

const (
	minShares = 2
	maxShares = 1 << 18
	// A quota is microseconds of CPU time in each period.
	period   = 100_000
	minQuota = 1000
	// maxPIDs is the most that any kernel has, and it refuses a higher limit.
	maxPIDs = 1 << 22

	// unlimited is greater than every limit, so that limits compare as numbers.
	unlimited = math.MaxInt64

	// The first process of a shared PID namespace gets these on top of the pod's limits.
	pauseMemory = 16 << 20
	pausePIDs   = 8
)

// limits are the settings of one group.
type limits struct {
	shares, quota, memory, pids int64
}

func sharesOf(millicores int64) int64 {
	return min(max(min(millicores, maxShares)*1024/1000, minShares), maxShares)
}

// weightOf puts v1's shares on v2's scale of 1 to 10000, as the kubelet does.
func weightOf(shares int64) int64 { return 1 + (shares-minShares)*9999/(maxShares-minShares) }

// sharesOfWeight returns the fewest shares that have this weight.
func sharesOfWeight(weight int64) int64 {
	return minShares + ((weight-1)*(maxShares-minShares)+9998)/9999
}

func quotaOf(millicores int64) int64 {
	// The kernel refuses a quota of 2^44 or more, which no machine could use up.
	if millicores <= 0 || millicores >= 1<<44/(period/1000) {
		return unlimited
	}
	return max(millicores*(period/1000), minQuota)
}

func orUnlimited(limit int64) int64 {
	if limit <= 0 {
		return unlimited
	}
	return limit
}

// saturatingAdd adds two amounts, either of which may be unlimited.
func saturatingAdd(a, b int64) int64 { return a + min(b, unlimited-a) }

// amountOf is in millicores for CPU, and else in bytes.
func amountOf(list v1.ResourceList, name v1.ResourceName) int64 {
	quantity := list[name]
	if name == v1.ResourceCPU {
		return quantity.MilliValue()
	}
	return quantity.Value()
}

// podLevel returns the resources that are set on the pod as a whole.
func podLevel(pod *v1.Pod) v1.ResourceRequirements {
	return ptr.Deref(pod.Spec.Resources, v1.ResourceRequirements{})
}

// podLimit is zero unless the pod itself, or each of its containers, has the limit.
func podLimit(pod *v1.Pod, name v1.ResourceName) int64 {
	open := func(c v1.Container) bool { return amountOf(c.Resources.Limits, name) == 0 }
	if amountOf(podLevel(pod).Limits, name) == 0 && slices.ContainsFunc(slices.Concat(pod.Spec.InitContainers, pod.Spec.Containers), open) {
		return 0
	}
	return amountOf(resource.PodLimits(pod, resource.PodResourcesOptions{}), name)
}

// PodMemoryLimit is in bytes, and zero unless the pod as a whole is limited.
func PodMemoryLimit(pod *v1.Pod) int64 { return podLimit(pod, v1.ResourceMemory) }

func hasPause(pod *v1.Pod) bool { return ptr.Deref(pod.Spec.ShareProcessNamespace, false) }

func podLimits(pod *v1.Pod, pids int64) limits {
	l := limits{
		shares: minShares,
		quota:  quotaOf(podLimit(pod, v1.ResourceCPU)),
		memory: orUnlimited(PodMemoryLimit(pod)),
		pids:   orUnlimited(pids),
	}
	if podspec.QOSClass(pod) != v1.PodQOSBestEffort {
		l.shares = sharesOf(amountOf(resource.PodRequests(pod, resource.PodResourcesOptions{}), v1.ResourceCPU))
	}
	if hasPause(pod) {
		l.memory = saturatingAdd(l.memory, pauseMemory)
		l.pids = saturatingAdd(l.pids, pausePIDs)
	}
	if l.pids > maxPIDs {
		l.pids = unlimited
	}
	return l
}

// ContainerLimit is a container's own, or else the one in its pod's spec.resources.
// It is in millicores for CPU, and else in bytes. Zero means none.
func ContainerLimit(pod *v1.Pod, own v1.ResourceRequirements, name v1.ResourceName) int64 {
	if limit := amountOf(own.Limits, name); limit > 0 {
		return limit
	}
	return amountOf(podLevel(pod).Limits, name)
}

func containerLimits(pod *v1.Pod, c *v1.Container) limits {
	limit := func(name v1.ResourceName) int64 { return ContainerLimit(pod, c.Resources, name) }
	request := limit(v1.ResourceCPU)
	if quantity, set := c.Resources.Requests[v1.ResourceCPU]; set {
		request = quantity.MilliValue()
	}
	return limits{
		shares: sharesOf(request),
		quota:  quotaOf(limit(v1.ResourceCPU)),
		memory: orUnlimited(limit(v1.ResourceMemory)),
		pids:   unlimited,
	}
}

const (
	guaranteedOOMScore = -997
	bestEffortOOMScore = 1000
)

// oomScore makes the kernel kill first the containers that asked for least.
func oomScore(pod *v1.Pod, c *v1.Container, capacity int64) int {
	class := podspec.QOSClass(pod)
	if class == v1.PodQOSGuaranteed || pod.Spec.PriorityClassName == "system-node-critical" {
		return guaranteedOOMScore
	}
	if class == v1.PodQOSBestEffort {
		return bestEffortOOMScore
	}
	requestOf := func(c *v1.Container) int64 { return amountOf(c.Resources.Requests, v1.ResourceMemory) }
	request := requestOf(c)
	// A sidecar must not be killed before the containers that it serves.
	if isSidecar(pod, c.Name) {
		least := int64(unlimited)
		for i := range pod.Spec.Containers {
			least = min(least, requestOf(&pod.Spec.Containers[i]))
		}
		request = max(request, least)
	}
	// What the pod requests beyond its containers is shared equally among them.
	claimed := amountOf(resource.AggregateContainerRequests(pod, resource.PodResourcesOptions{}), v1.ResourceMemory)
	if spare := amountOf(podLevel(pod).Requests, v1.ResourceMemory) - claimed; spare > 0 {
		request += spare / int64(len(pod.Spec.InitContainers)+len(pod.Spec.Containers))
	}
	score := int(1000 - 1000*min(request, capacity)/capacity)
	return min(max(score, 1000+guaranteedOOMScore), bestEffortOOMScore-1)
}

func isSidecar(pod *v1.Pod, name string) bool {
	return slices.ContainsFunc(pod.Spec.InitContainers, func(c v1.Container) bool {
		return c.Name == name && podspec.IsSidecar(&c)
	})
}
