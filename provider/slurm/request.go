package slurm

import (
	"cmp"
	"errors"
	"fmt"
	"maps"
	"slices"
	"strings"
	"time"

	v1 "k8s.io/api/core/v1"
	"k8s.io/apimachinery/pkg/api/resource"
	"k8s.io/apimachinery/pkg/util/validation/field"
	resourcehelper "k8s.io/component-helpers/resource"
	"k8s.io/utils/ptr"

	"github.com/vkubelet/vkubelet/provider/podspec"
	"github.com/vkubelet/vkubelet/provider/slurm/batch"
)

// The annotations by which a pod chooses among what the settings allow.
const (
	annotationPrefix    = "slurm.virtual-kubelet.io/"
	annotationPartition = annotationPrefix + "partition"
	annotationAccount   = annotationPrefix + "account"
	annotationQOS       = annotationPrefix + "qos"
	annotationTimeLimit = annotationPrefix + "time-limit"
)

const resourceGPU v1.ResourceName = "nvidia.com/gpu"

// Slurm limits the memory of the job as a whole, so the job asks for more than its containers:
// for this program and the network's, and for Apptainer and its FUSE drivers in each container.
// Those take up to 28 MiB, and 300 bytes more for each file in a folder that the container has used.
const (
	jobOverheadMiB       = 64
	containerOverheadMiB = 64
)

// deadlineMargin keeps the job from stopping for its time limit just before the pod's deadline.
const deadlineMargin = time.Minute

// request returns what the pod asks of Slurm. Its error is a *provider.Rejection.
func (s *Settings) request(pod *v1.Pod, partitions batch.Partitions) (batch.Request, error) {
	var refusals podspec.Refusals
	request := s.choose(pod, &refusals)
	request.Name = pod.Namespace + "/" + pod.Name

	// Slurm has the words for a partition that it does not know.
	partition, _ := partitions.Find(request.Partition)
	switch {
	case request.TimeLimit > 0:
		// Slurm would keep such a job in the queue for ever. An operator who sets a maximum
		// may know of a QOS that lifts the partition's.
		refusals.AddNodeLocal(s.maxTimeLimit() == 0 && partition.MaxTime > 0 && request.TimeLimit > partition.MaxTime, annotationPath(annotationTimeLimit),
			fmt.Sprintf("the partition %s allows %s at most", partition.Name, batch.TimeLimit(partition.MaxTime)))
	case s.TimeLimit == 0:
		request.TimeLimit = cmp.Or(partition.DefaultTime, partition.MaxTime)
		// A job that asked for MaxTime would never start under a QOS that allows less.
		request.DefaultTimeLimit = partition.DefaultTime == 0
	case request.Partition != s.Partition:
		request.TimeLimit = shorter(time.Duration(s.TimeLimit), partition.MaxTime)
	default:
		request.TimeLimit = time.Duration(s.TimeLimit)
	}
	request.TimeLimit = batch.RoundUp(shorter(request.TimeLimit, timeToDeadline(pod, time.Now())))

	needs := effectiveResources(pod)
	request.CPUs = int(countOf(needs[v1.ResourceCPU], 1))
	request.GPUs = int(countOf(needs[resourceGPU], 1))
	if memory := countOf(needs[v1.ResourceMemory], 1<<20); memory > 0 {
		request.MemoryMiB = memory + jobOverheadMiB + containerOverheadMiB*concurrentContainers(pod)
	}
	return request, refusals.Err()
}

// leavesTimeLimit reports whether neither the operator nor the pod has chosen one.
func (s *Settings) leavesTimeLimit(pod *v1.Pod) bool {
	return s.TimeLimit == 0 && strings.TrimSpace(pod.Annotations[annotationTimeLimit]) == ""
}

// refuseRequest refuses what cannot become part of a job's request.
func (s *Settings) refuseRequest(pod *v1.Pod, refusals *podspec.Refusals) {
	s.choose(pod, refusals)
	for _, c := range podspec.Containers(pod) {
		refuseResources(c.Resources, c.Path.Child("resources"), refusals)
	}
	if pod.Spec.Resources != nil {
		refuseResources(*pod.Spec.Resources, field.NewPath("spec", "resources"), refusals)
	}
}

func refuseResources(resources v1.ResourceRequirements, path *field.Path, refusals *podspec.Refusals) {
	known := []v1.ResourceName{v1.ResourceCPU, v1.ResourceMemory, v1.ResourceEphemeralStorage, resourceGPU}
	// The API server admits the other resources only with a limit.
	for _, name := range slices.Sorted(maps.Keys(resources.Limits)) {
		quantity := resources.Limits[name]
		refusals.Add(!slices.Contains(known, name) && !quantity.IsZero(), path.Child("limits").Key(string(name)),
			"a Slurm job can be given only cpu, memory and "+string(resourceGPU))
	}
}

// choose applies the pod's annotations to the settings. The time limit is set only if the pod has chosen one.
func (s *Settings) choose(pod *v1.Pod, refusals *podspec.Refusals) batch.Request {
	request := batch.Request{Partition: s.Partition, Account: s.Account, QOS: s.QOS}
	for _, key := range slices.Sorted(maps.Keys(pod.Annotations)) {
		value := strings.TrimSpace(pod.Annotations[key])
		var err error
		switch {
		case !strings.HasPrefix(strings.ToLower(key), annotationPrefix):
		case !slices.Contains([]string{annotationPartition, annotationAccount, annotationQOS, annotationTimeLimit}, key):
			refusals.Add(true, annotationPath(key), "the annotations under this prefix are partition, account, qos and time-limit")
		case value == "":
			// A template leaves one empty to mean the default.
		case key == annotationPartition:
			request.Partition, err = chooseName(value, s.Partition, s.AllowedPartitions, "VKUBELET_SLURM_ALLOWED_PARTITIONS")
		case key == annotationAccount:
			request.Account, err = chooseName(value, s.Account, s.AllowedAccounts, "VKUBELET_SLURM_ALLOWED_ACCOUNTS")
		case key == annotationQOS:
			request.QOS, err = chooseName(value, s.QOS, s.AllowedQOS, "VKUBELET_SLURM_ALLOWED_QOS")
		default:
			request.TimeLimit, err = s.chooseTimeLimit(value)
		}
		if err != nil {
			refusals.AddNodeLocal(true, annotationPath(key), err.Error())
		}
	}
	return request
}

