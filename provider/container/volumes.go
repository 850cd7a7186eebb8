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
	"strconv"

	"golang.org/x/sys/unix"
	v1 "k8s.io/api/core/v1"
	"k8s.io/apimachinery/pkg/types"
	"k8s.io/utils/ptr"

	"github.com/vkubelet/vkubelet/provider"
	"github.com/vkubelet/vkubelet/provider/container/csi"
	"github.com/vkubelet/vkubelet/provider/podspec"
	"github.com/vkubelet/vkubelet/provider/supervisor"
	"github.com/vkubelet/vkubelet/provider/supervisor/mount"
	"github.com/vkubelet/vkubelet/provider/supervisor/volume"
)

func (r *ociRuntime) PrepareVolume(ctx context.Context, pod *v1.Pod, spec *v1.Volume, in provider.Inputs) (supervisor.FileTarget, error) {
	if err := r.makeSandbox(pod); err != nil {
		return supervisor.FileTarget{}, err
	}
	dirs := r.podDirs(pod.UID)
	if podspec.HasFiles(spec) {
		return dirs.fileTarget(pod, spec)
	}
	return supervisor.FileTarget{}, volume.ExplainFull(dirs.run, r.linkVolume(ctx, pod, spec, in))
}

// fileTarget puts a ConfigMap on disk and the other kinds in memory, as the kubelet does.
func (d podDirs) fileTarget(pod *v1.Pod, spec *v1.Volume) (supervisor.FileTarget, error) {
	target := supervisor.FileTarget{Dir: d.volume(spec.Name), Owner: mount.FileOwner(pod, spec)}
	if spec.ConfigMap == nil {
		return target, nil
	}
	info, err := os.Lstat(target.Dir)
	switch {
	case err != nil:
		err = volume.ExplainFull(d.run, os.Symlink(d.configMap(spec.Name), target.Dir))
	case info.IsDir():
		// An older agent wrote it there, and containers may have it mounted.
		return target, nil
	}
	target.Dir = d.configMap(spec.Name)
	return target, err
}

// linkVolume prepares a volume and then links to it, so a link exists only for a volume that is ready.
func (r *ociRuntime) linkVolume(ctx context.Context, pod *v1.Pod, spec *v1.Volume, in provider.Inputs) error {
	dirs := r.podDirs(pod.UID)
	link := dirs.volume(spec.Name)
	switch {
	case isImageVolume(*spec):
		return nil // It is pulled and mounted for each run.
	case exists(link):
		return r.resumeCSI(ctx, pod, spec, in)
	case spec.CSI != nil:
		return r.linkCSI(ctx, csi.Request{Pod: pod, Volume: spec, Inputs: in})
	case spec.HostPath != nil:
		return r.linkHostPath(ctx, spec.HostPath, link)
	case isClaim(spec):
		return r.linkClaim(ctx, pod, spec, in)
	}
	dir := filepath.Join(dirs.emptyDirs(), spec.Name)
	if err := r.makeEmptyDir(pod, spec.EmptyDir, dir); err != nil {
		return err
	}
	return os.Symlink(dir, link)
}

func (r *ociRuntime) linkHostPath(ctx context.Context, spec *v1.HostPathVolumeSource, link string) error {
	path := filepath.Join("/", spec.Path)
	err := r.mountCalls.Run(ctx, path, mount.VolumeTimeout, func(ctx context.Context, _ func()) error { return checkHostPath(ctx, spec) })
	if err != nil {
		return err
	}
	return os.Symlink(path, link)
}

