package providertest

import (
	"cmp"

	v1 "k8s.io/api/core/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/util/uuid"

	"github.com/vkubelet/vkubelet/provider"
)

// Shell returns a container that runs a script with `sh -c`.
func Shell(name, image, script string) v1.Container {
	return v1.Container{Name: name, Image: image, Command: []string{"sh", "-c", script}}
}

// NewPod returns a pod for Agent.Add or Agent.Start.
func NewPod(name string, policy v1.RestartPolicy, containers ...v1.Container) *v1.Pod {
	return &v1.Pod{
		ObjectMeta: metav1.ObjectMeta{Name: name},
		Spec:       v1.PodSpec{RestartPolicy: policy, Containers: containers},
	}
}

// withDefaults returns the pod as a provider gets it: created, bound and admitted.
func withDefaults(pod *v1.Pod, host provider.Host) *v1.Pod {
	pod = pod.DeepCopy()
	now := metav1.Now().Rfc3339Copy()
	pod.UID = cmp.Or(pod.UID, uuid.NewUUID())
	pod.Namespace = cmp.Or(pod.Namespace, metav1.NamespaceDefault)
	pod.Generation, pod.CreationTimestamp = 1, now

	spec := &pod.Spec
	spec.NodeName = host.NodeName
	spec.RestartPolicy = cmp.Or(spec.RestartPolicy, v1.RestartPolicyAlways)
	spec.DNSPolicy = cmp.Or(spec.DNSPolicy, v1.DNSClusterFirst)
	spec.SchedulerName = cmp.Or(spec.SchedulerName, v1.DefaultSchedulerName)
	spec.ServiceAccountName = cmp.Or(spec.ServiceAccountName, "default")
	spec.SecurityContext = cmp.Or(spec.SecurityContext, &v1.PodSecurityContext{})
	spec.EnableServiceLinks = cmp.Or(spec.EnableServiceLinks, new(v1.DefaultEnableServiceLinks))
	spec.TerminationGracePeriodSeconds = cmp.Or(spec.TerminationGracePeriodSeconds, new(int64(v1.DefaultTerminationGracePeriodSeconds)))
	for _, containers := range [][]v1.Container{spec.InitContainers, spec.Containers} {
		for i := range containers {
			defaultContainer(&containers[i])
		}
	}

	status := &pod.Status
	status.Phase = cmp.Or(status.Phase, v1.PodPending)
	status.StartTime = cmp.Or(status.StartTime, &now)
	status.HostIP = host.NodeIPs()[0]
	status.HostIPs = []v1.HostIP{{IP: status.HostIP}}
	return pod
}

func defaultContainer(c *v1.Container) {
	c.ImagePullPolicy = cmp.Or(c.ImagePullPolicy, v1.PullIfNotPresent)
	c.TerminationMessagePath = cmp.Or(c.TerminationMessagePath, v1.TerminationMessagePathDefault)
	c.TerminationMessagePolicy = cmp.Or(c.TerminationMessagePolicy, v1.TerminationMessageReadFile)
	for i := range c.Ports {
		c.Ports[i].Protocol = cmp.Or(c.Ports[i].Protocol, v1.ProtocolTCP)
	}
	for _, probe := range []*v1.Probe{c.StartupProbe, c.ReadinessProbe, c.LivenessProbe} {
		if probe == nil {
			continue
		}
		probe.TimeoutSeconds, probe.PeriodSeconds = cmp.Or(probe.TimeoutSeconds, 1), cmp.Or(probe.PeriodSeconds, 10)
		probe.SuccessThreshold, probe.FailureThreshold = cmp.Or(probe.SuccessThreshold, 1), cmp.Or(probe.FailureThreshold, 3)
		defaultHTTP(probe.HTTPGet)
	}
	if c.Lifecycle != nil {
		for _, hook := range []*v1.LifecycleHandler{c.Lifecycle.PostStart, c.Lifecycle.PreStop} {
			if hook != nil {
				defaultHTTP(hook.HTTPGet)
			}
		}
	}
}

func defaultHTTP(get *v1.HTTPGetAction) {
	if get != nil {
		get.Path, get.Scheme = cmp.Or(get.Path, "/"), cmp.Or(get.Scheme, v1.URISchemeHTTP)
	}
}
