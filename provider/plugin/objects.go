package plugin

import (
	"cmp"
	"crypto/sha256"
	"fmt"
	"slices"
	"strings"
	"unicode/utf8"

	v1 "k8s.io/api/core/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/util/uuid"

	"github.com/vkubelet/vkubelet/provider"
)

// The Kubernetes plugin adds the pod's UID to each name, and cuts the result to 63
// characters. Enough of the UID must be left to tell two pods' objects apart.
const (
	maxRemoteName   = 63
	maxReusableName = 58
	maxOwnName      = 50
	maxStem         = 15
)

// copyOf is the annotation of an object that holds keys of the pod's ConfigMap or Secret under another name.
const copyOf = "virtual-kubelet.io/copy-of"

// derivedName is a DNS label that begins like stem, differs for each key, and leaves room for a UID.
func derivedName(stem string, key ...string) string {
	sum := sha256.Sum256(fmt.Appendf(nil, "%q%q", stem, key))
	return fmt.Sprintf("%s-%x", stem[:min(len(stem), maxStem)], sum[:5])
}

// objectName is that of a volume's ConfigMap or Secret, or else the volume's own.
func objectName(volume *v1.Volume) string {
	switch {
	case volume.ConfigMap != nil:
		return volume.ConfigMap.Name
	case volume.Secret != nil:
		return volume.Secret.SecretName
	}
	return volume.Name
}

// showsKeys reports whether a volume's files are the keys of one object.
func showsKeys(v *v1.Volume) bool {
	return v.ConfigMap != nil && len(v.ConfigMap.Items) == 0 || v.Secret != nil && len(v.Secret.Items) == 0
}

// keepWhole rewrites a volume for Plain, which gets all its files in one object, keyed by path.
func keepWhole(v *v1.Volume) {
	modes := fileModes(v)
	switch {
	case v.ConfigMap != nil && len(v.ConfigMap.Items) > 0:
		v.ConfigMap.Name, v.ConfigMap.Items, v.ConfigMap.DefaultMode = v.ConfigMap.Name+"-items-"+v.Name, nil, &modes[0]
	case v.Secret != nil && len(v.Secret.Items) > 0:
		v.Secret.SecretName, v.Secret.Items, v.Secret.DefaultMode = v.Secret.SecretName+"-items-"+v.Name, nil, &modes[0]
	case v.DownwardAPI != nil:
		v.VolumeSource = v1.VolumeSource{Projected: &v1.ProjectedVolumeSource{
			DefaultMode: &modes[0],
			Sources:     []v1.VolumeProjection{{DownwardAPI: &v1.DownwardAPIProjection{Items: v.DownwardAPI.Items}}},
		}}
	case v.Projected != nil:
		v.Projected.DefaultMode = &modes[0]
	}
}

// fileModes returns the distinct modes that a volume's files can have: at least one.
func fileModes(volume *v1.Volume) []int32 {
	var usual *int32
	var own []*int32
	addKeys := func(items []v1.KeyToPath) {
		for _, item := range items {
			own = append(own, item.Mode)
		}
		if len(items) == 0 {
			own = append(own, nil)
		}
	}
	addFields := func(items []v1.DownwardAPIVolumeFile) {
		for _, item := range items {
			own = append(own, item.Mode)
		}
	}
	switch {
	case volume.ConfigMap != nil:
		usual = volume.ConfigMap.DefaultMode
		addKeys(volume.ConfigMap.Items)
	case volume.Secret != nil:
		usual = volume.Secret.DefaultMode
		addKeys(volume.Secret.Items)
	case volume.DownwardAPI != nil:
		usual = volume.DownwardAPI.DefaultMode
		addFields(volume.DownwardAPI.Items)
	case volume.Projected != nil:
		usual = volume.Projected.DefaultMode
		for _, source := range volume.Projected.Sources {
			switch {
			case source.ConfigMap != nil:
				addKeys(source.ConfigMap.Items)
			case source.Secret != nil:
				addKeys(source.Secret.Items)
			case source.DownwardAPI != nil:
				addFields(source.DownwardAPI.Items)
			default:
				addKeys(nil)
			}
		}
	}
	if len(own) == 0 {
		addKeys(nil)
	}
	modes := make([]int32, len(own))
	for i, mode := range own {
		modes[i] = *cmp.Or(mode, usual, new(v1.ProjectedVolumeSourceDefaultMode))
	}
	slices.Sort(modes)
	return slices.Compact(modes)
}

// add files the content of a volume, as it is sent, under the name that plugins look for.
// source is the volume that it was made from.
func (c *containerFiles) add(namespace string, source, volume *v1.Volume, files []provider.File) {
	// The Kubernetes plugin fails on an object that has no UID.
	meta := metav1.ObjectMeta{Namespace: namespace, Name: objectName(volume), UID: uuid.NewUUID()}
	if original := objectName(source); showsKeys(source) && original != meta.Name {
		meta.Annotations = map[string]string{copyOf: original}
	}
	switch {
	case volume.Secret != nil:
		if !slices.ContainsFunc(c.Secrets, func(s secret) bool { return s.Metadata.Name == meta.Name }) {
			c.Secrets = append(c.Secrets, newSecret(meta, files))
		}
	case volume.ConfigMap != nil:
		c.ConfigMaps = addConfigMap(c.ConfigMaps, meta, files)
	default:
		c.Projected = addConfigMap(c.Projected, meta, files)
	}
}

func newSecret(meta metav1.ObjectMeta, files []provider.File) secret {
	object := secret{Metadata: meta, Data: map[string][]byte{}}
	for _, file := range files {
		object.Data[file.Path] = append([]byte{}, file.Data...)
	}
	return object
}

func addConfigMap(list []configMap, meta metav1.ObjectMeta, files []provider.File) []configMap {
	if slices.ContainsFunc(list, func(m configMap) bool { return m.Metadata.Name == meta.Name }) {
		return list
	}
	object := configMap{Metadata: meta, Data: map[string]string{}, BinaryData: map[string][]byte{}}
	for _, file := range files {
		if utf8.Valid(file.Data) {
			object.Data[file.Path] = string(file.Data)
		} else {
			object.BinaryData[file.Path] = file.Data
		}
	}
	return append(list, object)
}

// garbledInConfigMap is true of a file that the Slurm plugin delivers only from a Secret.
// It drops binaryData, and takes each \n in a text of one line for a line break.
func garbledInConfigMap(file provider.File) bool {
	text := string(file.Data)
	return !utf8.ValidString(text) || strings.Contains(text, `\n`) && !strings.Contains(text, "\n")
}
