//go:build linux

package container

import (
	"context"
	"errors"
	"fmt"
	"io/fs"
	"os"
	"path/filepath"
	"slices"

	"golang.org/x/sys/unix"
	v1 "k8s.io/api/core/v1"
	"k8s.io/utils/ptr"

	"github.com/vkubelet/vkubelet/provider"
	"github.com/vkubelet/vkubelet/provider/podspec"
	"github.com/vkubelet/vkubelet/provider/supervisor"
	"github.com/vkubelet/vkubelet/provider/supervisor/cgroup"
	"github.com/vkubelet/vkubelet/provider/supervisor/volume"
)

func (r *ociRuntime) PrepareVolume(ctx context.Context, pod *v1.Pod, spec *v1.Volume, in provider.Inputs) (supervisor.FileTarget, error) {
	if err := r.makeSandbox(pod); err != nil {
		return supervisor.FileTarget{}, err
	}
	box := r.sandbox(pod.UID)
	if podspec.HasFiles(spec) {
		return box.fileTarget(pod, spec)
	}
	return supervisor.FileTarget{}, volume.ExplainFull(box.run, r.linkVolume(ctx, pod, spec, in))
}

// fileTarget puts a ConfigMap on disk and the other kinds in memory, as the kubelet does.
func (s sandbox) fileTarget(pod *v1.Pod, spec *v1.Volume) (supervisor.FileTarget, error) {
	target := supervisor.FileTarget{Dir: s.volume(spec.Name), Owner: volume.Owner{FSGroup: supervisor.PodSecurity(pod).FSGroup}}
	if spec.Projected != nil && slices.ContainsFunc(spec.Projected.Sources, func(p v1.VolumeProjection) bool { return p.ServiceAccountToken != nil }) {
		target.Owner.TokenUID = soleUser(pod)
	}
	if spec.ConfigMap == nil {
		return target, nil
	}
	info, err := os.Lstat(target.Dir)
	switch {
	case err != nil:
		err = volume.ExplainFull(s.run, os.Symlink(s.configMap(spec.Name), target.Dir))
	case info.IsDir():
		// An older agent wrote it there, and containers may have it mounted.
		return target, nil
	}
	target.Dir = s.configMap(spec.Name)
	return target, err
}

// soleUser is the runAsUser of all the pod's init and main containers, if they have the same.
func soleUser(pod *v1.Pod) *int64 {
	user := supervisor.Security(pod, &pod.Spec.Containers[0]).RunAsUser
	for _, containers := range [][]v1.Container{pod.Spec.InitContainers, pod.Spec.Containers} {
		for i := range containers {
			if user == nil || !ptr.Equal(user, supervisor.Security(pod, &containers[i]).RunAsUser) {
				return nil
			}
		}
	}
	return user
}

// linkVolume makes the link last, so that it tells of a volume that is ready.
func (r *ociRuntime) linkVolume(ctx context.Context, pod *v1.Pod, spec *v1.Volume, in provider.Inputs) error {
	box := r.sandbox(pod.UID)
	link := box.volume(spec.Name)
	switch {
	case exists(link):
		return nil
	case spec.HostPath != nil:
		return r.linkHostPath(ctx, spec.HostPath, link)
	case isClaim(spec):
		return r.linkClaim(ctx, pod, spec, in)
	}
	dir := filepath.Join(box.emptyDirs(), spec.Name)
	if err := r.makeEmptyDir(pod, spec.EmptyDir, dir); err != nil {
		return err
	}
	return os.Symlink(dir, link)
}

func (r *ociRuntime) linkHostPath(ctx context.Context, spec *v1.HostPathVolumeSource, link string) error {
	path := filepath.Join("/", spec.Path)
	err := r.mountCalls.run(ctx, path, volumeTimeout, func(ctx context.Context, _ func()) error { return checkHostPath(ctx, spec) })
	if err != nil {
		return err
	}
	return os.Symlink(path, link)
}

func (r *ociRuntime) makeEmptyDir(pod *v1.Pod, spec *v1.EmptyDirVolumeSource, dir string) error {
	if spec.Medium != v1.StorageMediumMemory {
		return supervisor.MakeEmptyDir(pod, dir)
	}
	if err := ensureTmpfs(dir, unix.MS_NODEV, fmt.Sprintf("size=%d", r.memoryVolumeSize(pod, spec))); err != nil {
		return err
	}
	if err := supervisor.MakeEmptyDir(pod, dir); err != nil {
		return err
	}
	// The kubelet's is sticky, and programs such as Ruby refuse a /tmp that is not.
	info, err := os.Stat(dir)
	if err != nil {
		return err
	}
	return os.Chmod(dir, info.Mode()|fs.ModeSticky)
}

// memoryVolumeSize is the least of the volume's limit, the pod's and the node's memory.
func (r *ociRuntime) memoryVolumeSize(pod *v1.Pod, spec *v1.EmptyDirVolumeSource) int64 {
	size := r.facts.node.Capacity.Memory().Value()
	if spec.SizeLimit != nil && spec.SizeLimit.Sign() > 0 {
		size = min(size, spec.SizeLimit.Value())
	}
	if limit := cgroup.PodMemoryLimit(pod); limit > 0 {
		size = min(size, limit)
	}
	return size
}

func checkHostPath(ctx context.Context, spec *v1.HostPathVolumeSource) error {
	kind := ptr.Deref(spec.Type, v1.HostPathUnset)
	if _, err := os.Stat(spec.Path); errors.Is(err, fs.ErrNotExist) && ctx.Err() == nil {
		switch kind {
		case v1.HostPathUnset, v1.HostPathDirectoryOrCreate:
			return os.MkdirAll(spec.Path, 0o755)
		case v1.HostPathFileOrCreate:
			return makeFile(unix.AT_FDCWD, spec.Path)
		}
	}
	var want fs.FileMode
	var name string
	switch kind {
	case v1.HostPathDirectory, v1.HostPathDirectoryOrCreate:
		want, name = fs.ModeDir, "directory"
	case v1.HostPathFile, v1.HostPathFileOrCreate:
		want, name = 0, "file"
	case v1.HostPathSocket:
		want, name = fs.ModeSocket, "socket file"
	case v1.HostPathCharDev:
		want, name = fs.ModeDevice|fs.ModeCharDevice, "character device"
	case v1.HostPathBlockDev:
		want, name = fs.ModeDevice, "block device"
	default:
		return nil
	}
	if info, err := os.Stat(spec.Path); err != nil || info.Mode().Type() != want {
		return fmt.Errorf("hostPath type check failed: %s is not a %s", spec.Path, name)
	}
	return nil
}

// makeFile makes an empty file without opening it. Each program that the agent starts
// closes its copy of an open file, and on a hung file system would wait for that.
func makeFile(dir int, name string) error {
	if err := unix.Mknodat(dir, name, unix.S_IFREG|0o644, 0); err != nil && !errors.Is(err, fs.ErrExist) {
		return &fs.PathError{Op: "create", Path: name, Err: err}
	}
	return nil
}
