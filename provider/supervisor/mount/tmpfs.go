//go:build linux

package mount

import (
	"fmt"
	"os"
	"path/filepath"
	"strings"

	"golang.org/x/sys/unix"
	v1 "k8s.io/api/core/v1"

	"github.com/vkubelet/vkubelet/provider/supervisor/cgroup"
)

// EnsurePodTmpfs mounts the tmpfs for a pod's Secrets and tokens. Its size is the pod's memory limit or a sixteenth
// of the node's memory, whichever is less. It is at least 16 MiB, and more where a page, and so the smallest file, is larger.
func EnsurePodTmpfs(dir string, pod *v1.Pod, nodeMemory int64) error {
	const leastPages = 4096
	page := int64(os.Getpagesize())
	size := max(withinPodLimit(pod, nodeMemory/16), leastPages*page)
	// A key of a Secret takes a page, and two inodes with its link.
	return EnsureTmpfs(dir, unix.MS_NOSUID|unix.MS_NODEV, fmt.Sprintf("mode=700,size=%d,nr_inodes=%d", size, 2*size/page))
}

// EnsureMemoryVolume mounts an emptyDir whose size is the least of its own limit, the pod's and the node's memory.
func EnsureMemoryVolume(dir string, pod *v1.Pod, spec *v1.EmptyDirVolumeSource, nodeMemory int64) error {
	size := withinPodLimit(pod, nodeMemory)
	if spec.SizeLimit != nil && spec.SizeLimit.Sign() > 0 {
		size = min(size, spec.SizeLimit.Value())
	}
	return EnsureTmpfs(dir, unix.MS_NODEV, fmt.Sprintf("size=%d", size))
}

// EnsureSharedMemory mounts a pod's /dev/shm, with containerd's size.
func EnsureSharedMemory(dir string) error {
	return EnsureTmpfs(dir, unix.MS_NOSUID|unix.MS_NODEV|unix.MS_NOEXEC, "mode=1777,size=64m")
}

func withinPodLimit(pod *v1.Pod, size int64) int64 {
	if limit := cgroup.PodMemoryLimit(pod); limit > 0 {
		return min(size, limit)
	}
	return size
}

// EnsureTmpfs mounts a tmpfs unless dir is one. It stays out of swap where the kernel
// can do that, as it may hold Secrets.
func EnsureTmpfs(dir string, flags uintptr, options string) error {
	if err := os.MkdirAll(dir, 0o700); err != nil || isTmpfsRoot(dir) {
		return err
	}
	if hasNoSwap() {
		options = strings.TrimPrefix(options+",noswap", ",")
	}
	if err := unix.Mount("tmpfs", dir, "tmpfs", flags, options); err != nil {
		return fmt.Errorf("mounting a tmpfs at %s: %w", dir, err)
	}
	return nil
}

// isTmpfsRoot avoids reading the mount table, which grows with every container.
func isTmpfsRoot(dir string) bool {
	var own, parent unix.Stat_t
	var system unix.Statfs_t
	return unix.Stat(dir, &own) == nil && unix.Stat(filepath.Dir(dir), &parent) == nil && own.Dev != parent.Dev &&
		unix.Statfs(dir, &system) == nil && system.Type == unix.TMPFS_MAGIC
}

// hasNoSwap reports whether tmpfs has the noswap option. It mounts nothing, as the kernel logs each refused mount.
func hasNoSwap() bool {
	fd, err := unix.Fsopen("tmpfs", unix.FSOPEN_CLOEXEC)
	if err != nil {
		return false
	}
	defer unix.Close(fd)
	return unix.FsconfigSetFlag(fd, "noswap") == nil
}
