package apptainer

import (
	"maps"
	"slices"
	"strings"

	v1 "k8s.io/api/core/v1"
	"k8s.io/apimachinery/pkg/util/validation/field"
	"k8s.io/utils/ptr"

	"github.com/vkubelet/vkubelet/provider/podspec"
	"github.com/vkubelet/vkubelet/provider/supervisor"
	"github.com/vkubelet/vkubelet/provider/supervisor/containerspec"
)

const noAppArmor = "a job cannot apply an AppArmor profile: use Unconfined, or none"

// Refuse adds the values that a container under Apptainer cannot honour. The table in podspec has
// the fields that it cannot honour at any value.
func Refuse(pod *v1.Pod, refused *podspec.Refusals) {
	shared := supervisor.PodSecurity(pod)
	refuseProfiles(shared.SeccompProfile, shared.AppArmorProfile, field.NewPath("spec", "securityContext"), refused)
	for _, key := range slices.Sorted(maps.Keys(pod.Annotations)) {
		profile := pod.Annotations[key]
		confines := profile != "" && profile != v1.DeprecatedAppArmorBetaProfileNameUnconfined
		refused.Add(confines && strings.HasPrefix(key, v1.DeprecatedAppArmorBetaContainerAnnotationKeyPrefix),
			field.NewPath("metadata", "annotations").Key(key), noAppArmor)
	}
	for _, container := range podspec.Containers(pod) {
		own := ptr.Deref(container.SecurityContext, v1.SecurityContext{})
		path := container.Path.Child("securityContext")
		refuseProfiles(own.SeccompProfile, own.AppArmorProfile, path, refused)
		for i, added := range ptr.Deref(own.Capabilities, v1.Capabilities{}).Add {
			refused.Add(!slices.Contains(containerspec.DefaultCapabilities(), containerspec.CapabilityName(string(added))),
				path.Child("capabilities", "add").Index(i), "a container in a job has at most the default capabilities")
		}
	}
}

func refuseProfiles(seccomp *v1.SeccompProfile, appArmor *v1.AppArmorProfile, path *field.Path, refused *podspec.Refusals) {
	refused.Add(seccomp != nil && seccomp.Type == v1.SeccompProfileTypeLocalhost, path.Child("seccompProfile"),
		"compute nodes have no seccomp profiles: use RuntimeDefault")
	refused.Add(appArmor != nil && appArmor.Type != v1.AppArmorProfileTypeUnconfined, path.Child("appArmorProfile"), noAppArmor)
}
