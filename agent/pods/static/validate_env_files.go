package static

import (
	v1 "k8s.io/api/core/v1"
	"k8s.io/apimachinery/pkg/util/validation"
	"k8s.io/apimachinery/pkg/util/validation/field"

	"github.com/vkubelet/vkubelet/provider/podspec"
)

func (v *validator) fileKeyRef(selector *v1.FileKeySelector, path *field.Path) {
	if selector == nil {
		return
	}
	// The key is left out: in KEY=value by mistake, the value may be a password.
	if faults := validation.IsRelaxedEnvVarName(selector.Key); len(faults) > 0 {
		v.add(field.Invalid(path.Child("key"), field.OmitValueType{}, faults[0]))
	}
	v.require(selector.Path != "", path.Child("path"))
	v.format(selector.Path, path.Child("path"), hasNoBackstep)
	if podspec.Volume(v.pod, selector.VolumeName).EmptyDir == nil {
		v.add(field.Invalid(path.Child("volumeName"), selector.VolumeName, "must name an emptyDir of the pod"))
	}
}
