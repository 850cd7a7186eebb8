package static

import (
	"reflect"
	"slices"
	"strings"

	v1 "k8s.io/api/core/v1"
	"k8s.io/apimachinery/pkg/api/resource"
	"k8s.io/apimachinery/pkg/api/validate/content"
	"k8s.io/apimachinery/pkg/util/sets"
	"k8s.io/apimachinery/pkg/util/validation"
	"k8s.io/apimachinery/pkg/util/validation/field"
	"k8s.io/utils/ptr"

	"github.com/vkubelet/vkubelet/provider/podspec"
)

func (v *validator) volumes(path *field.Path) {
	for i, volume := range v.pod.Spec.Volumes {
		path := path.Index(i)
		v.format(volume.Name, path.Child("name"), validation.IsDNS1123Label)
		v.unique(volume.Name, v.volumeNames, path.Child("name"))
		var isSet []bool
		for _, source := range reflect.ValueOf(volume.VolumeSource).Fields() {
			isSet = append(isSet, !source.IsNil())
		}
		v.exactlyOne(path, "the kinds of volume", isSet...)

		switch {
		case volume.EmptyDir != nil && volume.EmptyDir.SizeLimit != nil:
			v.notNegative(*volume.EmptyDir.SizeLimit, path.Child("emptyDir", "sizeLimit"))
		case volume.HostPath != nil:
			v.hostPath(volume.HostPath, path.Child("hostPath"))
		case volume.DownwardAPI != nil:
			v.mode(volume.DownwardAPI.DefaultMode, path.Child("downwardAPI", "defaultMode"))
			v.downwardFiles(volume.DownwardAPI.Items, path.Child("downwardAPI", "items"))
		case volume.Image != nil:
			v.require(volume.Image.Reference != "", path.Child("image", "reference"))
			oneOf(v, &volume.Image.PullPolicy, path.Child("image", "pullPolicy"), v1.PullAlways, v1.PullIfNotPresent, v1.PullNever)
		case volume.Projected != nil:
			v.projected(volume.Projected, path.Child("projected"))
		}
	}
}

func (v *validator) hostPath(source *v1.HostPathVolumeSource, path *field.Path) {
	v.require(source.Path != "", path.Child("path"))
	v.format(source.Path, path.Child("path"), hasNoBackstep)
	oneOf(v, source.Type, path.Child("type"), v1.HostPathUnset, v1.HostPathDirectoryOrCreate, v1.HostPathDirectory,
		v1.HostPathFileOrCreate, v1.HostPathFile, v1.HostPathSocket, v1.HostPathCharDev, v1.HostPathBlockDev)
}

func (v *validator) mode(mode *int32, path *field.Path) {
	if value := ptr.Deref(mode, 0); value < 0 || value > 0o777 {
		v.add(field.Invalid(path, value, "must be between 0 and 0777 in octal, which is 511"))
	}
}

func (v *validator) projected(source *v1.ProjectedVolumeSource, path *field.Path) {
	v.mode(source.DefaultMode, path.Child("defaultMode"))
	files := sets.New[string]()
	for i, part := range source.Sources {
		if part.DownwardAPI == nil {
			continue
		}
		path := path.Child("sources").Index(i).Child("downwardAPI", "items")
		v.downwardFiles(part.DownwardAPI.Items, path)
		for j, item := range part.DownwardAPI.Items {
			v.unique(item.Path, files, path.Index(j).Child("path"))
		}
	}
}

func (v *validator) downwardFiles(items []v1.DownwardAPIVolumeFile, path *field.Path) {
	for i, item := range items {
		path := path.Index(i)
		v.require(item.Path != "", path.Child("path"))
		v.format(item.Path, path.Child("path"), isVolumeFile)
		v.mode(item.Mode, path.Child("mode"))
		v.exactlyOne(path, "fieldRef and resourceFieldRef", item.FieldRef != nil, item.ResourceFieldRef != nil)
		v.fieldRef(item.FieldRef, path.Child("fieldRef"), "metadata.labels", "metadata.annotations")
		v.resourceFieldRef(item.ResourceFieldRef, path.Child("resourceFieldRef"))
		v.require(item.ResourceFieldRef == nil || item.ResourceFieldRef.ContainerName != "", path.Child("resourceFieldRef", "containerName"))
	}
}

