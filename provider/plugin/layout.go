package plugin

import (
	"cmp"
	"path"
	"slices"
	"strconv"
	"strings"
	"unicode"

	v1 "k8s.io/api/core/v1"
	"k8s.io/apimachinery/pkg/util/sets"
	"k8s.io/apimachinery/pkg/util/validation"
	"k8s.io/apimachinery/pkg/util/validation/field"
	"k8s.io/utils/ptr"

	"github.com/vkubelet/vkubelet/provider"
	"github.com/vkubelet/vkubelet/provider/podspec"
)

// volumeLayout rewrites a pod's volumes and mounts for interLink's plugins.
//
// The Slurm plugin binds each key of an object below the mount's path, or with a subPath
// on that path itself, and reads neither items nor the subPath. The Kubernetes plugin drops
// projected volumes, and fails on an object that two containers list. So each mount
// gets objects of its own, which hold only what it shows.
type volumeLayout struct {
	dialect Dialect
	pod     *v1.Pod
	// volumes are the ones that are sent.
	volumes []v1.Volume
	// objects holds the names that ConfigMaps and Secrets have kept.
	objects sets.Set[string]
}

func newVolumeLayout(d Dialect, pod *v1.Pod) *volumeLayout {
	kept := slices.DeleteFunc(slices.Clone(pod.Spec.Volumes), func(v v1.Volume) bool { return podspec.HasFiles(&v) })
	return &volumeLayout{dialect: d, pod: pod, volumes: kept, objects: sets.New[string]()}
}

// mountPart is the files of one object, with its keys as their paths.
type mountPart struct {
	// at is the part's place below the mount's path, and subPath what is mounted there.
	at, subPath string
	files       []provider.File
	items       []v1.KeyToPath
}

// apply rewrites the pod, and adds each container's objects to its entry in out.
func (l *volumeLayout) apply(content map[string][]provider.File, out []containerFiles, refused *podspec.Refusals) {
	all := submitted(l.pod)
	mounts := make([][]v1.VolumeMount, len(all))
	for i, c := range all {
		for n, mount := range c.VolumeMounts {
			at := c.Path.Child("volumeMounts").Index(n)
			var made []v1.VolumeMount
			switch source := podspec.Volume(l.pod, mount.Name); {
			case podspec.HasFiles(source):
				made = l.mountFiles(&out[i], source, mount, content[source.Name])
			case l.dialect == Kubernetes, l.dialect == Portable && source.HostPath != nil && mount.SubPath == "":
				made = append(made, mount)
			case source.HostPath != nil:
				made = append(made, l.mountHostPath(source, mount, at, refused))
			default:
				made = append(made, l.mountEmptyDir(source, mount, at, refused))
			}
			unsafe := slices.ContainsFunc(made, func(m v1.VolumeMount) bool { return needsQuotes(m.MountPath) })
			l.refusePath(unsafe, at, refused)
			mounts[i] = append(mounts[i], made...)
		}
	}
	for i, c := range all {
		// Apptainer mounts in the order given, so an outer mount would hide an inner one before it.
		depth := func(m v1.VolumeMount) int { return strings.Count(path.Clean(m.MountPath), "/") }
		slices.SortStableFunc(mounts[i], func(a, b v1.VolumeMount) int { return cmp.Compare(depth(a), depth(b)) })
		c.VolumeMounts = mounts[i]
	}
	l.pod.Spec.Volumes = l.volumes
}

// needsQuotes reports whether a shell would misread the path. The Slurm plugin's script quotes none.
func needsQuotes(path string) bool {
	return strings.ContainsFunc(path, func(r rune) bool {
		return !unicode.IsLetter(r) && !unicode.IsNumber(r) && !strings.ContainsRune("_./@%+=~-", r)
	})
}

func (l *volumeLayout) refusePath(unsafe bool, at *field.Path, refused *podspec.Refusals) {
	refused.AddNodeLocal(unsafe && l.dialect == Slurm, at, "a path has a space or a sign that the shell script of interLink's Slurm plugin would misread")
}

func (l *volumeLayout) has(name string) bool {
	return slices.ContainsFunc(l.volumes, func(v v1.Volume) bool { return v.Name == name })
}

