//go:build linux

package evict

import (
	"context"
	"errors"
	"fmt"
	"math"
	"os"
	"path/filepath"
	"slices"
	"strings"

	"github.com/shirou/gopsutil/v4/mem"
	"golang.org/x/sys/unix"
	v1 "k8s.io/api/core/v1"
	"k8s.io/apimachinery/pkg/types"

	"github.com/vkubelet/vkubelet/provider/supervisor"
	"github.com/vkubelet/vkubelet/provider/supervisor/storage"
)

// Supply is how much the node has of one resource. It is unknown if Capacity is zero.
type Supply struct {
	Available, Capacity int64
}

// Supplies are the resources that have eviction thresholds.
type Supplies struct {
	Memory, Disk, Inodes Supply
}

// MeasureHost measures the machine, and the file system that holds dir. Memory is
// the lesser of the host's and what podMemory says that pods may still take.
func MeasureHost(dir string, podMemory func() (int64, error)) (Supplies, error) {
	memory, memoryErr := measureMemory(podMemory)
	disk, inodes, diskErr := measureDisk(dir)
	return Supplies{Memory: memory, Disk: disk, Inodes: inodes}, errors.Join(memoryErr, diskErr)
}

func measureMemory(podMemory func() (int64, error)) (Supply, error) {
	host, err := mem.VirtualMemory()
	if err != nil {
		return Supply{}, fmt.Errorf("reading the host's memory: %w", err)
	}
	supply := Supply{Available: int64(host.Available), Capacity: int64(host.Total)}
	left, err := podMemory()
	if err != nil {
		return supply, fmt.Errorf("reading the pods' memory: %w", err)
	}
	supply.Available = min(supply.Available, left)
	return supply, nil
}

func measureDisk(dir string) (space, inodes Supply, err error) {
	var stat unix.Statfs_t
	if err := unix.Statfs(dir, &stat); err != nil {
		return space, inodes, fmt.Errorf("reading the size of %s: %w", dir, err)
	}
	supply := func(available, capacity uint64) Supply {
		return Supply{Available: int64(min(available, math.MaxInt64)), Capacity: int64(min(capacity, math.MaxInt64))}
	}
	block := uint64(stat.Frsize)
	return supply(stat.Bavail*block, stat.Blocks*block), supply(stat.Ffree, stat.Files), nil
}

// sameDisk reports whether two paths share the same free space.
func sameDisk(a, b string) bool {
	var statA, statB unix.Stat_t
	if unix.Stat(a, &statA) != nil || unix.Stat(b, &statB) != nil {
		return false
	}
	if statA.Dev == statB.Dev {
		return true
	}
	// Each subvolume of a btrfs has a device number of its own.
	var fsA, fsB unix.Statfs_t
	return unix.Statfs(a, &fsA) == nil && unix.Statfs(b, &fsB) == nil &&
		uint32(fsA.Type) == unix.BTRFS_SUPER_MAGIC && fsA.Type == fsB.Type && fsA.Blocks == fsB.Blocks
}

// tmpfsUse is what the file system mounted at dir holds. It is zero if dir is no mount point.
func tmpfsUse(dir string) int64 {
	var stat unix.Statfs_t
	if sameDisk(dir, filepath.Dir(dir)) || unix.Statfs(dir, &stat) != nil {
		return 0
	}
	return int64((stat.Blocks - stat.Bfree) * uint64(stat.Frsize))
}

// Folders say where pods write. Only Disk needs to exist.
type Folders struct {
	// Disk is on the file system that Measure reports.
	Disk string
	// Sandbox holds the pod's emptyDirs, and any other files that its containers share.
	Sandbox  func(uid types.UID) string
	EmptyDir func(uid types.UID, volume string) string
	// Tmpfs holds the pod's Secrets. The agent writes them, so the pod's cgroup does not count them.
	Tmpfs func(uid types.UID) string
	// Logs holds a folder for each container, by name.
	Logs func(pod *v1.Pod) string
	// Writable is the top layer of a container's root.
	Writable func(id string) string

	cache *storage.Cache
}