// isVolumeFile keeps a file away from ..data and the other names by which its volume is updated.
func isVolumeFile(path string) []string {
	if strings.HasPrefix(path, "..") {
		return []string{"must not start with '..'"}
	}
	return staysInside(path)
}

// fieldRef takes the fields that are allowed in this place, beside those that are in any.
func (v *validator) fieldRef(selector *v1.ObjectFieldSelector, path *field.Path, allowedHere ...string) {
	if selector == nil {
		return
	}
	oneOf(v, &selector.APIVersion, path.Child("apiVersion"), "v1")
	path = path.Child("fieldPath")
	subscripted, isClosed := strings.CutSuffix(selector.FieldPath, "']")
	switch name, key, _ := strings.Cut(subscripted, "['"); {
	case isClosed && name == "metadata.labels":
		v.format(key, path, content.IsLabelKey)
	case isClosed && name == "metadata.annotations":
		v.format(strings.ToLower(key), path, content.IsLabelKey)
	default:
		oneOf(v, &selector.FieldPath, path, append(allowedHere, "metadata.name", "metadata.namespace", "metadata.uid")...)
	}
}

func (v *validator) resourceFieldRef(selector *v1.ResourceFieldSelector, path *field.Path) {
	if selector == nil {
		return
	}
	list, name, _ := strings.Cut(selector.Resource, ".")
	if list != "limits" && list != "requests" || !isStandardResource(v1.ResourceName(name)) {
		v.add(field.Invalid(path.Child("resource"), selector.Resource,
			"must be limits or requests, a dot, and cpu, memory, ephemeral-storage or hugepages-<size>"))
	}
	units := []string{"1", "1k", "1M", "1G", "1T", "1P", "1E", "1Ki", "1Mi", "1Gi", "1Ti", "1Pi", "1Ei"}
	if v1.ResourceName(name) == v1.ResourceCPU {
		units = []string{"1", "1m"}
	}
	isUnit := func(unit string) bool { return selector.Divisor.Equal(resource.MustParse(unit)) }
	if !selector.Divisor.IsZero() && !slices.ContainsFunc(units, isUnit) {
		v.add(field.NotSupported(path.Child("divisor"), selector.Divisor.String(), units))
	}
}

func (v *validator) mounts(c podspec.Container) {
	mountPaths := sets.New[string]()
	for i, mount := range c.VolumeMounts {
		path := c.Path.Child("volumeMounts").Index(i)
		if !v.volumeNames.Has(mount.Name) {
			v.add(field.NotFound(path.Child("name"), mount.Name))
		}
		v.require(mount.MountPath != "", path.Child("mountPath"))
		v.unique(mount.MountPath, mountPaths, path.Child("mountPath"))
		v.format(mount.SubPath, path.Child("subPath"), staysInside)
		v.format(mount.SubPathExpr, path.Child("subPathExpr"), staysInside)
		v.forbid(mount.SubPath != "" && mount.SubPathExpr != "", path.Child("subPathExpr"), "may not be set with subPath")

		propagation := ptr.Deref(mount.MountPropagation, v1.MountPropagationNone)
		oneOf(v, &propagation, path.Child("mountPropagation"), v1.MountPropagationNone, v1.MountPropagationHostToContainer, v1.MountPropagationBidirectional)
		v.forbid(propagation == v1.MountPropagationBidirectional && !isPrivileged(c.SecurityContext),
			path.Child("mountPropagation"), "Bidirectional is only for a privileged container")

		recursive := ptr.Deref(mount.RecursiveReadOnly, v1.RecursiveReadOnlyDisabled)
		oneOf(v, &recursive, path.Child("recursiveReadOnly"), v1.RecursiveReadOnlyDisabled, v1.RecursiveReadOnlyIfPossible, v1.RecursiveReadOnlyEnabled)
		v.forbid(recursive != v1.RecursiveReadOnlyDisabled && (!mount.ReadOnly || propagation != v1.MountPropagationNone),
			path.Child("recursiveReadOnly"), "it needs readOnly, and no mountPropagation")
	}
}
