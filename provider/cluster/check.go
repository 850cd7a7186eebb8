package cluster

import (
	"slices"
	"strings"

	v1 "k8s.io/api/core/v1"
	"k8s.io/apimachinery/pkg/util/validation/field"
	"k8s.io/utils/ptr"

	"github.com/vkubelet/vkubelet/provider"
	"github.com/vkubelet/vkubelet/provider/podspec"
)

const noHostAccess = "access to the remote nodes is refused, unless the node has VKUBELET_REMOTE_ALLOW_HOST_ACCESS=true"

// checker adds to podspec's refusals those that depend on a value or a setting.
// What counts as host access follows the baseline Pod Security Standard.
type checker struct {
	podspec.Refusals
	allowHostAccess bool
}

// Check returns a *provider.Rejection for a pod that cannot run remotely as specified. It needs no remote cluster.
func (s *Settings) Check(pod *v1.Pod) error {
	c, spec := checker{podspec.ClusterProvider().Refusals(pod), s.AllowHostAccess}, field.NewPath("spec")
	c.Add(ptr.Deref(pod.Spec.SetHostnameAsFQDN, false) && pod.Spec.Subdomain != "", spec.Child("setHostnameAsFQDN"),
		"the name would be one of the remote cluster")
	c.checkAffinity(&pod.Spec, s.NodeSelector)
	c.hostAccess(pod.Spec.HostNetwork, spec.Child("hostNetwork"))
	c.hostAccess(pod.Spec.HostPID, spec.Child("hostPID"))
	c.hostAccess(pod.Spec.HostIPC, spec.Child("hostIPC"))
	if security := pod.Spec.SecurityContext; security != nil {
		c.checkConfinement(&v1.SecurityContext{
			SeccompProfile: security.SeccompProfile, AppArmorProfile: security.AppArmorProfile,
			SELinuxOptions: security.SELinuxOptions, WindowsOptions: security.WindowsOptions,
		}, spec.Child("securityContext"))
	}
	for i, volume := range pod.Spec.Volumes {
		path := spec.Child("volumes").Index(i)
		c.Add(volume.Name == hostsVolume, path.Child("name"), "the provider keeps this name for a volume of its own")
		c.hostAccess(volume.HostPath != nil, path.Child("hostPath"))
	}
	for _, m := range podspec.Containers(pod) {
		c.checkContainer(m.Container, m.Path)
	}
	return c.Err()
}

// Check implements provider.Provider.
func (c *cluster) Check(pod *v1.Pod) error { return c.settings.Check(pod) }

// CheckEphemeral implements provider.EphemeralChecker.
func (c *cluster) CheckEphemeral(pod *v1.Pod, index int) error {
	check := checker{podspec.ClusterProvider().EphemeralRefusals(pod, index), c.settings.AllowHostAccess}
	check.checkContainer(asContainer(&pod.Spec.EphemeralContainers[index]), field.NewPath("spec", "ephemeralContainers").Index(index))
	return check.Err()
}

func asContainer(ephemeral *v1.EphemeralContainer) *v1.Container {
	return (*v1.Container)(&ephemeral.EphemeralContainerCommon)
}

func (c *checker) hostAccess(asked bool, path *field.Path) {
	c.AddNodeLocal(asked && !c.allowHostAccess, path, noHostAccess)
}

func (c *checker) checkContainer(container *v1.Container, path *field.Path) {
	for i, port := range container.Ports {
		c.hostAccess(port.HostPort != 0, path.Child("ports").Index(i).Child("hostPort"))
	}
	c.checkProbe(container.StartupProbe, path.Child("startupProbe"))
	c.checkProbe(container.ReadinessProbe, path.Child("readinessProbe"))
	c.checkProbe(container.LivenessProbe, path.Child("livenessProbe"))
	if hooks := container.Lifecycle; hooks != nil {
		c.checkHook(hooks.PostStart, path.Child("lifecycle", "postStart"))
		c.checkHook(hooks.PreStop, path.Child("lifecycle", "preStop"))
	}
	if container.SecurityContext != nil {
		c.checkConfinement(container.SecurityContext, path.Child("securityContext"))
	}
}

func (c *checker) checkProbe(probe *v1.Probe, path *field.Path) {
	if probe != nil {
		c.checkHook(&v1.LifecycleHandler{HTTPGet: probe.HTTPGet, TCPSocket: probe.TCPSocket}, path)
	}
}

// checkHook counts a named host as host access, as the remote kubelet would call it from the node's own network.
func (c *checker) checkHook(hook *v1.LifecycleHandler, path *field.Path) {
	if hook != nil {
		c.hostAccess(hook.HTTPGet != nil && hook.HTTPGet.Host != "", path.Child("httpGet", "host"))
		c.hostAccess(hook.TCPSocket != nil && hook.TCPSocket.Host != "", path.Child("tcpSocket", "host"))
	}
}