// add adds the volume, unless there is one of its name, and returns that name.
func (l *volumeLayout) add(volume v1.Volume) string {
	if !l.has(volume.Name) {
		l.volumes = append(l.volumes, volume)
	}
	return volume.Name
}

func emptyDir(name string) v1.Volume {
	return v1.Volume{Name: name, VolumeSource: v1.VolumeSource{EmptyDir: &v1.EmptyDirVolumeSource{}}}
}

// mountEmptyDir gives each subPath an emptyDir of its own, which is the same unless mounts overlap.
func (l *volumeLayout) mountEmptyDir(source *v1.Volume, mount v1.VolumeMount, at *field.Path, refused *podspec.Refusals) v1.VolumeMount {
	subPath := path.Clean(mount.SubPath)
	mount.SubPath = ""
	if subPath == "." {
		return mount
	}
	contains := func(other v1.VolumeMount) bool {
		outer := path.Clean(other.SubPath)
		return other.Name == source.Name && (outer == "." || strings.HasPrefix(subPath, outer+"/"))
	}
	overlaps := slices.ContainsFunc(submitted(l.pod), func(c podspec.Container) bool { return slices.ContainsFunc(c.VolumeMounts, contains) })
	refused.AddNodeLocal(overlaps, at.Child("subPath"), l.dialect.withAdvice("interLink's Slurm plugin cannot mount both a folder of an emptyDir and a part of that folder"))
	mount.Name = l.add(v1.Volume{Name: derivedName(source.Name, subPath), VolumeSource: source.VolumeSource})
	return mount
}

// mountHostPath moves the subPath into the volume's path. Of the types, the Slurm plugin
// knows only Directory, which it takes for anything that exists, and DirectoryOrCreate.
func (l *volumeLayout) mountHostPath(source *v1.Volume, mount v1.VolumeMount, at *field.Path, refused *podspec.Refusals) v1.VolumeMount {
	was := ptr.Deref(source.HostPath.Type, v1.HostPathUnset)
	refused.AddNodeLocal(was == v1.HostPathFileOrCreate && l.dialect == Slurm, at, "interLink's Slurm plugin cannot create a hostPath's file")
	hostPath, kind := path.Join(source.HostPath.Path, mount.SubPath), v1.HostPathDirectory
	if mount.SubPath != "" || was == v1.HostPathUnset || was == v1.HostPathDirectoryOrCreate {
		kind = v1.HostPathDirectoryOrCreate
	}
	l.refusePath(needsQuotes(hostPath), at, refused)
	mount.SubPath = ""
	mount.Name = l.add(v1.Volume{Name: derivedName(source.Name, hostPath), VolumeSource: v1.VolumeSource{
		HostPath: &v1.HostPathVolumeSource{Path: hostPath, Type: &kind},
	}})
	return mount
}

func (l *volumeLayout) mountFiles(out *containerFiles, source *v1.Volume, mount v1.VolumeMount, files []provider.File) (made []v1.VolumeMount) {
	if l.dialect == Portable && source.ConfigMap == nil && source.Secret == nil {
		// Some plugins, such as the example, read these by the volume's name and ignore the mounts.
		out.add(l.pod.Namespace, source, source, files)
	}
	subPath := path.Clean(mount.SubPath)
	files = slices.DeleteFunc(slices.Clone(files), func(f provider.File) bool {
		return subPath != "." && f.Path != subPath && !strings.HasPrefix(f.Path, subPath+"/")
	})
	var parts []mountPart
	switch {
	case l.dialect == Kubernetes:
		parts = []mountPart{itemize(files, mount.SubPath)}
	case len(files) == 0:
		// With no key to bind, the Slurm plugin would make no folder.
		return []v1.VolumeMount{{Name: l.add(emptyDir(derivedName("no-files"))), MountPath: mount.MountPath, ReadOnly: true}}
	default:
		parts = split(files, subPath)
	}
	for n, p := range parts {
		volume := l.addFileVolume(source, out.Name, mount, n, p)
		out.add(l.pod.Namespace, source, &volume, p.files)
		made = append(made, v1.VolumeMount{Name: volume.Name, MountPath: path.Join(mount.MountPath, p.at), SubPath: p.subPath, ReadOnly: true})
	}
	if l.dialect == Portable && source.ConfigMap != nil && l.keepsName(source, mount, false) {
		// Its files went into Secrets, where a plugin that reads no mounts would not look.
		out.add(l.pod.Namespace, source, source, files)
		l.add(v1.Volume{Name: derivedName(source.Name), VolumeSource: source.VolumeSource})
	}
	return made
}

