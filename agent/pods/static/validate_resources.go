package static

import (
	"strings"

	v1 "k8s.io/api/core/v1"
	"k8s.io/apimachinery/pkg/api/resource"
	"k8s.io/apimachinery/pkg/api/validate/content"
	"k8s.io/apimachinery/pkg/util/sets"
	"k8s.io/apimachinery/pkg/util/validation/field"
	resourcehelper "k8s.io/component-helpers/resource"

	"github.com/vkubelet/vkubelet/provider/podspec"
)

func (v *validator) containerResources(c podspec.Container) {
	v.resources(&c.Resources, c.Path.Child("resources"))
	resized := sets.New[string]()
	for i, policy := range c.ResizePolicy {
		path := c.Path.Child("resizePolicy").Index(i)
		oneOf(v, &policy.ResourceName, path.Child("resourceName"), v1.ResourceCPU, v1.ResourceMemory)
		v.unique(string(policy.ResourceName), resized, path.Child("resourceName"))
		oneOf(v, &policy.RestartPolicy, path.Child("restartPolicy"), v1.NotRequired, v1.RestartContainer)
	}
}

func (v *validator) podResources(spec *field.Path) {
	v.amounts(v.pod.Spec.Overhead, spec.Child("overhead"))
	whole := v.pod.Spec.Resources
	if whole == nil {
		return
	}
	path := spec.Child("resources")
	v.resources(whole, path)
	needed := resourcehelper.AggregateContainerRequests(v.pod, resourcehelper.PodResourcesOptions{})
	for _, name := range sortedKeys(whole.Requests) {
		path := path.Child("requests").Key(string(name))
		v.forbid(!resourcehelper.IsSupportedPodLevelResource(name), path, "only cpu, memory and huge pages can be set for a whole pod")
		v.forbid(exceeds(needed, whole.Requests, name), path, "may not be less than the containers' requests")
	}
	for i, c := range v.pod.Spec.Containers {
		for _, name := range sortedKeys(c.Resources.Limits) {
			v.forbid(exceeds(c.Resources.Limits, whole.Limits, name),
				spec.Child("containers").Index(i).Child("resources", "limits").Key(string(name)), "may not be more than the pod's limit")
		}
	}
}

func (v *validator) resources(r *v1.ResourceRequirements, path *field.Path) {
	v.amounts(r.Limits, path.Child("limits"))
	v.amounts(r.Requests, path.Child("requests"))
	_, hasCPU := r.Requests[v1.ResourceCPU]
	_, hasMemory := r.Requests[v1.ResourceMemory]
	for _, name := range sortedKeys(r.Requests) {
		path := path.Child("requests").Key(string(name))
		v.forbid(isHugePages(name) && !hasCPU && !hasMemory, path, "huge pages need cpu or memory beside them")
		v.forbid(exceeds(r.Requests, r.Limits, name), path, "may not be more than the limit")
		if limit, isLimited := r.Limits[name]; isHugePages(name) || isExtendedResource(name) {
			v.forbid(!isLimited || !limit.Equal(r.Requests[name]), path, "this resource needs a limit that equals its request")
		}
	}
}

func (v *validator) amounts(list v1.ResourceList, path *field.Path) {
	for _, name := range sortedKeys(list) {
		path := path.Key(string(name))
		amount := list[name]
		v.format(string(name), path, content.IsLabelKey)
		v.forbid(!isStandardResource(name) && !strings.Contains(string(name), "/"), path,
			"a resource is cpu, memory, ephemeral-storage or hugepages-<size>, or has a domain and a slash")
		v.notNegative(amount, path)
		v.forbid(isExtendedResource(name) && amount.MilliValue()%1000 != 0, path, "this resource comes in whole numbers")
	}
}

func (v *validator) notNegative(amount resource.Quantity, path *field.Path) {
	if amount.Sign() < 0 {
		v.add(field.Invalid(path, amount.String(), "must not be negative"))
	}
}

// exceeds reports whether bounds has the resource, and amounts has more of it.
func exceeds(amounts, bounds v1.ResourceList, name v1.ResourceName) bool {
	bound, isBounded := bounds[name]
	return isBounded && bound.Cmp(amounts[name]) < 0
}

func isStandardResource(name v1.ResourceName) bool {
	return name == v1.ResourceCPU || name == v1.ResourceMemory || name == v1.ResourceEphemeralStorage || isHugePages(name)
}

func isExtendedResource(name v1.ResourceName) bool {
	return strings.Contains(string(name), "/") && !strings.Contains(string(name), v1.ResourceDefaultNamespacePrefix)
}
