package plugin

import (
	v1 "k8s.io/api/core/v1"
	"k8s.io/apimachinery/pkg/util/intstr"
	"k8s.io/apimachinery/pkg/util/validation/field"
	"k8s.io/utils/ptr"

	"github.com/vkubelet/vkubelet/provider/podspec"
)

// fieldList gathers the paths of fields.
type fieldList []*field.Path

func (l *fieldList) add(set bool, parent *field.Path, name string) {
	if set {
		*l = append(*l, parent.Child(name))
	}
}

// ignored lists the fields that the plugin would drop without a word.
// For Portable, those are the ones that either known plugin would.
func (d Dialect) ignored(pod *v1.Pod) (list fieldList) {
	if d == Plain {
		return nil
	}
	spec, path := &pod.Spec, field.NewPath("spec")
	list.add(spec.HostNetwork && d.mayBe(Kubernetes), path, "hostNetwork")
	list.add(spec.HostPID, path, "hostPID")
	list.add(spec.HostIPC, path, "hostIPC")
	list.add(!ptr.Deref(spec.HostUsers, true), path, "hostUsers")
	list.add(ptr.Deref(spec.ShareProcessNamespace, false), path, "shareProcessNamespace")
	list.add(len(spec.HostAliases) > 0, path, "hostAliases")
	list.add(spec.DNSConfig != nil, path, "dnsConfig")
	list.add(spec.RuntimeClassName != nil, path, "runtimeClassName")
	for i := range spec.Volumes {
		list.add(spec.Volumes[i].HostPath != nil && d.mayBe(Kubernetes), path.Child("volumes").Index(i), "hostPath")
	}

	shared, path := ptr.Deref(spec.SecurityContext, v1.PodSecurityContext{}), path.Child("securityContext")
	list.add(shared.RunAsGroup != nil && d.mayBe(Slurm), path, "runAsGroup")
	// Under Slurm, the job's user owns every file already.
	list.add(shared.FSGroup != nil && d.mayBe(Kubernetes), path, "fsGroup")
	list.add(len(shared.SupplementalGroups) > 0, path, "supplementalGroups")
	list.add(len(shared.Sysctls) > 0, path, "sysctls")
	list.addProfiles(path, shared.SeccompProfile, shared.AppArmorProfile, shared.SELinuxOptions)

	for _, c := range submitted(pod) {
		list.addContainer(d, c, shared)
	}
	return list
}

func (l *fieldList) addContainer(d Dialect, c podspec.Container, shared v1.PodSecurityContext) {
	slurm, kubernetes := d.mayBe(Slurm), d.mayBe(Kubernetes)
	l.add(c.WorkingDir != "", c.Path, "workingDir")
	l.add(c.Stdin, c.Path, "stdin")
	l.add(c.TTY, c.Path, "tty")

	dropsProbe := func(p *v1.Probe) bool { return p != nil && (kubernetes || p.Exec == nil && !toNumberedPort(p.HTTPGet)) }
	l.add(dropsProbe(c.StartupProbe), c.Path, "startupProbe")
	l.add(dropsProbe(c.ReadinessProbe), c.Path, "readinessProbe")
	l.add(dropsProbe(c.LivenessProbe), c.Path, "livenessProbe")
	dropsHook := func(h *v1.LifecycleHandler) bool {
		return h != nil && (kubernetes || h.Exec == nil && !toNumberedPort(h.HTTPGet))
	}
	hooks := ptr.Deref(c.Lifecycle, v1.Lifecycle{})
	l.add(dropsHook(hooks.PostStart) || dropsHook(hooks.PreStop) || hooks.StopSignal != nil, c.Path, "lifecycle")

	// Apptainer has dropped every capability already, and its images are read-only.
	own, path := ptr.Deref(c.SecurityContext, v1.SecurityContext{}), c.Path.Child("securityContext")
	capabilities := ptr.Deref(own.Capabilities, v1.Capabilities{})
	l.add(len(capabilities.Add) > 0 || kubernetes && len(capabilities.Drop) > 0, path, "capabilities")
	l.add(kubernetes && ptr.Deref(own.ReadOnlyRootFilesystem, false), path, "readOnlyRootFilesystem")
	l.add(slurm && ptr.Deref(own.Privileged, false), path, "privileged")
	l.add(slurm && own.RunAsUser != nil && !ptr.Equal(own.RunAsUser, shared.RunAsUser), path, "runAsUser")
	l.add(slurm && own.RunAsGroup != nil, path, "runAsGroup")
	l.addProfiles(path, own.SeccompProfile, own.AppArmorProfile, own.SELinuxOptions)
}

// addProfiles lets RuntimeDefault pass: it leaves the choice to the backend, and restricted namespaces demand it.
func (l *fieldList) addProfiles(path *field.Path, seccomp *v1.SeccompProfile, appArmor *v1.AppArmorProfile, seLinux *v1.SELinuxOptions) {
	l.add(seccomp != nil && seccomp.Type == v1.SeccompProfileTypeLocalhost, path, "seccompProfile")
	l.add(appArmor != nil && appArmor.Type == v1.AppArmorProfileTypeLocalhost, path, "appArmorProfile")
	l.add(seLinux != nil, path, "seLinuxOptions")
}

func toNumberedPort(get *v1.HTTPGetAction) bool { return get != nil && get.Port.Type == intstr.Int }
