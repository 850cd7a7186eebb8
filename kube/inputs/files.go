package inputs

import (
	"context"
	"errors"
	"fmt"
	"io/fs"
	"maps"
	"path"
	"slices"
	"strings"
	"sync"

	v1 "k8s.io/api/core/v1"
	utilerrors "k8s.io/apimachinery/pkg/util/errors"
	"k8s.io/utils/ptr"

	"github.com/vkubelet/vkubelet/provider"
)

// Files implements provider.Inputs.
func (p *podInputs) Files(ctx context.Context, volume *v1.Volume) ([]provider.File, error) {
	if p.released() {
		return nil, errReleased
	}
	projected := asProjected(volume)
	if projected == nil {
		return nil, fmt.Errorf("volume %q takes no files from the cluster", volume.Name)
	}
	reader := volumeReader{
		inputs:      p,
		pod:         p.pod.Load(),
		name:        volume.Name,
		defaultMode: ptr.Deref(projected.DefaultMode, v1.ProjectedVolumeSourceDefaultMode),
	}

	parts := make([][]provider.File, len(projected.Sources))
	errs := make([]error, len(projected.Sources))
	var reads sync.WaitGroup
	for i := range projected.Sources {
		reads.Go(func() { parts[i], errs[i] = reader.read(ctx, &projected.Sources[i]) })
	}
	reads.Wait()
	if err := utilerrors.NewAggregate(errs); err != nil {
		if p.LastKnown() && !mountedVolumes(reader.pod).Has(volume.Name) {
			// Only an ephemeral container mounts it, and that must not hold up the pod.
			return nil, nil
		}
		return nil, err
	}

	// Of two files with one path, the later wins.
	byPath := map[string]provider.File{}
	for _, file := range slices.Concat(parts...) {
		byPath[file.Path] = file
	}
	return slices.SortedFunc(maps.Values(byPath), func(a, b provider.File) int { return strings.Compare(a.Path, b.Path) }), nil
}

// asProjected converts any volume that has files to a projected one. It returns nil for the others.
func asProjected(volume *v1.Volume) *v1.ProjectedVolumeSource {
	switch {
	case volume.ConfigMap != nil:
		v := volume.ConfigMap
		return &v1.ProjectedVolumeSource{DefaultMode: v.DefaultMode, Sources: []v1.VolumeProjection{{
			ConfigMap: &v1.ConfigMapProjection{LocalObjectReference: v.LocalObjectReference, Items: v.Items, Optional: v.Optional},
		}}}
	case volume.Secret != nil:
		v := volume.Secret
		return &v1.ProjectedVolumeSource{DefaultMode: v.DefaultMode, Sources: []v1.VolumeProjection{{
			Secret: &v1.SecretProjection{LocalObjectReference: v1.LocalObjectReference{Name: v.SecretName}, Items: v.Items, Optional: v.Optional},
		}}}
	case volume.DownwardAPI != nil:
		v := volume.DownwardAPI
		return &v1.ProjectedVolumeSource{DefaultMode: v.DefaultMode, Sources: []v1.VolumeProjection{{
			DownwardAPI: &v1.DownwardAPIProjection{Items: v.Items},
		}}}
	}
	return volume.Projected
}

// volumeReader reads the parts of one volume.
type volumeReader struct {
	inputs      *podInputs
	pod         *v1.Pod
	name        string
	defaultMode int32
}

func (r volumeReader) read(ctx context.Context, part *v1.VolumeProjection) ([]provider.File, error) {
	switch {
	case part.ConfigMap != nil:
		s := Source{ConfigMapKind, r.pod.Namespace, part.ConfigMap.Name}
		return r.readSource(ctx, s, part.ConfigMap.Items, isTrue(part.ConfigMap.Optional))
	case part.Secret != nil:
		s := Source{SecretKind, r.pod.Namespace, part.Secret.Name}
		return r.readSource(ctx, s, part.Secret.Items, isTrue(part.Secret.Optional))
	case part.DownwardAPI != nil:
		return r.readDownward(part.DownwardAPI.Items)
	case part.ServiceAccountToken != nil:
		value, err := r.inputs.resolver.origin.token(ctx, r.inputs, part.ServiceAccountToken)
		if err != nil {
			return nil, err
		}
		file := r.file(part.ServiceAccountToken.Path, value, nil)
		file.Token = true
		if value == "" {
			file.Data = nil
		}
		return []provider.File{file}, nil
	}
	return nil, errors.New("unsupported kind of projection")
}

func (r volumeReader) readSource(ctx context.Context, s Source, items []v1.KeyToPath, optional bool) ([]provider.File, error) {
	sources, me := r.inputs.resolver.origin, follower{pod: r.inputs, volume: r.name}
	c, err := sources.readAndFollow(ctx, me, s)
	if err != nil {
		return nil, err
	}
	files, err := r.project(s, c, items, optional)
	if err != nil && c.immutable {
		// Only a replacement can fix this and no watch would see it, so the next try must ask again.
		sources.unfollow(me, s)
	}
	return files, err
}

func (r volumeReader) project(s Source, c *Content, items []v1.KeyToPath, optional bool) ([]provider.File, error) {
	if !c.exists && !optional {
		return nil, s.notFound()
	}
	var files []provider.File
	if len(items) == 0 {
		for _, data := range []map[string]string{c.data, c.binary} {
			for key, value := range data {
				files = append(files, r.file(key, value, nil))
			}
		}
	}
	for _, item := range items {
		value, found := c.data[item.Key]
		if !found {
			value, found = c.binary[item.Key]
		}
		switch {
		case found:
			files = append(files, r.file(item.Path, value, item.Mode))
		case optional:
		case s.Kind == SecretKind:
			return nil, fmt.Errorf("references non-existent secret key: %s", item.Key)
		default:
			return nil, fmt.Errorf("configmap references non-existent config key: %s", item.Key)
		}
	}
	return files, nil
}

func (r volumeReader) readDownward(items []v1.DownwardAPIVolumeFile) ([]provider.File, error) {
	var files []provider.File
	for _, item := range items {
		value, err := r.inputs.downwardAPI(r.pod).file(item)
		if err != nil {
			return nil, err
		}
		files = append(files, r.file(item.Path, value, item.Mode))
	}
	return files, nil
}

func (r volumeReader) file(name, value string, mode *int32) provider.File {
	return provider.File{Path: path.Clean(name), Data: []byte(value), Mode: fs.FileMode(ptr.Deref(mode, r.defaultMode)).Perm()}
}
