package static

import (
	"math"
	"regexp"
	"slices"
	"strings"

	v1 "k8s.io/api/core/v1"
	"k8s.io/apimachinery/pkg/util/sets"
	"k8s.io/apimachinery/pkg/util/validation/field"
	"k8s.io/utils/ptr"

	"github.com/vkubelet/vkubelet/provider/podspec"
)

// sysctlWord is one step of a sysctl's name, and so of a path below /proc/sys.
var sysctlWord = regexp.MustCompile(`^[a-z0-9]([a-z0-9_-]*[a-z0-9])?$`)

func (v *validator) podSecurity(path *field.Path) {
	security := v.pod.Spec.SecurityContext
	v.id(security.RunAsUser, path.Child("runAsUser"))
	v.id(security.RunAsGroup, path.Child("runAsGroup"))
	v.id(security.FSGroup, path.Child("fsGroup"))
	for i, group := range security.SupplementalGroups {
		v.id(&group, path.Child("supplementalGroups").Index(i))
	}
	oneOf(v, security.FSGroupChangePolicy, path.Child("fsGroupChangePolicy"), v1.FSGroupChangeAlways, v1.FSGroupChangeOnRootMismatch)
	oneOf(v, security.SupplementalGroupsPolicy, path.Child("supplementalGroupsPolicy"), v1.SupplementalGroupsPolicyMerge, v1.SupplementalGroupsPolicyStrict)
	v.seccomp(security.SeccompProfile, path.Child("seccompProfile"))
	v.appArmor(security.AppArmorProfile, path.Child("appArmorProfile"))
	v.appArmorAnnotations()

	names := sets.New[string]()
	for i, sysctl := range security.Sysctls {
		path := path.Child("sysctls").Index(i).Child("name")
		v.format(sysctl.Name, path, isSysctlName)
		v.unique(sysctl.Name, names, path)
	}
}

func isSysctlName(name string) []string {
	for word := range strings.SplitSeq(strings.ReplaceAll(name, "/", "."), ".") {
		if !sysctlWord.MatchString(word) {
			return []string{"must be words in lower case with dots or slashes between them"}
		}
	}
	return nil
}

func (v *validator) containerSecurity(c podspec.Container) {
	security, path := c.SecurityContext, c.Path.Child("securityContext")
	if security == nil {
		return
	}
	v.id(security.RunAsUser, path.Child("runAsUser"))
	v.id(security.RunAsGroup, path.Child("runAsGroup"))
	v.seccomp(security.SeccompProfile, path.Child("seccompProfile"))
	v.appArmor(security.AppArmorProfile, path.Child("appArmorProfile"))
	oneOf(v, security.ProcMount, path.Child("procMount"), v1.DefaultProcMount, v1.UnmaskedProcMount)
	v.forbid(ptr.Deref(security.ProcMount, "") == v1.UnmaskedProcMount && ptr.Deref(v.pod.Spec.HostUsers, true),
		path.Child("procMount"), "Unmasked needs hostUsers to be false")

	isAdmin := security.Capabilities != nil && slices.Contains(security.Capabilities.Add, "CAP_SYS_ADMIN")
	v.forbid(!ptr.Deref(security.AllowPrivilegeEscalation, true) && (isPrivileged(security) || isAdmin),
		path.Child("allowPrivilegeEscalation"), "may not be false with privileged or CAP_SYS_ADMIN")
}

func isPrivileged(security *v1.SecurityContext) bool {
	return security != nil && ptr.Deref(security.Privileged, false)
}

// id checks a user's or a group's, if it is set.
func (v *validator) id(id *int64, path *field.Path) {
	v.between(ptr.Deref(id, 0), 0, math.MaxInt32, path)
}

func (v *validator) seccomp(profile *v1.SeccompProfile, path *field.Path) {
	if profile != nil {
		oneOf(v, &profile.Type, path.Child("type"), v1.SeccompProfileTypeRuntimeDefault, v1.SeccompProfileTypeUnconfined, v1.SeccompProfileTypeLocalhost)
		v.localhostProfile(profile.Type == v1.SeccompProfileTypeLocalhost, profile.LocalhostProfile, path, staysInside)
	}
}

func (v *validator) appArmor(profile *v1.AppArmorProfile, path *field.Path) {
	if profile != nil {
		oneOf(v, &profile.Type, path.Child("type"), v1.AppArmorProfileTypeRuntimeDefault, v1.AppArmorProfileTypeUnconfined, v1.AppArmorProfileTypeLocalhost)
		v.localhostProfile(profile.Type == v1.AppArmorProfileTypeLocalhost, profile.LocalhostProfile, path, isAppArmorName)
	}
}

func (v *validator) localhostProfile(isLocalhost bool, name *string, path *field.Path, rule func(string) []string) {
	path = path.Child("localhostProfile")
	v.require(!isLocalhost || name != nil, path)
	if name != nil {
		v.forbid(!isLocalhost, path, "it is only for the type Localhost")
		v.format(*name, path, rule)
	}
}

func isAppArmorName(name string) []string {
	if name == "" || name != strings.TrimSpace(name) {
		return []string{"must not be empty, nor start or end with white space"}
	}
	return nil
}

// appArmorAnnotations refuses those with a mistake, which would leave a container without its profile.
func (v *validator) appArmorAnnotations() {
	names := sets.New[string]()
	for _, c := range podspec.Containers(v.pod) {
		names.Insert(c.Name)
	}
	for _, key := range sortedKeys(v.pod.Annotations) {
		container, isAppArmor := strings.CutPrefix(key, v1.DeprecatedAppArmorBetaContainerAnnotationKeyPrefix)
		if !isAppArmor {
			continue
		}
		path := field.NewPath("metadata", "annotations").Key(key)
		if !names.Has(container) {
			v.add(field.NotFound(path, container))
		}
		value := v.pod.Annotations[key]
		if name, isLocal := strings.CutPrefix(value, v1.DeprecatedAppArmorBetaProfileNamePrefix); isLocal {
			v.format(name, path, isAppArmorName)
		} else if value != "" {
			oneOf(v, &value, path, v1.DeprecatedAppArmorBetaProfileRuntimeDefault, v1.DeprecatedAppArmorBetaProfileNameUnconfined, "localhost/<name>")
		}
	}
}
