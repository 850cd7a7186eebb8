package process

import (
	"cmp"
	"fmt"
	"path/filepath"
	"runtime"
	"slices"

	v1 "k8s.io/api/core/v1"
	"k8s.io/apimachinery/pkg/util/validation/field"
	"k8s.io/utils/ptr"

	"github.com/vkubelet/vkubelet/provider/podspec"
	"github.com/vkubelet/vkubelet/provider/supervisor"
	"github.com/vkubelet/vkubelet/provider/supervisor/hostpath"
)

// checker adds to the table's refusals those that depend on a value, a setting or the host.
type checker struct {
	podspec.Refusals
	runtime *hostRuntime
	pod     *v1.Pod
	// nested holds the links inside volumes that the containers so far keep while later ones run.
	nested map[string]ownedLink
}

type ownedLink struct {
	link
	container string
}

func (r *hostRuntime) Check(pod *v1.Pod) error {
	c := checker{Refusals: podspec.ProcessProvider().Refusals(pod), runtime: r, pod: pod, nested: map[string]ownedLink{}}
	spec := field.NewPath("spec")
	c.Add(pod.Spec.DNSPolicy == v1.DNSClusterFirstWithHostNet, spec.Child("dnsPolicy"), "host processes use the host's own names and resolver")
	c.checkPodSecurity(spec.Child("securityContext"))
	for i := range pod.Spec.Volumes {
		c.checkVolume(&pod.Spec.Volumes[i], spec.Child("volumes").Index(i))
	}
	for _, ctr := range supervisor.PodContainers(pod) {
		c.checkLinks(ctr)
		c.checkContainer(ctr)
		c.checkSecurity(ctr)
	}
	return c.Err()
}

func (c *checker) checkVolume(volume *v1.Volume, path *field.Path) {
	switch {
	case podspec.HasFiles(volume):
		tmpfs := filepath.Dir(c.runtime.layout.memory.path())
		c.AddNodeLocal(holdsSecrets(volume) && hasPrograms(volume) && forbidsPrograms(tmpfs) && !c.runtime.layout.hasOldLayout(c.pod.UID),
			path.Child(podspec.VolumeKind(volume)),
			"a mode makes a file executable, but this node keeps Secrets and tokens in "+tmpfs+", which is mounted noexec")
	case volume.HostPath != nil:
		if _, err := c.runtime.findHostPath(volume.HostPath); ignore(hostpath.ErrUnresolved, err) != nil {
			c.AddNodeLocal(true, path.Child("hostPath", "path"), err.Error())
		}
	}
}

// hasPrograms reports whether a Secret or projected volume may have an executable file.
func hasPrograms(volume *v1.Volume) bool {
	var modes []*int32
	add := func(items []v1.KeyToPath) {
		for _, item := range items {
			modes = append(modes, item.Mode)
		}
	}
	if secret := volume.Secret; secret != nil {
		modes = append(modes, secret.DefaultMode)
		add(secret.Items)
	} else {
		modes = append(modes, volume.Projected.DefaultMode)
		for _, source := range volume.Projected.Sources {
			add(ptr.Deref(source.Secret, v1.SecretProjection{}).Items)
			add(ptr.Deref(source.ConfigMap, v1.ConfigMapProjection{}).Items)
			for _, item := range ptr.Deref(source.DownwardAPI, v1.DownwardAPIProjection{}).Items {
				modes = append(modes, item.Mode)
			}
		}
	}
	return slices.ContainsFunc(modes, func(mode *int32) bool { return ptr.Deref(mode, 0)&0o111 != 0 })
}

// checkLinks refuses the mounts that links cannot stand in for, such as those of two
// containers that would need different links at one place of a volume at the same time.
func (c *checker) checkLinks(ctr supervisor.PodContainer) {
	// Where a subPathExpr leads is known only when the container starts.
	known := slices.DeleteFunc(slices.Clone(ctr.VolumeMounts), func(mount v1.VolumeMount) bool { return mount.SubPathExpr != "" })
	message := c.runtime.messageLink(supervisor.Container{Pod: c.pod, Spec: ctr.Container})
	nested, err := nestedLinks(append(c.runtime.volumeLinks(c.pod, ctr.VolumeMounts), message))
	if err := cmp.Or(err, checkReadOnly(c.runtime.volumeLinks(c.pod, known))); err != nil {
		c.Add(true, ctr.Path.Child("volumeMounts"), err.Error())
	}
	for place, own := range nested {
		if theirs, taken := c.nested[place]; taken {
			c.Add(theirs.source != own.source || theirs.subPath != own.subPath, ctr.Path.Child("volumeMounts"),
				fmt.Sprintf("%s lies in a shared volume, where container %s has something else", own.at, theirs.container))
		} else if !ctr.RunsToCompletionFirst() {
			c.nested[place] = ownedLink{own, ctr.Name}
		}
	}
}