// Disks gives monitoring its figures of storage, which eviction's own walks keep fresh.
func (m *Manager) Disks() *storage.Cache { return m.options.Folders.cache }

// Measure implements storage.Measurer.
func (f Folders) Measure(ctx context.Context, dirs ...string) storage.Footprint {
	return f.cache.Measure(ctx, dirs...)
}

// OfPod implements storage.Layout.
func (f Folders) OfPod(p supervisor.ActivePod) []string {
	dirs := []string{f.Sandbox(p.Pod.UID), f.Logs(p.Pod)}
	for _, c := range p.Containers {
		dirs = append(dirs, f.Writable(c.ID))
	}
	return dirs
}

// OfContainer implements storage.Layout.
func (f Folders) OfContainer(c supervisor.Container) []string {
	return []string{f.Writable(c.ID), filepath.Join(f.Logs(c.Pod), c.Spec.Name)}
}

// OfEmptyDir implements storage.Layout.
func (f Folders) OfEmptyDir(pod *v1.Pod, volume *v1.Volume) []string {
	// A volume in memory is mounted with its limit as its size.
	if volume.EmptyDir.Medium != v1.StorageMediumDefault {
		return nil
	}
	return []string{f.EmptyDir(pod.UID, volume.Name)}
}

// measureOnDisk leaves out the folders on other file systems, whose removal would not help this one.
func (f Folders) measureOnDisk(ctx context.Context, dirs []string) storage.Footprint {
	return f.Measure(ctx, slices.DeleteFunc(dirs, func(dir string) bool { return !sameDisk(dir, f.Disk) })...)
}

// measureUnlinked adds up the deleted files on the disk that a pod holds open. No
// walk finds them, but evicting the pod frees them.
func (o Options) measureUnlinked(ctx context.Context, p supervisor.ActivePod) (total storage.Footprint) {
	disk, ok := statx(o.Folders.Disk)
	if !ok {
		return total
	}
	seen := map[fileID]bool{}
	for _, c := range p.Containers {
		pids, _ := o.Meter.PIDs(c.Pod, c.ContainerID) // the container may have just ended
		rootOnDisk := sameDisk(o.Folders.Writable(c.ID), o.Folders.Disk)
		for _, pid := range pids {
			// The files of the container's overlay have a device number of their own.
			root, _ := statx(filepath.Join("/proc", pid, "root"))
			for _, file := range unlinkedFiles(ctx, pid) {
				id := idOf(&file)
				inRoot := rootOnDisk && file.Mnt_id != 0 && file.Mnt_id == root.Mnt_id
				if !seen[id] && (inRoot || id.device == idOf(&disk).device) {
					seen[id] = true
					total.Bytes += int64(file.Blocks) * 512
					total.Inodes++
				}
			}
		}
	}
	return total
}

func unlinkedFiles(ctx context.Context, pid string) (files []unix.Statx_t) {
	dir := filepath.Join("/proc", pid, "fd")
	descriptors, _ := os.ReadDir(dir) // the process may have just ended
	for _, fd := range descriptors {
		if ctx.Err() != nil {
			break
		}
		link := filepath.Join(dir, fd.Name())
		if target, _ := os.Readlink(link); !strings.HasSuffix(target, " (deleted)") {
			continue
		}
		if file, ok := statx(link); ok && file.Nlink == 0 {
			files = append(files, file)
		}
	}
	return files
}

// statx follows links, and asks no file server.
func statx(path string) (stat unix.Statx_t, ok bool) {
	err := unix.Statx(unix.AT_FDCWD, path, unix.AT_STATX_DONT_SYNC, unix.STATX_BASIC_STATS|unix.STATX_MNT_ID, &stat)
	return stat, err == nil
}

type fileID struct {
	device, inode uint64
}

func idOf(stat *unix.Statx_t) fileID {
	return fileID{unix.Mkdev(stat.Dev_major, stat.Dev_minor), stat.Ino}
}
