//go:build linux

package evict

import (
	"errors"
	"fmt"
	"math"
	"os"

	"github.com/shirou/gopsutil/v4/mem"
	"golang.org/x/sys/unix"
)

// Supply is how much the node has of one thing. With no Capacity, it is unknown.
type Supply struct {
	Available, Capacity int64
}

// Supplies are what the node can run short of.
type Supplies struct {
	Memory, Disk, Inodes, PIDs Supply
}

// MeasureHost measures the machine, and the file system that holds dir. Memory is
// the lesser of the host's and what podMemory says that pods may still take.
func MeasureHost(dir string, podMemory func() (int64, error)) (Supplies, error) {
	var s Supplies
	var errs [3]error
	s.Memory, errs[0] = measureMemory(podMemory)
	s.Disk, s.Inodes, errs[1] = measureDisk(dir)
	s.PIDs, errs[2] = measurePIDs()
	return s, errors.Join(errs[:]...)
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

func measurePIDs() (Supply, error) {
	var pids, threads, running, tasks int64
	var load float64
	if err := errors.Join(
		scan("/proc/sys/kernel/pid_max", "%d", &pids),
		scan("/proc/sys/kernel/threads-max", "%d", &threads),
		scan("/proc/loadavg", "%f %f %f %d/%d", &load, &load, &load, &running, &tasks),
	); err != nil {
		return Supply{}, err
	}
	capacity := min(pids, threads)
	return Supply{Available: max(capacity-tasks, 0), Capacity: capacity}, nil
}

func scan(path, format string, into ...any) error {
	data, err := os.ReadFile(path)
	if err != nil {
		return err
	}
	if _, err := fmt.Sscanf(string(data), format, into...); err != nil {
		return fmt.Errorf("reading %s: %w", path, err)
	}
	return nil
}