func (c *checker) checkConfinement(security *v1.SecurityContext, path *field.Path) {
	c.hostAccess(ptr.Deref(security.Privileged, false), path.Child("privileged"))
	c.hostAccess(ptr.Deref(security.ProcMount, v1.DefaultProcMount) != v1.DefaultProcMount, path.Child("procMount"))
	c.hostAccess(security.WindowsOptions != nil && ptr.Deref(security.WindowsOptions.HostProcess, false), path.Child("windowsOptions", "hostProcess"))
	c.hostAccess(security.SeccompProfile != nil && security.SeccompProfile.Type == v1.SeccompProfileTypeUnconfined, path.Child("seccompProfile"))
	c.hostAccess(security.AppArmorProfile != nil && security.AppArmorProfile.Type == v1.AppArmorProfileTypeUnconfined, path.Child("appArmorProfile"))
	if label := security.SELinuxOptions; label != nil {
		confined := []string{"", "container_t", "container_init_t", "container_kvm_t", "container_engine_t"}
		c.hostAccess(label.User != "" || label.Role != "" || !slices.Contains(confined, label.Type), path.Child("seLinuxOptions"))
	}
	if security.Capabilities != nil {
		harmless := []v1.Capability{
			"AUDIT_WRITE", "CHOWN", "DAC_OVERRIDE", "FOWNER", "FSETID", "KILL", "MKNOD",
			"NET_BIND_SERVICE", "SETFCAP", "SETGID", "SETPCAP", "SETUID", "SYS_CHROOT",
		}
		for i, capability := range security.Capabilities.Add {
			c.hostAccess(!slices.Contains(harmless, capability), path.Child("capabilities", "add").Index(i))
		}
	}
}

// checkNothingDropped refuses a pod that asks for a feature which the remote cluster is too old
// for, or has turned off. Its API server drops such a field silently.
func checkNothingDropped(home, remote *v1.Pod) error {
	kept := recentFeatures(remote)
	dropped := slices.DeleteFunc(recentFeatures(home), func(feature string) bool { return slices.Contains(kept, feature) })
	if len(dropped) == 0 {
		return nil
	}
	return &provider.Rejection{Reason: provider.ReasonUnsupportedField, Local: true, Message: "the remote cluster does not support " + strings.Join(dropped, ", ")}
}

// recentFeatures names the pod's fields that not every supported remote cluster has. Containers
// are identified by name, because the remote cluster may inject others.
func recentFeatures(pod *v1.Pod) (fields []string) {
	note := func(used bool, field string) {
		if used {
			fields = append(fields, field)
		}
	}
	spec := &pod.Spec
	note(spec.HostnameOverride != nil, "spec.hostnameOverride")
	note(!ptr.Deref(spec.HostUsers, true), "spec.hostUsers")
	note(spec.Resources != nil && len(spec.Resources.Requests)+len(spec.Resources.Limits) > 0, "spec.resources")
	note(spec.SecurityContext != nil && ptr.Deref(spec.SecurityContext.SupplementalGroupsPolicy, "") == v1.SupplementalGroupsPolicyStrict,
		"spec.securityContext.supplementalGroupsPolicy")
	for _, volume := range spec.Volumes {
		note(volume.EmptyDir != nil && volume.EmptyDir.Mode != nil, "emptyDir.mode of volume "+volume.Name)
		note(volume.Image != nil, "the image volume "+volume.Name)
	}
	for _, c := range slices.Concat(spec.InitContainers, spec.Containers) {
		of := " of container " + c.Name
		note(c.RestartPolicy != nil, "restartPolicy"+of)
		note(slices.ContainsFunc(c.Env, func(variable v1.EnvVar) bool {
			return variable.ValueFrom != nil && variable.ValueFrom.FileKeyRef != nil
		}), "env.valueFrom.fileKeyRef"+of)
		note(len(c.RestartPolicyRules) > 0, "restartPolicyRules"+of)
		note(c.Lifecycle != nil && c.Lifecycle.StopSignal != nil, "lifecycle.stopSignal"+of)
		note(slices.ContainsFunc(c.VolumeMounts, func(mount v1.VolumeMount) bool {
			return ptr.Deref(mount.RecursiveReadOnly, "") == v1.RecursiveReadOnlyEnabled
		}), "volumeMounts.recursiveReadOnly"+of)
		note(slices.ContainsFunc(c.VolumeMounts, func(mount v1.VolumeMount) bool { return len(mount.BindMountOptions) > 0 }), "volumeMounts.bindMountOptions"+of)
		var gets []*v1.HTTPGetAction
		for _, probe := range []*v1.Probe{c.StartupProbe, c.ReadinessProbe, c.LivenessProbe} {
			handler := ptr.Deref(probe, v1.Probe{})
			note(handler.GRPC != nil && handler.GRPC.Mode != nil, "grpc.mode"+of)
			gets = append(gets, handler.HTTPGet)
		}
		if hooks := c.Lifecycle; hooks != nil {
			gets = append(gets, ptr.Deref(hooks.PostStart, v1.LifecycleHandler{}).HTTPGet, ptr.Deref(hooks.PreStop, v1.LifecycleHandler{}).HTTPGet)
		}
		note(slices.ContainsFunc(gets, func(get *v1.HTTPGetAction) bool { return get != nil && get.Protocol != nil }), "httpGet.protocol"+of)
	}
	return fields
}
