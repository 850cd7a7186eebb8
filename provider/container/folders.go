//go:build linux

package container

import (
	"context"
	"errors"
	"fmt"
	"io/fs"
	"os"
	"path/filepath"

	"golang.org/x/sys/unix"
	v1 "k8s.io/api/core/v1"
	"k8s.io/apimachinery/pkg/types"

	"github.com/vkubelet/vkubelet/provider/supervisor"
	"github.com/vkubelet/vkubelet/provider/supervisor/cgroup"
	"github.com/vkubelet/vkubelet/provider/supervisor/volume"
)

// sandbox is a pod's two folders. Containers see only what is mounted from them.
type sandbox struct {
	// run is a tmpfs of the pod's own. For a pod that an older agent started, it is
	// a folder on the node's.
	run string
	// disk counts as the pod's ephemeral storage.
	disk string
}

func (r *ociRuntime) sandbox(uid types.UID) sandbox {
	return sandbox{run: filepath.Join(r.runDir, "pods", string(uid)), disk: filepath.Join(r.diskDir, string(uid))}
}

func (s sandbox) shm() string             { return filepath.Join(s.run, "shm") }
func (s sandbox) bundles() string         { return filepath.Join(s.run, "containers") }
func (s sandbox) bundle(id string) string { return filepath.Join(s.bundles(), id) }
func (s sandbox) started() string         { return filepath.Join(s.run, "started") }

// lastSpec is the configuration of the container's last run that has ended. It holds the values of Secrets.
func (s sandbox) lastSpec(container string) string {
	return filepath.Join(s.run, container+".last.json")
}

// volume is the volume's folder, or a link to where it really is.
func (s sandbox) volume(name string) string { return filepath.Join(s.run, "volumes", name) }

// groups has a file for each group that a volume adds to the pod, named by its ID.
func (s sandbox) groups() string { return filepath.Join(s.run, "groups") }

// copies holds a run's image volumes and its subPaths of ConfigMaps.
func (s sandbox) copies(id string) string { return filepath.Join(s.disk, "copies", id) }

func (s sandbox) configMap(name string) string { return filepath.Join(s.disk, "configmaps", name) }

// Containers can write to these, so they are not on the tmpfs.
func (s sandbox) emptyDirs() string        { return filepath.Join(s.disk, "volumes") }
func (s sandbox) etc(name string) string   { return filepath.Join(s.disk, "etc", name) }
func (s sandbox) message(id string) string { return filepath.Join(s.disk, "messages", id) }

// make starts with the folder on disk, by which Sandboxes finds a pod.
func (s sandbox) make() error {
	for _, dir := range []string{s.etc(""), s.message(""), s.volume("")} {
		if err := os.MkdirAll(dir, 0o700); err != nil {
			return err
		}
	}
	return nil
}

// makeSandbox makes the pod's folders and mounts its tmpfs. Its volumes all call it at once.
func (r *ociRuntime) makeSandbox(pod *v1.Pod) error {
	box := r.sandbox(pod.UID)
	_, err, _ := r.sandboxMaker.Do(string(pod.UID), func() (any, error) {
		// A mount would hide what an older agent put there.
		if exists(box.volume("")) {
			return nil, nil
		}
		if err := os.MkdirAll(box.disk, 0o700); err != nil {
			return nil, err
		}
		// A key of a Secret takes a page, and two inodes with its link.
		size := r.podTmpfsSize(pod)
		options := fmt.Sprintf("mode=700,size=%d,nr_inodes=%d", size, 2*size/int64(os.Getpagesize()))
		if err := ensureTmpfs(box.run, unix.MS_NOSUID|unix.MS_NODEV, options); err != nil {
			return nil, err
		}
		return nil, box.make()
	})
	return err
}

// podTmpfsSize is the pod's memory limit or a sixteenth of the node's memory, whichever
// is less. It is at least 16 MiB, and more where a page, and so the smallest file, is larger.
func (r *ociRuntime) podTmpfsSize(pod *v1.Pod) int64 {
	const leastPages = 4096
	size := r.facts.node.Capacity.Memory().Value() / 16
	if limit := cgroup.PodMemoryLimit(pod); limit > 0 {
		size = min(size, limit)
	}
	return max(size, leastPages*int64(os.Getpagesize()))
}

// checkRoom makes a container wait that would leave the runtime no room for its own
// files in the bundle, where it would fail instead.
func (s sandbox) checkRoom(bytes int) error {
	const spareBytes, spareFiles = 1 << 20, 64
	var room unix.Statfs_t
	if err := unix.Statfs(s.run, &room); err != nil {
		return err
	}
	if room.Bavail*uint64(room.Bsize) < uint64(bytes)+spareBytes || room.Files > 0 && room.Ffree < spareFiles {
		return volume.ExplainFull(s.run, fmt.Errorf("the container's command and variables take %d bytes: %w", bytes, unix.ENOSPC))
	}
	return nil
}

// removeRunFolders deletes what was made for one run of a container.
func (r *ociRuntime) removeRunFolders(ctx context.Context, c supervisor.Container) error {
	box := r.sandbox(c.Pod.UID)
	return r.mountCalls.run(ctx, box.bundle(c.ID), removalTimeout, func(context.Context, func()) error {
		return removeMounted(box.bundle(c.ID), box.copies(c.ID), box.message(c.ID))
	})
}

// removeSandbox undoes makeSandbox, with all that has been put there since.
func (r *ociRuntime) removeSandbox(ctx context.Context, uid types.UID) error {
	box := r.sandbox(uid)
	return r.mountCalls.run(ctx, box.disk, removalTimeout, func(context.Context, func()) error {
		// The mounts inside go first. If the state directory is a bind mount, their
		// twins at its other path would else stay, and keep the folder busy.
		if err := emptyFolder(unix.AT_FDCWD, box.run); err != nil && !errors.Is(err, fs.ErrNotExist) {
			return err
		}
		return removeMounted(box.run, box.disk)
	})
}
