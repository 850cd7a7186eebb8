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
	"sync"
	"time"

	"github.com/moby/sys/mountinfo"
	"golang.org/x/sys/unix"
	v1 "k8s.io/api/core/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/types"
	stats "k8s.io/kubelet/pkg/apis/stats/v1alpha1"

	"github.com/vkubelet/vkubelet/provider"
	"github.com/vkubelet/vkubelet/provider/container/csi"
	"github.com/vkubelet/vkubelet/provider/podspec"
	"github.com/vkubelet/vkubelet/provider/supervisor/mount"
)

// csiShutdownTimeout keeps a hung driver from using up the time of the critical pods.
const csiShutdownTimeout = 10 * time.Second

func (r *ociRuntime) openCSI() (err error) {
	r.csi, err = csi.Open(r.host, csi.Options{
		Dir: r.plugins, Calls: &r.mountCalls, ApplyFSGroup: r.applyFSGroup, Registered: func() { r.pods.RetryMounts() },
	})
	return err
}

func (r *ociRuntime) linkCSI(ctx context.Context, request csi.Request) error {
	path, err := r.csi.Mount(ctx, request)
	if err != nil {
		return err
	}
	dirs, name := r.podDirs(request.Pod.UID), request.Volume.Name
	if err := r.mountCalls.Run(ctx, path, mount.VolumeTimeout, func(context.Context, func()) error { return dirs.markIfMounted(name, path) }); err != nil {
		return err
	}
	return os.Symlink(path, dirs.volume(name))
}

// mountedMark exists for a CSI volume that its driver has published as a mount point, which not every driver does.
func (d podDirs) mountedMark(volume string) string { return filepath.Join(d.run, volume+".mounted") }

func (d podDirs) markIfMounted(volume, path string) error {
	if mounted, err := mountinfo.Mounted(path); err != nil || !mounted {
		return err
	}
	return mount.MakeFile(unix.AT_FDCWD, d.mountedMark(volume))
}

// checkCSIMounts keeps a container from writing to the empty folder that is left when a driver's mount ends.
func (b *specBuilder) checkCSIMounts(ctx context.Context) error {
	for _, asked := range b.env.VolumeMounts {
		if !exists(b.dirs.mountedMark(asked.Name)) {
			continue
		}
		path, err := os.Readlink(b.dirs.volume(asked.Name))
		if err == nil {
			err = b.runtime.mountCalls.Run(ctx, path, mount.VolumeTimeout, func(context.Context, func()) error {
				if mounted, err := mountinfo.Mounted(path); err != nil || mounted {
					return err
				}
				return fmt.Errorf("the CSI volume is no longer mounted at %s: delete the pod, and its successor will have it mounted", path)
			})
		}
		if err != nil {
			return fmt.Errorf("volumeMount %q: %w", asked.Name, err)
		}
	}
	return nil
}

// resumeCSI is called for a volume that has its link. It mounts a CSI volume again if that is not on record.
func (r *ociRuntime) resumeCSI(ctx context.Context, pod *v1.Pod, spec *v1.Volume, in provider.Inputs) error {
	if spec.CSI == nil && !isClaim(spec) {
		return nil
	}
	link := r.podDirs(pod.UID).volume(spec.Name)
	path, err := os.Readlink(link)
	if err != nil || !csi.IsTarget(path, pod.UID) || r.csi.Resume(csi.Request{Pod: pod, Volume: spec, Inputs: in}, path) {
		return err
	}
	if err := os.Remove(link); err != nil {
		return err
	}
	return r.linkVolume(ctx, pod, spec, in)
}

// whyNoDriver explains a PersistentVolume that only a volume plugin of the kubelet can mount.
func whyNoDriver(bound *v1.PersistentVolume) error {
	return fmt.Errorf("PersistentVolume %q is not csi, local or hostPath: this node has no in-tree volume plugins, "+
		"and CSI migration does not cover its kind; define it with spec.csi", bound.Name)
}

// csiVolumeStats returns what the drivers say of the pod's volumes. No driver holds it up.
func (r *ociRuntime) csiVolumeStats(ctx context.Context, uid types.UID) []stats.VolumeStats {
	return r.csi.Stats(ctx, uid)
}

// SuspendVolumes implements supervisor.VolumeSuspender.
func (r *ociRuntime) SuspendVolumes(ctx context.Context) {
	ctx, cancel := context.WithTimeout(ctx, csiShutdownTimeout)
	defer cancel()
	users := r.csi.Pods()
	var pods sync.WaitGroup
	for _, active := range r.pods.Active() {
		if pod := active.Pod; slices.Contains(users, pod.UID) && len(active.Containers) == 0 && !podspec.IsCritical(pod) {
			pods.Go(func() {
				err := r.unlinkClaims(pod)
				if err == nil {
					err = r.csi.Suspend(ctx, pod.UID)
				}
				if err != nil {
					r.host.Log.Warn("a pod's CSI volumes stay mounted at shutdown", "pod", pod.Namespace+"/"+pod.Name, "error", err)
				}
			})
		}
	}
	pods.Wait()
}

// unlinkClaims makes sure that no container has, or gets, the pod's claims, should the host stay up after all.
func (r *ociRuntime) unlinkClaims(pod *v1.Pod) error {
	dirs := r.podDirs(pod.UID)
	bundles, err := os.ReadDir(dirs.bundles())
	if err != nil && !errors.Is(err, fs.ErrNotExist) {
		return err
	}
	// A bundle holds the mounts of subPaths.
	if slices.ContainsFunc(bundles, func(bundle fs.DirEntry) bool { return bundle.Name() != pauseID(pod) }) {
		return errors.New("a container has yet to be removed")
	}
	for _, spec := range pod.Spec.Volumes {
		if path, _ := os.Readlink(dirs.volume(spec.Name)); isClaim(&spec) && csi.IsTarget(path, pod.UID) {
			if err := os.Remove(dirs.volume(spec.Name)); err != nil {
				return err
			}
		}
	}
	return nil
}

// PrepareReset implements provider.ResetPreparer. The pods with CSI volumes end first, while their drivers run.
func (n *node) PrepareReset(ctx context.Context) {
	now := time.Now()
	for _, uid := range n.runtime.csi.Pods() {
		_, _ = n.Stop(ctx, &v1.Pod{ObjectMeta: metav1.ObjectMeta{UID: uid}}, now) // the reset repeats it, and reports the error
	}
	n.runtime.csi.Drain(ctx)
}
