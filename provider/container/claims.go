//go:build linux

package container

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"io/fs"
	"os"
	"path/filepath"
	"slices"
	"strconv"
	"syscall"

	"golang.org/x/sys/unix"
	v1 "k8s.io/api/core/v1"
	"k8s.io/apimachinery/pkg/types"
	"k8s.io/utils/ptr"

	"github.com/vkubelet/vkubelet/provider"
	"github.com/vkubelet/vkubelet/provider/supervisor"
)

// groupAnnotation names a group that every pod which uses the PersistentVolume is given.
const groupAnnotation = "pv.beta.kubernetes.io/gid"

func isClaim(spec *v1.Volume) bool { return spec.PersistentVolumeClaim != nil || spec.Ephemeral != nil }

func isReadOnlyClaim(spec *v1.Volume) bool {
	return spec.PersistentVolumeClaim != nil && spec.PersistentVolumeClaim.ReadOnly
}

func (r *ociRuntime) linkClaim(ctx context.Context, pod *v1.Pod, spec *v1.Volume, in provider.Inputs) error {
	bound, err := in.Claim(ctx, spec)
	if err != nil {
		return err
	}
	switch {
	case ptr.Deref(bound.Spec.VolumeMode, v1.PersistentVolumeFilesystem) != v1.PersistentVolumeFilesystem:
		return fmt.Errorf("PersistentVolume %q is a block volume, which this node does not support", bound.Name)
	case len(bound.Spec.MountOptions) > 0:
		return fmt.Errorf("PersistentVolume %q has mountOptions, which this node does not support", bound.Name)
	case bound.Spec.HostPath == nil && bound.Spec.Local == nil:
		return fmt.Errorf("PersistentVolume %q is neither local nor hostPath, and this node has no CSI drivers", bound.Name)
	}
	box := r.sandbox(pod.UID)
	if err := box.addVolumeGroup(bound.Annotations[groupAnnotation]); err != nil {
		return err
	}
	if bound.Spec.HostPath != nil {
		return r.linkHostPath(ctx, bound.Spec.HostPath, box.volume(spec.Name))
	}
	return r.linkLocal(ctx, pod, spec, bound)
}

// addVolumeGroup ignores what is no group ID, as the kubelet does.
func (s sandbox) addVolumeGroup(text string) error {
	if gid, err := strconv.ParseUint(text, 10, 31); err == nil {
		return errors.Join(os.MkdirAll(s.groups(), 0o700), makeFile(unix.AT_FDCWD, filepath.Join(s.groups(), strconv.FormatUint(gid, 10))))
	}
	return nil
}

func (s sandbox) volumeGroups() ([]uint32, error) {
	entries, err := os.ReadDir(s.groups())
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
	if err := r.mountCalls.run(ctx, asked, volumeTimeout, func(context.Context, func()) (err error) {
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
	return r.mountCalls.run(ctx, dir, volumeTimeout, func(ctx context.Context, progress func()) error {
		var err error
		switch {
		case security.FSGroup == nil:
		case r.isLinked(asked, dir):
			r.warnOfOtherGroup(pod, bound.Name, dir, *security.FSGroup)
		case !isReadOnlyClaim(spec):
			onMismatch := ptr.Deref(security.FSGroupChangePolicy, v1.FSGroupChangeAlways) == v1.FSGroupChangeOnRootMismatch
			change := groupChange{gid: int(*security.FSGroup), progress: progress}
			if err = change.apply(ctx, dir, onMismatch); change.refusal != nil {
				r.host.Log.Warn("some files of a volume do not take the pod's fsGroup", "volume", bound.Name, "error", change.refusal)
			}
		}
		if err := errors.Join(err, ctx.Err()); err != nil {
			return err
		}
		return os.Symlink(dir, r.sandbox(pod.UID).volume(spec.Name))
	})
}

// isLinked reports whether a pod has a volume at one of the paths. The links outlast
// the agent, and go with their pod or at a reboot. What cannot be read is being removed.
func (r *ociRuntime) isLinked(paths ...string) bool {
	uids, _ := supervisor.ListSandboxes(r.diskDir)
	return slices.ContainsFunc(uids, func(uid types.UID) bool {
		box := r.sandbox(uid)
		volumes, _ := os.ReadDir(box.volume(""))
		return slices.ContainsFunc(volumes, func(entry fs.DirEntry) bool {
			target, _ := os.Readlink(box.volume(entry.Name()))
			return slices.Contains(paths, target)
		})
	})
}

// warnOfOtherGroup has the kubelet's reason and wording.
func (r *ociRuntime) warnOfOtherGroup(pod *v1.Pod, name, dir string, fsGroup int64) {
	var stat unix.Stat_t
	if unix.Stat(dir, &stat) == nil && int64(stat.Gid) != fsGroup {
		r.host.Observer.Event(provider.Event{
			Pod: pod, Warning: true, Reason: "AlreadyMountedVolume",
			Message: fmt.Sprintf("The requested fsGroup is %d, but the volume %s has GID %d. The volume may not be shareable.", fsGroup, name, stat.Gid),
		})
	}
}

const groupDir = fs.ModeSetgid | 0o770

// groupChange applies fsGroup to a volume.
type groupChange struct {
	gid      int
	progress func()
	// refusal is that of the first file that could not be changed. As under the kubelet it holds
	// up no pod: a disk may have no owners, as exFAT, or hold a read-only snapshot.
	refusal error
}

// apply changes the top folder last, so that it vouches for the rest.
func (c *groupChange) apply(ctx context.Context, dir string, trustTop bool) error {
	info, err := os.Stat(dir)
	if err != nil {
		return err
	}
	if trustTop && info.Sys().(*syscall.Stat_t).Gid == uint32(c.gid) && info.Mode()&groupDir == groupDir {
		return nil
	}
	root, err := os.OpenRoot(dir)
	if err != nil {
		return err
	}
	defer root.Close()
	if err := c.tree(ctx, root, "."); err != nil {
		return fmt.Errorf("applying fsGroup: %w", err)
	}
	return nil
}

// tree changes each file through a descriptor that follows no link, as something
// else may be using the volume. It is not fs.WalkDir, which refuses names that are not UTF-8.
func (c *groupChange) tree(ctx context.Context, root *os.Root, name string) error {
	if err := ctx.Err(); err != nil {
		return err
	}
	c.progress()
	file, err := root.OpenFile(name, unix.O_PATH, 0)
	if err != nil {
		return err
	}
	defer file.Close()
	info, err := file.Stat()
	if err != nil {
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
			if err := c.tree(ctx, root, filepath.Join(name, entry.Name())); err != nil && !errors.Is(err, fs.ErrNotExist) {
				return err
			}
		}
	}
	if err := ctx.Err(); err != nil {
		return err
	}
	err = unix.Fchownat(int(file.Fd()), "", -1, c.gid, unix.AT_EMPTY_PATH)
	if mode.Type() != fs.ModeSymlink {
		err = cmp.Or(err, os.Chmod(self, mode))
	}
	if err != nil && c.refusal == nil {
		c.refusal = fmt.Errorf("%s: %w", name, err)
	}
	return nil
}