// keepsName reports whether the object is sent under its own name. Only the first mount of all its keys gets that name.
func (l *volumeLayout) keepsName(source *v1.Volume, mount v1.VolumeMount, asSecret bool) bool {
	key := strconv.FormatBool(asSecret) + objectName(source)
	if mount.SubPath != "" || mount.SubPathExpr != "" || !showsKeys(source) || len(objectName(source)) > maxOwnName || l.objects.Has(key) {
		return false
	}
	l.objects.Insert(key)
	return true
}

// addFileVolume adds the volume of a mount's nth part. Its names follow from the spec, so that
// a standby can name it in /delete.
func (l *volumeLayout) addFileVolume(source *v1.Volume, container string, mount v1.VolumeMount, n int, p mountPart) v1.Volume {
	derived := derivedName(source.Name, container, mount.MountPath, strconv.Itoa(n))
	volume, object := v1.Volume{Name: source.Name}, objectName(source)
	if l.has(volume.Name) {
		volume.Name = derived
	}
	asSecret := source.ConfigMap == nil || l.dialect != Kubernetes && slices.ContainsFunc(p.files, garbledInConfigMap)
	if !l.keepsName(source, mount, asSecret) {
		object = derived
	}

	mode := v1.ProjectedVolumeSourceDefaultMode
	if len(p.files) > 0 {
		mode = int32(p.files[0].Mode)
	}
	if asSecret {
		volume.Secret = &v1.SecretVolumeSource{SecretName: object, Items: p.items, DefaultMode: &mode}
	} else {
		volume.ConfigMap = &v1.ConfigMapVolumeSource{LocalObjectReference: v1.LocalObjectReference{Name: object}, Items: p.items, DefaultMode: &mode}
	}
	l.add(volume)
	return volume
}

// itemize makes one part, for a plugin that reads items.
func itemize(files []provider.File, subPath string) mountPart {
	p := mountPart{subPath: subPath}
	for i, file := range files {
		key := "file-" + strconv.Itoa(i)
		p.items = append(p.items, v1.KeyToPath{Key: key, Path: file.Path, Mode: new(int32(file.Mode))})
		file.Path = key
		p.files = append(p.files, file)
	}
	return p
}

// split makes parts that need no items: one for each folder, or one for each file if
// the modes differ, a name cannot be a key, or the subPath names a file.
func split(files []provider.File, subPath string) (parts []mountPart) {
	isKey := func(name string) bool { return len(validation.IsConfigMapKey(name)) == 0 }
	singly := slices.ContainsFunc(files, func(f provider.File) bool {
		return f.Path == subPath || f.Mode != files[0].Mode || !isKey(path.Base(f.Path))
	})
	for _, file := range files {
		at := file.Path
		if subPath != "." {
			at = strings.TrimPrefix(at, subPath)
		}
		if file.Path = path.Base(file.Path); !isKey(file.Path) {
			file.Path = "file"
		}
		if singly {
			parts = append(parts, mountPart{at: at, subPath: file.Path, files: []provider.File{file}})
		} else if i := slices.IndexFunc(parts, func(p mountPart) bool { return p.at == path.Dir(at) }); i >= 0 {
			parts[i].files = append(parts[i].files, file)
		} else {
			parts = append(parts, mountPart{at: path.Dir(at), files: []provider.File{file}})
		}
	}
	return parts
}

// expected returns the volumes of a pod whose files are not known: those of each mount's first part.
func (l *volumeLayout) expected() []v1.Volume {
	for _, c := range submitted(l.pod) {
		for _, mount := range c.VolumeMounts {
			if source := podspec.Volume(l.pod, mount.Name); podspec.HasFiles(source) {
				l.addFileVolume(source, c.Name, mount, 0, mountPart{})
			}
		}
	}
	return l.volumes
}
