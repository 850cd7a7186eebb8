//go:build linux

package container

import (
	"context"
	"errors"
	"fmt"
	"os"
	"path/filepath"
	"slices"

	securejoin "github.com/cyphar/filepath-securejoin"
	"github.com/google/renameio/v2"
	v1 "k8s.io/api/core/v1"

	"github.com/vkubelet/vkubelet/provider"
	"github.com/vkubelet/vkubelet/provider/supervisor"
)

// This file is about a pod's volumes[].image, not about the VOLUMEs of a container's own image.

func isImageVolume(spec v1.Volume) bool { return spec.Image != nil }

// volumeImageID is a file with the ID of the image that the volume last had. It is on disk, for a boot with no registry.
func (d podDirs) volumeImageID(name string) string { return filepath.Join(d.disk, "images", name) }

// lastVolumeImage is empty if the volume has never been mounted.
func (d podDirs) lastVolumeImage(name string) string {
	id, _ := os.ReadFile(d.volumeImageID(name)) // Without it, the reference is looked up again.
	return string(id)
}

// volumeMountPrefix begins the IDs of a run's mounts in the image store. No run's own ID begins so.
func volumeMountPrefix(run string) string { return run + "_" }

// mountImageVolumes returns the folder of each image volume that the container mounts. As under the
// kubelet, each start applies the pull policy anew, and a running container keeps the content that it has.
func (r *ociRuntime) mountImageVolumes(ctx context.Context, request supervisor.Request) (map[string]string, error) {
	var roots map[string]string
	for _, spec := range request.Pod.Spec.Volumes {
		if !isImageVolume(spec) || !slices.ContainsFunc(request.Spec.VolumeMounts, func(m v1.VolumeMount) bool { return m.Name == spec.Name }) {
			continue
		}
		root, err := r.mountImageVolume(ctx, request, spec)
		if wait, ok := errors.AsType[*supervisor.WaitError](err); ok {
			wait.Image = spec.Image.Reference
			return nil, err
		} else if err != nil {
			return nil, fmt.Errorf("ImageVolumeMountFailed: volume %q: %w", spec.Name, err)
		}
		if roots == nil {
			roots = map[string]string{}
		}
		roots[spec.Name] = root
	}
	return roots, nil
}

// mountImageVolume gets the image as it would a container's. That container has no name, so the events are the pod's.
func (r *ociRuntime) mountImageVolume(ctx context.Context, request supervisor.Request, spec v1.Volume) (string, error) {
	dirs := r.podDirs(request.Pod.UID)
	request.ID = volumeMountPrefix(request.ID) + spec.Name
	request.Spec = &v1.Container{Image: spec.Image.Reference, ImagePullPolicy: spec.Image.PullPolicy}
	request.LastImageID = dirs.lastVolumeImage(spec.Name)
	if request.Repeat != nil {
		request.Repeat = &supervisor.Repeat{ImageID: request.LastImageID}
	}
	mounted, err := r.mountImage(ctx, request)
	if err != nil {
		return "", err
	}
	if hasUserNamespace(request.Pod) {
		users, err := dirs.userMapping()
		if err == nil {
			err = r.images.MapIDs(request.ID, users)
		}
		if err != nil {
			return "", err
		}
	}
	if mounted.ImageID == request.LastImageID {
		return mounted.Path, nil
	}
	record := dirs.volumeImageID(spec.Name)
	if err := os.MkdirAll(filepath.Dir(record), 0o700); err != nil {
		return "", err
	}
	return mounted.Path, renameio.WriteFile(record, []byte(mounted.ImageID), 0o600, renameio.WithTempDir(filepath.Dir(record)))
}

func (r *ociRuntime) unmountImageVolumes(c supervisor.Container) error {
	if !slices.ContainsFunc(c.Pod.Spec.Volumes, isImageVolume) {
		return nil
	}
	return r.images.UnmountAll(volumeMountPrefix(c.ID))
}

// imageVolumeSources returns, by destination, the folder that each mount of an image volume shows. Only
// the run that is being made has these roots, so no link in them can change before it starts.
func imageVolumeSources(roots map[string]string, env provider.Env) (map[string]string, error) {
	if len(roots) == 0 {
		return nil, nil
	}
	sources := map[string]string{}
	for _, asked := range env.VolumeMounts {
		root, isImage := roots[asked.Name]
		if !isImage {
			continue
		}
		source, err := folderInRoot(root, asked.SubPath)
		switch {
		case err != nil && env.SecretSubPath:
			return nil, fmt.Errorf("ImageVolumeMountFailed: failed to ensure image subpath in volume %q: %w", asked.Name, provider.Withhold(err))
		case err != nil:
			return nil, fmt.Errorf("ImageVolumeMountFailed: failed to ensure image subpath %q in volume %q: %w", asked.SubPath, asked.Name, err)
		}
		sources[filepath.Join("/", asked.MountPath)] = source
	}
	return sources, nil
}

// folderInRoot resolves links as if root were "/". As under containerd, a subPath is not made, and cannot be a file.
func folderInRoot(root, inside string) (string, error) {
	path, err := securejoin.SecureJoin(root, inside)
	if err != nil {
		return "", withoutPath(err)
	}
	info, err := os.Lstat(path)
	if err == nil && !info.IsDir() {
		err = errors.New("only directory subpath is supported")
	}
	return path, withoutPath(err)
}

// withoutPath drops a path of the host, which means nothing to a pod's author.
func withoutPath(err error) error {
	if pathErr, ok := errors.AsType[*os.PathError](err); ok {
		return pathErr.Err
	}
	return err
}

// imageVolumeMount is read-only whatever the pod says. As under containerd, its programs can be run.
func (b *specBuilder) imageVolumeMount(asked v1.VolumeMount) (containerMount, error) {
	source := b.imageSources[filepath.Join("/", asked.MountPath)]
	m := containerMount{Mount: bind(source, asked.MountPath, true), origin: source}
	err := errors.Join(b.setPropagation(&m, asked), b.setRecursiveReadOnly(&m, asked))
	return m, err
}

// volumeImages names the images of the pod's volumes, and those that they last had, as a tag may have moved.
func (r *ociRuntime) volumeImages(pod *v1.Pod) (names []string) {
	for _, spec := range pod.Spec.Volumes {
		if !isImageVolume(spec) {
			continue
		}
		names = append(names, spec.Image.Reference)
		if id := r.podDirs(pod.UID).lastVolumeImage(spec.Name); id != "" {
			names = append(names, id)
		}
	}
	return names
}
