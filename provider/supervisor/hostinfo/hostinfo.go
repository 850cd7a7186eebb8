// Package hostinfo describes and measures the machine, for providers that run pods on it.
package hostinfo

import (
	"context"
	"errors"
	"fmt"
	"io/fs"
	"os"
	"runtime"
	"strings"
	"time"

	"github.com/shirou/gopsutil/v4/cpu"
	"github.com/shirou/gopsutil/v4/disk"
	"github.com/shirou/gopsutil/v4/host"
	"github.com/shirou/gopsutil/v4/mem"
	v1 "k8s.io/api/core/v1"
	"k8s.io/apimachinery/pkg/api/resource"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	stats "k8s.io/kubelet/pkg/apis/stats/v1alpha1"

	"github.com/vkubelet/vkubelet/provider"
	"github.com/vkubelet/vkubelet/provider/supervisor/proc"
)

// defaultPods is the kubelet's default.
const defaultPods = 110

// Node describes the machine. Its ephemeral storage is the file system that holds dir.
func Node(ctx context.Context, dir string) (provider.NodeInfo, error) {
	memory, storage, err := memoryAndStorage(ctx, dir)
	if err != nil {
		return provider.NodeInfo{}, err
	}
	// These only inform, and a minimal host lacks some of them.
	machineID, systemUUID := identify(os.DirFS("/"))
	if runtime.GOOS != "linux" {
		systemUUID, _ = host.HostIDWithContext(ctx)
		machineID = systemUUID
	}
	bootID, _ := proc.BootID()
	kernel, _ := host.KernelVersionWithContext(ctx)
	platform, _, release, _ := host.PlatformInformationWithContext(ctx)
	return provider.NodeInfo{
		OS:           runtime.GOOS,
		Architecture: runtime.GOARCH,
		Capacity: v1.ResourceList{
			v1.ResourceCPU:              *resource.NewQuantity(int64(runtime.NumCPU()), resource.DecimalSI),
			v1.ResourceMemory:           *resource.NewQuantity(int64(memory.Total), resource.BinarySI),
			v1.ResourceEphemeralStorage: *resource.NewQuantity(int64(storage.Total), resource.BinarySI),
			v1.ResourcePods:             *resource.NewQuantity(defaultPods, resource.DecimalSI),
		},
		System: v1.NodeSystemInfo{
			MachineID:     machineID,
			SystemUUID:    systemUUID,
			BootID:        bootID,
			KernelVersion: kernel,
			OSImage:       strings.TrimSpace(platform + " " + release),
		},
	}, nil
}

// identify reads the files that the kubelet does, in its order.
func identify(root fs.FS) (machineID, systemUUID string) {
	first := func(paths ...string) string {
		for _, path := range paths {
			if content, err := fs.ReadFile(root, path); err == nil {
				return strings.TrimSpace(strings.TrimRight(string(content), "\x00"))
			}
		}
		return ""
	}
	return first("etc/machine-id", "var/lib/dbus/machine-id"),
		first("sys/class/dmi/id/product_uuid", "proc/device-tree/system-id", "proc/device-tree/vm,uuid", "etc/machine-id")
}

// Stats measures the machine, and the file system that holds dir. It leaves out
// the rate of CPU use, which takes two readings.
func Stats(ctx context.Context, dir string) (stats.NodeStats, error) {
	memory, storage, err := memoryAndStorage(ctx, dir)
	if err != nil {
		return stats.NodeStats{}, err
	}
	times, err := cpu.TimesWithContext(ctx, false)
	if err == nil && len(times) == 0 {
		// The library gives no error for a /proc/stat that it cannot read.
		err = errors.New("the system gives none")
	}
	if err != nil {
		return stats.NodeStats{}, fmt.Errorf("reading the host's CPU time: %w", err)
	}
	boot, err := host.BootTimeWithContext(ctx)
	if err != nil {
		return stats.NodeStats{}, fmt.Errorf("reading the host's boot time: %w", err)
	}
	busy := times[0].User + times[0].Nice + times[0].System + times[0].Irq + times[0].Softirq
	now := metav1.Now()
	return stats.NodeStats{
		StartTime: metav1.Unix(int64(boot), 0),
		CPU:       &stats.CPUStats{Time: now, UsageCoreNanoSeconds: new(uint64(busy * float64(time.Second)))},
		Memory: &stats.MemoryStats{
			Time:            now,
			AvailableBytes:  &memory.Available,
			UsageBytes:      new(memory.Total - memory.Free),
			WorkingSetBytes: new(memory.Total - memory.Available),
		},
		Fs: &stats.FsStats{
			Time:           now,
			AvailableBytes: &storage.Free,
			CapacityBytes:  &storage.Total,
			UsedBytes:      &storage.Used,
			InodesFree:     &storage.InodesFree,
			Inodes:         &storage.InodesTotal,
			InodesUsed:     &storage.InodesUsed,
		},
	}, nil
}

func memoryAndStorage(ctx context.Context, dir string) (*mem.VirtualMemoryStat, *disk.UsageStat, error) {
	memory, err := mem.VirtualMemoryWithContext(ctx)
	if err != nil {
		return nil, nil, fmt.Errorf("reading the host's memory: %w", err)
	}
	storage, err := disk.UsageWithContext(ctx, dir)
	if err != nil {
		return nil, nil, fmt.Errorf("reading the size of %s: %w", dir, err)
	}
	return memory, storage, nil
}
