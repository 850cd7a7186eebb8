package static

import (
	"cmp"
	"strings"

	"github.com/distribution/reference"
	v1 "k8s.io/api/core/v1"
	"k8s.io/apimachinery/pkg/api/resource"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	resourcehelper "k8s.io/component-helpers/resource"

	"github.com/vkubelet/vkubelet/provider/podspec"
)

// setDefaults does what the API server does to a new pod, for the fields that a node can honour.
func setDefaults(pod *v1.Pod) {
	pod.Namespace = cmp.Or(pod.Namespace, metav1.NamespaceDefault)
	pod.Generation = 1

	spec := &pod.Spec
	setDefault(&spec.DNSPolicy, v1.DNSClusterFirst)
	setDefault(&spec.RestartPolicy, v1.RestartPolicyAlways)
	setDefault(&spec.SchedulerName, v1.DefaultSchedulerName)
	setDefault(&spec.SecurityContext, &v1.PodSecurityContext{})
	setDefault(&spec.EnableServiceLinks, new(v1.DefaultEnableServiceLinks))
	setDefault(&spec.TerminationGracePeriodSeconds, new(int64(v1.DefaultTerminationGracePeriodSeconds)))
	if *spec.TerminationGracePeriodSeconds < 0 {
		*spec.TerminationGracePeriodSeconds = 1
	}
	// Only these two classes are the same in every cluster.
	switch spec.PriorityClassName {
	case "system-cluster-critical":
		setDefault(&spec.Priority, new(int32(podspec.CriticalPriority)))
	case "system-node-critical":
		setDefault(&spec.Priority, new(int32(podspec.CriticalPriority+1000)))
	}

	for _, container := range podspec.Containers(pod) {
		defaultContainer(container.Container, spec.HostNetwork)
	}
	for i := range spec.Volumes {
		defaultVolume(&spec.Volumes[i].VolumeSource)
	}
	if spec.Resources != nil {
		defaultPodResources(pod)
	}
	roundUp(spec.Overhead)
}

func setDefault[T comparable](field *T, value T) { *field = cmp.Or(*field, value) }

func defaultContainer(c *v1.Container, hostNetwork bool) {
	setDefault(&c.ImagePullPolicy, defaultPullPolicy(c.Image))
	setDefault(&c.TerminationMessagePath, v1.TerminationMessagePathDefault)
	setDefault(&c.TerminationMessagePolicy, v1.TerminationMessageReadFile)
	for i := range c.Ports {
		port := &c.Ports[i]
		setDefault(&port.Protocol, v1.ProtocolTCP)
		if hostNetwork {
			setDefault(&port.HostPort, port.ContainerPort)
		}
	}
	for _, variable := range c.Env {
		if variable.ValueFrom != nil {
			defaultFieldRef(variable.ValueFrom.FieldRef)
			if ref := variable.ValueFrom.FileKeyRef; ref != nil {
				setDefault(&ref.Optional, new(false))
			}
		}
	}
	for name, limit := range c.Resources.Limits {
		defaultAmount(&c.Resources.Requests, name, limit)
	}
	roundUp(c.Resources.Requests)
	roundUp(c.Resources.Limits)

	defaultProbe(c.StartupProbe)
	defaultProbe(c.ReadinessProbe)
	defaultProbe(c.LivenessProbe)
	if c.Lifecycle != nil && c.Lifecycle.PostStart != nil {
		defaultHTTPGet(c.Lifecycle.PostStart.HTTPGet)
	}
	if c.Lifecycle != nil && c.Lifecycle.PreStop != nil {
		defaultHTTPGet(c.Lifecycle.PreStop.HTTPGet)
	}
}

// defaultPullPolicy is Always for the tag latest, which an image with neither tag nor digest has too.
func defaultPullPolicy(image string) v1.PullPolicy {
	if named, err := reference.ParseNormalizedNamed(image); err == nil {
		if tagged, ok := reference.TagNameOnly(named).(reference.Tagged); ok && tagged.Tag() == "latest" {
			return v1.PullAlways
		}
	}
	return v1.PullIfNotPresent
}

func defaultProbe(probe *v1.Probe) {
	if probe == nil {
		return
	}
	setDefault(&probe.TimeoutSeconds, 1)
	setDefault(&probe.PeriodSeconds, 10)
	setDefault(&probe.SuccessThreshold, 1)
	setDefault(&probe.FailureThreshold, 3)
	defaultHTTPGet(probe.HTTPGet)
	if probe.GRPC != nil {
		setDefault(&probe.GRPC.Service, new(""))
	}
}

func defaultHTTPGet(get *v1.HTTPGetAction) {
	if get != nil {
		setDefault(&get.Path, "/")
		setDefault(&get.Scheme, v1.URISchemeHTTP)
	}
}

func defaultFieldRef(selector *v1.ObjectFieldSelector) {
	if selector != nil {
		setDefault(&selector.APIVersion, "v1")
	}
}

func defaultVolume(source *v1.VolumeSource) {
	if *source == (v1.VolumeSource{}) {
		source.EmptyDir = &v1.EmptyDirVolumeSource{}
	}
	if source.HostPath != nil {
		setDefault(&source.HostPath.Type, new(v1.HostPathUnset))
	}
	if source.Image != nil {
		setDefault(&source.Image.PullPolicy, defaultPullPolicy(source.Image.Reference))
	}
	var items []v1.DownwardAPIVolumeFile
	if source.DownwardAPI != nil {
		setDefault(&source.DownwardAPI.DefaultMode, new(v1.DownwardAPIVolumeSourceDefaultMode))
		items = append(items, source.DownwardAPI.Items...)
	}
	if source.Projected != nil {
		setDefault(&source.Projected.DefaultMode, new(v1.ProjectedVolumeSourceDefaultMode))
		for _, part := range source.Projected.Sources {
			if part.DownwardAPI != nil {
				items = append(items, part.DownwardAPI.Items...)
			}
		}
	}
	for _, item := range items {
		defaultFieldRef(item.FieldRef)
	}
}

// defaultPodResources fills in the resources of a pod that sets some as a whole.
func defaultPodResources(pod *v1.Pod) {
	whole := pod.Spec.Resources
	if len(whole.Requests)+len(whole.Limits) == 0 {
		return
	}
	for name, limit := range resourcehelper.AggregateContainerLimits(pod, resourcehelper.PodResourcesOptions{}) {
		if _, isRequested := whole.Requests[name]; isHugePages(name) && !isRequested {
			defaultAmount(&whole.Limits, name, limit)
		}
	}
	if len(whole.Limits) > 0 {
		for name, request := range resourcehelper.AggregateContainerRequests(pod, resourcehelper.PodResourcesOptions{}) {
			if name == v1.ResourceCPU || name == v1.ResourceMemory {
				defaultAmount(&whole.Requests, name, request)
			}
		}
	}
	for name, limit := range whole.Limits {
		defaultAmount(&whole.Requests, name, limit)
	}
	roundUp(whole.Requests)
	roundUp(whole.Limits)
}

func isHugePages(name v1.ResourceName) bool {
	return strings.HasPrefix(string(name), v1.ResourceHugePagesPrefix)
}

func defaultAmount(list *v1.ResourceList, name v1.ResourceName, amount resource.Quantity) {
	if *list == nil {
		*list = v1.ResourceList{}
	}
	if _, isSet := (*list)[name]; !isSet {
		(*list)[name] = amount.DeepCopy()
	}
}

func roundUp(list v1.ResourceList) {
	for name, amount := range list {
		amount.RoundUp(resource.Milli)
		list[name] = amount
	}
}