func (c *checker) checkContainer(ctr supervisor.PodContainer) {
	// The previous release ran args as the command, and the containers of its pods must be able to restart.
	accepted := len(ctr.Args) > 0 && c.runtime.layout.hasOldLayout(c.pod.UID) &&
		!slices.ContainsFunc(c.pod.Spec.EphemeralContainers, func(e v1.EphemeralContainer) bool { return e.Name == ctr.Name })
	c.Add(len(ctr.Command) == 0 && !accepted, ctr.Path.Child("command"),
		"required, since the process provider runs a program of the host, and has no image's entrypoint to give args to")
	for i, port := range ctr.Ports {
		c.Add(port.HostPort != 0 && port.HostPort != port.ContainerPort, ctr.Path.Child("ports").Index(i).Child("hostPort"),
			"must equal containerPort, since host processes use the host's network")
	}
	for i, mount := range ctr.VolumeMounts {
		path := ctr.Path.Child("volumeMounts").Index(i)
		volume := podspec.Volume(c.pod, mount.Name)
		c.AddNodeLocal(mount.ReadOnly && (volume.EmptyDir != nil || volume.HostPath != nil) && !c.runtime.confined(), path.Child("readOnly"),
			"this node does not confine pods, so it cannot keep one from writing there")
		c.Add(mountPoint(mount.MountPath) == "/", path.Child("mountPath"), "must not be the root")
	}
}

func (c *checker) checkPodSecurity(path *field.Path) {
	security := supervisor.PodSecurity(c.pod)
	c.checkUser(security.RunAsUser, security.RunAsGroup, path)
	c.checkProfiles(security.SeccompProfile, security.AppArmorProfile, security.SELinuxOptions, path)
	if security.FSGroup != nil {
		c.checkID(c.runtime.agent.inGroup(*security.FSGroup), path.Child("fsGroup"))
	}
	for i, group := range security.SupplementalGroups {
		c.checkID(c.runtime.agent.inGroup(group), path.Child("supplementalGroups").Index(i))
	}
}

func (c *checker) checkSecurity(ctr supervisor.PodContainer) {
	own, path := ptr.Deref(ctr.SecurityContext, v1.SecurityContext{}), ctr.Path.Child("securityContext")
	c.checkUser(own.RunAsUser, own.RunAsGroup, path)
	c.checkProfiles(own.SeccompProfile, own.AppArmorProfile, own.SELinuxOptions, path)
	c.AddNodeLocal(!ptr.Deref(own.AllowPrivilegeEscalation, true) && runtime.GOOS != "linux",
		path.Child("allowPrivilegeEscalation"), "only Linux can forbid it")
	if own.Capabilities != nil {
		asRoot := ptr.Deref(supervisor.Security(c.pod, ctr.Container).RunAsUser, -1) == 0
		c.Add(len(own.Capabilities.Drop) > 0 && asRoot, path.Child("capabilities", "drop"), "a host process of root keeps them all")
	}
}

func (c *checker) checkProfiles(seccomp *v1.SeccompProfile, appArmor *v1.AppArmorProfile, seLinux *v1.SELinuxOptions, path *field.Path) {
	const notConfined = "the process provider cannot confine a host process in that way"
	c.Add(seccomp != nil && seccomp.Type != v1.SeccompProfileTypeUnconfined, path.Child("seccompProfile"), notConfined)
	c.Add(appArmor != nil && appArmor.Type != v1.AppArmorProfileTypeUnconfined, path.Child("appArmorProfile"), notConfined)
	c.Add(seLinux != nil && *seLinux != v1.SELinuxOptions{}, path.Child("seLinuxOptions"), notConfined)
}

func (c *checker) checkUser(uid, gid *int64, path *field.Path) {
	if uid != nil {
		c.checkID(*uid == int64(c.runtime.agent.uid), path.Child("runAsUser"))
	}
	if gid != nil {
		c.checkID(*gid == int64(c.runtime.agent.gid), path.Child("runAsGroup"))
	}
}

// checkID allows a user or group that the operator lets pods choose, or that an
// unprivileged agent has anyway.
func (c *checker) checkID(agentHasIt bool, path *field.Path) {
	if c.runtime.agent.isRoot() {
		c.AddNodeLocal(!c.runtime.settings.AllowRunAsUser, path,
			"each pod gets a user of its own, unless the node has VKUBELET_PROCESS_ALLOW_RUN_AS_USER=true")
	} else {
		c.AddNodeLocal(!agentHasIt, path, "the agent is not root, so pods have its user and groups")
	}
}
