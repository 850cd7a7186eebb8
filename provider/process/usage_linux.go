package process

import (
	"context"
	"errors"
	"fmt"
	"io"
	"os"
	"strings"
	"time"

	"github.com/prometheus/procfs"

	"github.com/vkubelet/vkubelet/provider/supervisor/proc"
)

const (
	// clockTick is the unit of CPU time in /proc on every architecture that we build for.
	clockTick = 10 * time.Millisecond
	// knowsSharedMemory says whether proportionalMemory works.
	knowsSharedMemory = true
)

// measure counts the CPU time of the children that a process has reaped too, or a shell
// script would use nothing. It leaves out the pages of files, which the kernel would drop
// to keep a cgroup within its limit.
func measure(_ context.Context, pid int) (processUsage, error) {
	proc, err := procfs.NewProc(pid)
	if err != nil {
		return processUsage{}, err
	}
	stat, err := proc.Stat()
	if err != nil {
		return processUsage{}, err
	}
	status, err := proc.NewStatus()
	ticks := int64(stat.UTime) + int64(stat.STime) + int64(stat.CUTime) + int64(stat.CSTime)
	return processUsage{
		pid: pid, cpu: time.Duration(ticks) * clockTick,
		resident: status.RssAnon + status.RssShmem + status.VmSwap, shared: status.RssShmem,
	}, err
}

// proportionalMemory is measure's figure, but with each page divided among the processes that share it.
func proportionalMemory(pid int) (bytes uint64, err error) {
	path := fmt.Sprintf("/proc/%d/smaps_rollup", pid)
	fd, err := proc.OpenFile(path)
	if err != nil {
		return 0, err
	}
	file := os.NewFile(uintptr(fd), path)
	defer file.Close()
	text, err := io.ReadAll(file)
	if err != nil {
		return 0, err
	}
	for _, field := range []string{"Pss_Anon", "Pss_Shmem", "SwapPss"} {
		_, rest, _ := strings.Cut(string(text), "\n"+field+":")
		var kibibytes uint64
		if _, err := fmt.Sscan(rest, &kibibytes); err != nil {
			return 0, errors.New(path + " lacks " + field)
		}
		bytes += kibibytes << 10
	}
	return bytes, nil
}
