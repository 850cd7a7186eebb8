//go:build linux

package evict

import (
	"errors"
	"fmt"
	"math"
	"path/filepath"

	"github.com/shirou/gopsutil/v4/mem"
	"golang.org/x/sys/unix"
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