func (r *ociRuntime) makeEmptyDir(pod *v1.Pod, spec *v1.EmptyDirVolumeSource, dir string) error {
	if spec.Medium != v1.StorageMediumMemory {
		return supervisor.MakeEmptyDir(pod, dir)
	}
	if err := mount.EnsureMemoryVolume(dir, pod, spec, r.facts.node.Capacity.Memory().Value()); err != nil {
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

func checkHostPath(ctx context.Context, spec *v1.HostPathVolumeSource) error {
	kind := ptr.Deref(spec.Type, v1.HostPathUnset)
	if _, err := os.Stat(spec.Path); errors.Is(err, fs.ErrNotExist) && ctx.Err() == nil {
		switch kind {
		case v1.HostPathUnset, v1.HostPathDirectoryOrCreate:
			return os.MkdirAll(spec.Path, 0o755)
		case v1.HostPathFileOrCreate:
			return mount.MakeFile(unix.AT_FDCWD, spec.Path)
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

// groupAnnotation names a group that every pod which uses the PersistentVolume is given.
const groupAnnotation = "pv.beta.kubernetes.io/gid"

func isClaim(spec *v1.Volume) bool { return spec.PersistentVolumeClaim != nil || spec.Ephemeral != nil }

// isReadOnlyClaim takes an inline CSI volume for a claim.
func isReadOnlyClaim(spec *v1.Volume) bool {
	return spec.PersistentVolumeClaim != nil && spec.PersistentVolumeClaim.ReadOnly || spec.CSI != nil && ptr.Deref(spec.CSI.ReadOnly, false)
}

func (r *ociRuntime) linkClaim(ctx context.Context, pod *v1.Pod, spec *v1.Volume, in provider.Inputs) error {
	bound, err := in.Claim(ctx, spec)
	if err != nil {
		return err
	}
	switch {
	case ptr.Deref(bound.Spec.VolumeMode, v1.PersistentVolumeFilesystem) != v1.PersistentVolumeFilesystem:
		return fmt.Errorf("PersistentVolume %q is a block volume, which this node does not support", bound.Name)
	case bound.Spec.CSI != nil:
	case bound.Spec.HostPath == nil && bound.Spec.Local == nil:
		return whyNoDriver(bound)
	case len(bound.Spec.MountOptions) > 0:
		return fmt.Errorf("PersistentVolume %q has mountOptions, which this node supports only for CSI volumes", bound.Name)
	}
	dirs := r.podDirs(pod.UID)
	if err := dirs.addVolumeGroup(bound.Annotations[groupAnnotation]); err != nil {
		return err
	}
	if bound.Spec.CSI != nil {
		return r.linkCSI(ctx, csi.Request{Pod: pod, Volume: spec, Bound: bound, Inputs: in})
	}
	if bound.Spec.HostPath != nil {
		return r.linkHostPath(ctx, bound.Spec.HostPath, dirs.volume(spec.Name))
	}
	if err := dirs.markLocal(spec.Name); err != nil {
		return err
	}
	return r.linkLocal(ctx, pod, spec, bound)
}

// addVolumeGroup records a supplemental group for the pod. Like the kubelet, it ignores an invalid ID.
func (d podDirs) addVolumeGroup(text string) error {
	if gid, err := strconv.ParseUint(text, 10, 31); err == nil {
		return errors.Join(os.MkdirAll(d.groups(), 0o700), mount.MakeFile(unix.AT_FDCWD, filepath.Join(d.groups(), strconv.FormatUint(gid, 10))))
	}
	return nil
}

func (d podDirs) volumeGroups() ([]uint32, error) {
	entries, err := os.ReadDir(d.groups())
	if errors.Is(err, fs.ErrNotExist) {
		return nil, nil
	}
	var gids []uint32
	for _, entry := range entries {
		if gid, err := strconv.ParseUint(entry.Name(), 10, 31); err == nil {
			gids = append(gids, uint32(gid))
		}
	}
	return gids, err
}

// linkLocal applies fsGroup only for the volume's first pod, as the kubelet does: a
// change of owners and modes would break the pod that is using the files.
func (r *ociRuntime) linkLocal(ctx context.Context, pod *v1.Pod, spec *v1.Volume, bound *v1.PersistentVolume) error {
	asked := filepath.Join("/", bound.Spec.Local.Path)
	var dir string
	if err := r.mountCalls.Run(ctx, asked, mount.VolumeTimeout, func(context.Context, func()) (err error) {
		if info, err := os.Stat(asked); err != nil || !info.IsDir() {
			return fmt.Errorf("path %q of PersistentVolume %q is not a directory on this node", asked, bound.Name)
		}
		dir, err = filepath.EvalSymlinks(asked)
		return err
	}); err != nil {
		return err
	}
	security := supervisor.PodSecurity(pod)
	// One call decides and links, so that only one of two pods that start at once is the first.
	return r.mountCalls.Run(ctx, dir, mount.VolumeTimeout, func(ctx context.Context, progress func()) error {
		var err error
		switch {
		case security.FSGroup == nil:
		case r.isMountedByAPod(asked, dir):
			r.warnOfOtherGroup(pod, bound.Name, dir, *security.FSGroup)
		case !isReadOnlyClaim(spec):
			err = r.applyFSGroup(ctx, pod, bound.Name, dir, progress)
		}
		if err := errors.Join(err, ctx.Err()); err != nil {
			return err
		}
		return os.Symlink(dir, r.podDirs(pod.UID).volume(spec.Name))
	})
}

// isMountedByAPod reports whether any pod has a volume at one of the paths. It reads the pods' links, which
// survive an agent's restart but not a reboot. A folder that cannot be read is being removed.
func (r *ociRuntime) isMountedByAPod(paths ...string) bool {
	uids, _ := supervisor.ListSandboxes(r.diskDir)
	return slices.ContainsFunc(uids, func(uid types.UID) bool {
		dirs := r.podDirs(uid)
		volumes, _ := os.ReadDir(dirs.volume(""))
		return slices.ContainsFunc(volumes, func(entry fs.DirEntry) bool {
			target, _ := os.Readlink(dirs.volume(entry.Name()))
			return slices.Contains(paths, target)
		})
	})
}

// warnOfOtherGroup records the kubelet's event for a volume that is in use with another fsGroup.
func (r *ociRuntime) warnOfOtherGroup(pod *v1.Pod, name, dir string, fsGroup int64) {
	var stat unix.Stat_t
	if unix.Stat(dir, &stat) == nil && int64(stat.Gid) != fsGroup {
		r.host.Observer.Event(provider.Event{
			Pod: pod, Warning: true, Reason: "AlreadyMountedVolume",
			Message: fmt.Sprintf("The requested fsGroup is %d, but the volume %s has GID %d. The volume may not be shareable.", fsGroup, name, stat.Gid),
		})
	}
}
