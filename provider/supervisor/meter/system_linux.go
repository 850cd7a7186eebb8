package meter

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
	// KnowsSharedMemory says whether the system reports what a process shares with others.
	KnowsSharedMemory = true
)

// MeasureAll measures every process of the PID namespace.
func (p Procfs) MeasureAll(ctx context.Context) (Tree, error) {
	fs, err := procfs.NewFS(string(p))
	if err != nil {
		return Tree{}, err
	}
	all, err := fs.AllProcs()
	pids := make([]int, len(all))
	for i, proc := range all {
		pids[i] = proc.PID
	}
	return p.Measure(ctx, pids), err
}

// measure counts the CPU time of the children that a process has reaped too, or a shell
// script would use nothing. It leaves out the pages of files, which the kernel would drop
// to keep a cgroup within its limit.
func (p Procfs) measure(_ context.Context, pid int) (process, error) {
	fs, err := procfs.NewFS(string(p))
	if err != nil {
		return process{}, err
	}
	proc, err := fs.Proc(pid)
	if err != nil {
		return process{}, err
	}
	stat, err := proc.Stat()
	if err != nil {
		return process{}, err
	}
	status, err := proc.NewStatus()
	ticks := int64(stat.UTime) + int64(stat.STime) + int64(stat.CUTime) + int64(stat.CSTime)
	return process{
		pid: pid, cpu: time.Duration(ticks) * clockTick,
		resident: status.RssAnon + status.RssShmem + status.VmSwap, shared: status.RssShmem,
	}, err
}

// proportionalMemory is measure's figure, but with each page divided among the processes that share it.
func (p Procfs) proportionalMemory(pid int) (bytes uint64, err error) {
	path := fmt.Sprintf("%s/%d/smaps_rollup", p, pid)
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