func annotationPath(key string) *field.Path { return field.NewPath("metadata", "annotations").Key(key) }

// chooseName returns the operator's spelling of the name, so that no text of the pod's reaches Slurm.
func chooseName(name, standard string, others []string, variable string) (string, error) {
	allowed := others
	if standard != "" && !slices.Contains(others, standard) {
		allowed = append([]string{standard}, others...)
	}
	i := slices.Index(allowed, name)
	if i < 0 {
		i = slices.IndexFunc(allowed, func(other string) bool { return strings.EqualFold(other, name) })
	}
	switch {
	case i >= 0:
		return allowed[i], nil
	case len(allowed) == 0:
		return "", errors.New("this node lets no pod choose, as " + variable + " is not set")
	}
	return "", fmt.Errorf("this node allows only %s, by %s", strings.Join(allowed, ", "), variable)
}

func (s *Settings) chooseTimeLimit(text string) (time.Duration, error) {
	var limit batch.TimeLimit
	if err := limit.UnmarshalText([]byte(text)); err != nil {
		return 0, err
	}
	if most := s.maxTimeLimit(); most > 0 && limit > most {
		return 0, fmt.Errorf("this node allows %s at most, by VKUBELET_SLURM_MAX_TIME_LIMIT", most)
	}
	return time.Duration(limit), nil
}

// maxTimeLimit is zero if the settings leave it to the partition.
func (s *Settings) maxTimeLimit() batch.TimeLimit {
	return cmp.Or(s.MaxTimeLimit, s.TimeLimit)
}

// shorter compares time limits, of which zero is none.
func shorter(a, b time.Duration) time.Duration {
	if a == 0 || b == 0 {
		return max(a, b)
	}
	return min(a, b)
}

// timeToDeadline is the time limit with which a job that starts now would still end by
// activeDeadlineSeconds, and gracefully. It is zero if the pod has no deadline within a year.
func timeToDeadline(pod *v1.Pod, now time.Time) time.Duration {
	const year = 365 * 24 * 60 * 60
	deadline := pod.Spec.ActiveDeadlineSeconds
	grace := ptr.Deref(pod.Spec.TerminationGracePeriodSeconds, v1.DefaultTerminationGracePeriodSeconds)
	if deadline == nil || *deadline > year || grace > year {
		return 0
	}
	left := time.Duration(*deadline) * time.Second
	if start := pod.Status.StartTime; start != nil {
		left -= max(now.Sub(start.Time), 0)
	}
	return max(left, 0) + time.Duration(max(grace, 0))*time.Second + deadlineMargin
}

// effectiveResources is the most that the pod's containers may use at one time. Slurm lets no
// job go past what it asked for, so a limit counts where there is one, and otherwise the request.
func effectiveResources(pod *v1.Pod) v1.ResourceList {
	spec := pod.Spec.DeepCopy()
	for _, containers := range [][]v1.Container{spec.InitContainers, spec.Containers} {
		for i := range containers {
			resources := &containers[i].Resources
			resources.Requests = overlay(resources.Requests, resources.Limits)
		}
	}
	needs := resourcehelper.PodRequests(&v1.Pod{Spec: *spec}, resourcehelper.PodResourcesOptions{SkipPodLevelResources: true, ExcludeOverhead: true})
	if whole := spec.Resources; whole != nil {
		for name, quantity := range whole.Requests {
			if quantity.Cmp(needs[name]) > 0 {
				needs[name] = quantity
			}
		}
		needs = overlay(needs, whole.Limits)
	}
	for name, overhead := range spec.Overhead {
		// The overhead alone would be less than Slurm's default.
		if quantity := needs[name]; !quantity.IsZero() {
			quantity.Add(overhead)
			needs[name] = quantity
		}
	}
	return needs
}

// overlay returns the requests with each limit in its request's place. A limit of zero is none.
func overlay(requests, limits v1.ResourceList) v1.ResourceList {
	merged := v1.ResourceList{}
	maps.Copy(merged, requests)
	for name, limit := range limits {
		if !limit.IsZero() {
			merged[name] = limit
		}
	}
	return merged
}

// countOf returns the whole units that a quantity needs. One too large for Slurm's
// counters, where it would wrap round, becomes one that no node has either.
func countOf(quantity resource.Quantity, unit int64) int64 {
	most := int64(1<<15 - 1)
	if unit > 1 {
		most = 1 << 30
	}
	if quantity.CmpInt64(most*unit) > 0 {
		return most
	}
	return (quantity.Value() + unit - 1) / unit
}

// concurrentContainers counts the containers that run side by side.
func concurrentContainers(pod *v1.Pod) int64 {
	count := int64(len(pod.Spec.Containers))
	for i := range pod.Spec.InitContainers {
		if podspec.IsSidecar(&pod.Spec.InitContainers[i]) {
			count++
		}
	}
	return count
}
