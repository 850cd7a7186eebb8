package hostinfo

import (
	"context"
	"fmt"
	"io/fs"
	"os"
	"runtime"
	"strconv"
	"strings"
	"time"

	"github.com/shirou/gopsutil/v4/host"
	"github.com/shirou/gopsutil/v4/mem"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	stats "k8s.io/kubelet/pkg/apis/stats/v1alpha1"

	"github.com/vkubelet/vkubelet/provider"
	"github.com/vkubelet/vkubelet/provider/supervisor/proc"
)

// Machine describes a Linux host for /metrics/cadvisor, and says when it booted.
func Machine(ctx context.Context) (machine provider.Machine, booted time.Time, err error) {
	memory, err := mem.VirtualMemoryWithContext(ctx)
	if err != nil {
		return machine, booted, fmt.Errorf("reading the host's memory: %w", err)
	}
	machine = provider.Machine{
		Cores: provider.Measured(uint64(runtime.NumCPU())), MemoryBytes: provider.Measured(memory.Total), SwapBytes: provider.Measured(memory.SwapTotal),
	}
	machine.MachineID, machine.SystemUUID = identify(os.DirFS("/"))
	machine.BootID, _ = proc.BootID() // It only informs.
	if seconds, err := host.BootTimeWithContext(ctx); err == nil {
		booted = time.Unix(int64(seconds), 0)
	}
	return machine, booted, nil
}

// CompleteStats adds to what Stats gave the host's traffic, swap and number of tasks, where the system tells them.
func CompleteStats(ctx context.Context, node *stats.NodeStats) {
	node.Network = NetworkStats(Interfaces())
	node.Rlimit = taskLimit(os.DirFS("/proc"))
	if swap, err := mem.SwapMemoryWithContext(ctx); err == nil {
		node.Swap = &stats.SwapStats{Time: metav1.Now(), SwapUsageBytes: &swap.Used, SwapAvailableBytes: &swap.Free}
	}
}

// taskLimit counts threads, as each takes a PID.
func taskLimit(procfs fs.FS) *stats.RlimitStats {
	limit := &stats.RlimitStats{Time: metav1.Now()}
	for _, name := range []string{"sys/kernel/pid_max", "sys/kernel/threads-max"} {
		text, _ := fs.ReadFile(procfs, name)
		if most, err := strconv.ParseInt(strings.TrimSpace(string(text)), 10, 64); err == nil && (limit.MaxPID == nil || most < *limit.MaxPID) {
			limit.MaxPID = &most
		}
	}
	// The line reads as in "0.10 0.20 0.30 2/345 6789".
	load, _ := fs.ReadFile(procfs, "loadavg")
	_, rest, _ := strings.Cut(string(load), "/")
	word, _, _ := strings.Cut(rest, " ")
	tasks, err := strconv.ParseInt(word, 10, 64)
	if err != nil {
		return nil
	}
	limit.NumOfRunningProcesses = &tasks
	return limit
}
