package plugin

import (
	"cmp"
	"slices"
	"strings"

	v1 "k8s.io/api/core/v1"
	"k8s.io/apimachinery/pkg/api/validate/content"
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

// lostInEnvFile is about the Slurm plugin's env file, which Apptainer reads as a shell script.
// It drops the shell's own variables and the CR of each CR LF, and fails on a name that a shell does not allow.
func lostInEnvFile(v v1.EnvVar) bool {
	return slices.Contains([]string{"HOME", "PWD", "UID", "EUID", "GID", "IFS", "OPTIND"}, v.Name) ||
		strings.Contains(v.Value, "\r\n") || len(content.IsCIdentifier(v.Name)) > 0
}

// inheritUser repeats the pod's user in each container, where alone the Kubernetes plugin reads it.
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
