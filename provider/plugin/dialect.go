package plugin

import (
	"cmp"
	"fmt"
	"slices"
	"strings"

	v1 "k8s.io/api/core/v1"
	"k8s.io/apimachinery/pkg/api/validate/content"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/util/intstr"
	"k8s.io/apimachinery/pkg/util/validation/field"
	resourcehelper "k8s.io/component-helpers/resource"
	"k8s.io/utils/ptr"

	"github.com/vkubelet/vkubelet/provider/podspec"
)

// Dialect says which plugin the agent talks to. Plugins read the same pod differently.
type Dialect string

const (
	// Portable is a plugin that is not recognised. It may be one of interLink's behind a
	// proxy, so it gets files and values in a form that suits those too.
	Portable Dialect = ""
	// Slurm is interLink's Slurm plugin.
	Slurm Dialect = "slurm"
	// Kubernetes is interLink's Kubernetes plugin.
	Kubernetes Dialect = "kubernetes"
	// Plain is a plugin that takes values, mounts and resources as they are written.
	Plain Dialect = "plain"
)

const (
	setDialect = "set VKUBELET_PLUGIN_DIALECT to say which plugin this is"
	tokenDir   = "/var/run/secrets/kubernetes.io/serviceaccount"
)

// mayBe reports whether the plugin is, or may be, of the other dialect.
func (d Dialect) mayBe(other Dialect) bool { return d == other || d == Portable }

// withAdvice says how to avoid a refusal that is only a precaution.
func (d Dialect) withAdvice(why string) string {
	if d == Portable {
		return why + ": " + setDialect
	}
	return why
}

// protectValues ensures that a resolved container's variables and command arrive
// unchanged. Its refusals quote no value, as any may be a Secret's.
func (d Dialect) protectValues(c podspec.Container, refused *podspec.Refusals) {
	// The Kubernetes plugin's kubelet expands the text again, with the variables before it.
	defined := map[string]bool{}
	protect := func(text *string) (garbled bool) {
		if d == Kubernetes {
			*text = strings.ReplaceAll(*text, "$", "$$")
		}
		return d == Portable && *text != podspec.Expand(*text, func(name string) (string, bool) { return "", defined[name] })
	}
	why := d.withAdvice(" has a $ that interLink's Kubernetes plugin would expand again")
	for i := range c.Env {
		name := c.Env[i].Name
		refused.AddNodeLocal(protect(&c.Env[i].Value), c.Path.Child("env"), name+why)
		refused.AddNodeLocal(d == Slurm && lostInEnvFile(c.Env[i]), c.Path.Child("env"), "interLink's Slurm plugin would lose or alter "+name)
		defined[name] = true
	}
	for i := range c.Command {
		refused.AddNodeLocal(protect(&c.Command[i]), c.Path.Child("command").Index(i), "it"+why)
	}
	for i := range c.Args {
		refused.AddNodeLocal(protect(&c.Args[i]), c.Path.Child("args").Index(i), "it"+why)
	}
}

// lostInEnvFile reports whether a variable would not survive the Slurm plugin's env file. Apptainer reads that
// as a shell script, so it drops the shell's own variables and the CR of each CR LF, and fails on a name that a shell does not allow.
func lostInEnvFile(v v1.EnvVar) bool {
	return slices.Contains([]string{"HOME", "PWD", "UID", "EUID", "GID", "IFS", "OPTIND"}, v.Name) ||
		strings.Contains(v.Value, "\r\n") || len(content.IsCIdentifier(v.Name)) > 0
}

// inheritUser repeats the pod's user in each container, as the Kubernetes plugin reads it only there.
func inheritUser(pod *v1.Pod) {
	shared := ptr.Deref(pod.Spec.SecurityContext, v1.PodSecurityContext{})
	if shared.RunAsUser == nil && shared.RunAsGroup == nil && shared.RunAsNonRoot == nil {
		return
	}
	for _, c := range submitted(pod) {
		own := ptr.Deref(c.SecurityContext, v1.SecurityContext{})
		own.RunAsUser = cmp.Or(own.RunAsUser, shared.RunAsUser)
		own.RunAsGroup = cmp.Or(own.RunAsGroup, shared.RunAsGroup)
		own.RunAsNonRoot = cmp.Or(own.RunAsNonRoot, shared.RunAsNonRoot)
		c.SecurityContext = &own
	}
}

// coverTokenDir keeps the token of the Kubernetes plugin's cluster out of a pod that has none.
// The plugin drops automountServiceAccountToken, so only a mount in the token's place does that.
func coverTokenDir(pod *v1.Pod) {
	name, needed := derivedName("no-token"), false
	for _, c := range submitted(pod) {
		if !slices.ContainsFunc(c.VolumeMounts, func(m v1.VolumeMount) bool { return m.MountPath == tokenDir }) {
			c.VolumeMounts = append(c.VolumeMounts, v1.VolumeMount{Name: name, MountPath: tokenDir, ReadOnly: true})
			needed = true
		}
	}
	if needed {
		pod.Spec.Volumes = append(pod.Spec.Volumes, emptyDir(name))
	}
}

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

// fieldList gathers the paths of fields.
type fieldList []*field.Path

func (l *fieldList) add(set bool, parent *field.Path, name string) {
	if set {
		*l = append(*l, parent.Child(name))
	}
}

// ignored lists the fields that the plugin would silently ignore.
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
