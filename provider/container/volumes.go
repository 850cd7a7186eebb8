//go:build linux

package container

import (
	"context"
	"errors"
	"fmt"
	"io/fs"
	"os"
	"path/filepath"
	"syscall"

	"golang.org/x/sys/unix"
	v1 "k8s.io/api/core/v1"
	"k8s.io/utils/ptr"

	"github.com/vkubelet/vkubelet/provider"
	"github.com/vkubelet/vkubelet/provider/container/cgroup"
	"github.com/vkubelet/vkubelet/provider/supervisor"
	"github.com/vkubelet/vkubelet/provider/volume"
)

func isClaim(spec *v1.Volume) bool { return spec.PersistentVolumeClaim != nil || spec.Ephemeral != nil }

func (r *ociRuntime) PrepareVolume(ctx context.Context, pod *v1.Pod, spec *v1.Volume, in provider.Inputs) (supervisor.FileTarget, error) {
	box := r.sandbox(pod.UID)
	if err := box.make(); err != nil {
		return supervisor.FileTarget{}, err
	}
	at := box.volume(spec.Name)
	if provider.HasFiles(spec) {
		owner := volume.Owner{FSGroup: supervisor.PodSecurity(pod).FSGroup, TokenUID: soleUser(pod)}
		return supervisor.FileTarget{Dir: at, Owner: owner}, nil
	}
	// The link comes last, so that it tells of a volume that is ready.
	if exists(at) {
		return supervisor.FileTarget{}, nil
	}
	var source string
	var err error
	switch {
	case spec.EmptyDir != nil:
		source = filepath.Join(box.emptyDirs(), spec.Name)
		err = r.makeEmptyDir(pod, spec.EmptyDir, source)
	case spec.HostPath != nil:
		source, err = spec.HostPath.Path, checkHostPath(spec.HostPath)
	default:
		source, err = claimedPath(ctx, pod, spec, in)
	}
	if err != nil {
		return supervisor.FileTarget{}, err
	}
	return supervisor.FileTarget{}, os.Symlink(filepath.Join("/", source), at)
}

// soleUser is the runAsUser of all the pod's containers, if they have the same.
func soleUser(pod *v1.Pod) *int64 {
	user := supervisor.Security(pod, &pod.Spec.Containers[0]).RunAsUser
	for _, m := range supervisor.Members(pod) {
		if !ptr.Equal(user, supervisor.Security(pod, m.Container).RunAsUser) {
			return nil
		}
	}
	return user
}

func (r *ociRuntime) makeEmptyDir(pod *v1.Pod, spec *v1.EmptyDirVolumeSource, dir string) error {
	if spec.Medium == v1.StorageMediumMemory {
		if err := ensureTmpfs(dir, unix.MS_NODEV, fmt.Sprintf("size=%d", r.memoryVolumeSize(pod, spec))); err != nil {
			return err
		}
	}
	return supervisor.MakeEmptyDir(pod, dir)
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

func checkHostPath(spec *v1.HostPathVolumeSource) error {
	kind := ptr.Deref(spec.Type, v1.HostPathUnset)
	if _, err := os.Stat(spec.Path); errors.Is(err, fs.ErrNotExist) {
		switch kind {
		case v1.HostPathUnset, v1.HostPathDirectoryOrCreate:
			return os.MkdirAll(spec.Path, 0o755)
		case v1.HostPathFileOrCreate:
			return os.WriteFile(spec.Path, nil, 0o644)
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

func claimedPath(ctx context.Context, pod *v1.Pod, spec *v1.Volume, in provider.Inputs) (string, error) {
	bound, err := in.Claim(ctx, spec)
	if err != nil {
		return "", err
	}
	switch {
	case ptr.Deref(bound.Spec.VolumeMode, v1.PersistentVolumeFilesystem) != v1.PersistentVolumeFilesystem:
		return "", fmt.Errorf("PersistentVolume %q is a block volume, which this node does not support", bound.Name)
	case len(bound.Spec.MountOptions) > 0:
		return "", fmt.Errorf("PersistentVolume %q has mountOptions, which this node does not support", bound.Name)
	case bound.Spec.HostPath != nil:
		return bound.Spec.HostPath.Path, checkHostPath(bound.Spec.HostPath)
	case bound.Spec.Local == nil:
		return "", fmt.Errorf("PersistentVolume %q is neither local nor hostPath, and this node has no CSI drivers", bound.Name)
	}
	path := bound.Spec.Local.Path
	if info, err := os.Stat(path); err != nil || !info.IsDir() {
		return "", fmt.Errorf("path %q of PersistentVolume %q is not a directory on this node", path, bound.Name)
	}
	security := supervisor.PodSecurity(pod)
	if security.FSGroup == nil || spec.PersistentVolumeClaim != nil && spec.PersistentVolumeClaim.ReadOnly {
		return path, nil
	}
	onMismatch := ptr.Deref(security.FSGroupChangePolicy, v1.FSGroupChangeAlways) == v1.FSGroupChangeOnRootMismatch
	return path, giveToGroup(ctx, path, int(*security.FSGroup), onMismatch)
}

const groupDir = fs.ModeSetgid | 0o770

// giveToGroup applies fsGroup. The top folder comes last, so that it vouches for the rest.
func giveToGroup(ctx context.Context, dir string, gid int, trustTop bool) error {
	info, err := os.Stat(dir)
	if err != nil {
		return err
	}
	if trustTop && info.Sys().(*syscall.Stat_t).Gid == uint32(gid) && info.Mode()&groupDir == groupDir {
		return nil
	}
	root, err := os.OpenRoot(dir)
	if err != nil {
		return err
	}
	defer root.Close()
	if err := giveTree(ctx, root, ".", gid); err != nil {
		return fmt.Errorf("applying fsGroup: %w", err)
	}
	return nil
}

// giveTree changes each file through a descriptor that follows no link, as another
// pod may be using the volume. It is not fs.WalkDir, which refuses names that are not UTF-8.
func giveTree(ctx context.Context, root *os.Root, name string, gid int) error {
	if err := ctx.Err(); err != nil {
		return err
	}
	file, err := root.OpenFile(name, unix.O_PATH, 0)
	if err != nil {
		return err
	}
	defer file.Close()
	info, err := file.Stat()
	if err != nil || info.Mode().Type() == fs.ModeSymlink {
		return err
	}
	self, mode := descriptorPath(file.Fd()), info.Mode()|0o660
	if info.IsDir() {
		mode |= groupDir
		entries, err := os.ReadDir(self)
		if err != nil {
			return err
		}
		for _, entry := range entries {
			if err := giveTree(ctx, root, filepath.Join(name, entry.Name()), gid); err != nil && !errors.Is(err, fs.ErrNotExist) {
				return err
			}
		}
	}
	return errors.Join(os.Chown(self, -1, gid), os.Chmod(self, mode))
}
