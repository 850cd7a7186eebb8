package provider

import (
	"context"
	"time"

	stats "k8s.io/kubelet/pkg/apis/stats/v1alpha1"
)

// StatsCompleter is a [StatsReader] that has more figures, which cost more to measure. Only
// /stats/summary asks for them, and not with only_cpu_and_memory.
type StatsCompleter interface {
	// CompleteStats adds them to what Stats returned. It leaves out what it cannot measure promptly.
	CompleteStats(ctx context.Context, summary *stats.Summary)
}

// StorageStatsReader gives /metrics its figures of claims and logs.
type StorageStatsReader interface {
	// StorageStats leaves out what it cannot measure promptly.
	StorageStats(ctx context.Context) StorageStats
}

// StorageStats is what a node's pods have stored.
type StorageStats struct {
	// Volumes count only if they have a PVCRef. A shared claim may be repeated.
	Volumes []stats.VolumeStats
	Logs    []LogStats
}

// LogStats is the size of a running container's log.
type LogStats struct {
	Pod       stats.PodReference
	Container string
	UsedBytes uint64
}

// CgroupMetricsReader serves /metrics/cadvisor, in place of what Stats would give.
type CgroupMetricsReader interface {
	// CgroupMetrics measures the node, its pods and their containers. After
	// errors.ErrUnsupported, Stats is used after all.
	CgroupMetrics(ctx context.Context) (*CgroupMetrics, error)
}

// Figure is a measurement. Its zero value is one that was not taken, and is left out.
type Figure struct {
	Value uint64
	Known bool
}

// Measured returns a known Figure.
func Measured(value uint64) Figure { return Figure{Value: value, Known: true} }

// FigureOf is unknown for nil.
func FigureOf(value *uint64) Figure {
	if value == nil {
		return Figure{}
	}
	return Measured(*value)
}

// Pointer is nil for an unknown Figure.
func (f Figure) Pointer() *uint64 {
	if !f.Known {
		return nil
	}
	return new(f.Value)
}

// CgroupMetrics is one measurement of a node.
type CgroupMetrics struct {
	Machine Machine
	// Cgroups differ in their IDs.
	Cgroups []Cgroup
}

// Machine is the node's hardware.
type Machine struct {
	BootID, MachineID, SystemUUID string
	Cores, MemoryBytes, SwapBytes Figure
}

// Cgroup is what cAdvisor calls a container. Queries tell the kinds apart by which names are set:
//
//	the node, or a group of pods   ID, which is "/" for the node
//	a pod                          also Namespace and Pod
//	a pod's sandbox                also Name and Image; it has the pod's Interfaces
//	a container                    also Container
//
// A counter never falls under one ID, so each run of a container has its own.
type Cgroup struct {
	ID, Namespace, Pod, Name, Image, Container string

	StartTime time.Time
	CPU       CgroupCPU
	Memory    CgroupMemory
	// OOMKills counts a container's processes that were killed for want of memory. For a pod it counts
	// the containers that ended so, as their own series end with them.
	OOMKills                       Figure
	Processes, Threads, MaxThreads Figure
	// The pressures are nil where the kernel does not track them.
	CPUPressure, MemoryPressure, IOPressure *stats.PSIStats

	Interfaces  []InterfaceTraffic
	Disks       []DiskTraffic
	FileSystems []FileSystemUsage
}

// SandboxImage is the Image of a pod's sandbox. No such image is pulled, but queries expect
// the pod's traffic where a kubelet's pause container has it.
const SandboxImage = "pause"

// CgroupCPU is a Cgroup's use of CPU time, and its limits.
type CgroupCPU struct {
	// Time is when Nanoseconds was measured, if that was not during the call.
	Time                                            time.Time
	Nanoseconds, UserNanoseconds, SystemNanoseconds Figure
	// These are known only under a quota.
	Periods, ThrottledPeriods, ThrottledNanoseconds Figure
	Shares, QuotaMicroseconds, PeriodMicroseconds   Figure
}

// CgroupMemory is a Cgroup's use of memory, and its limits. Sizes are in bytes.
type CgroupMemory struct {
	Usage, MaxUsage, WorkingSet, RSS, Cache, Swap Figure
	MappedFile, ActiveFile, InactiveFile, Kernel  Figure
	// LimitHits counts the times that the usage reached Limit.
	LimitHits, PageFaults, MajorPageFaults Figure
	// Zero means no limit. SwapLimit is for memory and swap together.
	Limit, SwapLimit, Reservation Figure
}

// InterfaceTraffic is what has passed a network interface.
type InterfaceTraffic struct {
	Name                  string
	Received, Transmitted Traffic
}

// Traffic is one direction of an InterfaceTraffic.
type Traffic struct {
	Bytes, Packets, Errors, Dropped Figure
}

// DiskTraffic is a Cgroup's I/O on a block device.
type DiskTraffic struct {
	// Device is a path such as /dev/sda.
	Device                                 string
	Reads, Writes, ReadBytes, WrittenBytes uint64
}

// FileSystemUsage is a Cgroup's part of a file system.
type FileSystemUsage struct {
	Device                                       string
	UsedBytes, CapacityBytes, Inodes, FreeInodes Figure
}
