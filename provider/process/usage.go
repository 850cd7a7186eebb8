package process

import (
	"context"
	"time"

	"k8s.io/apimachinery/pkg/types"

	"github.com/vkubelet/vkubelet/provider/process/launch"
	"github.com/vkubelet/vkubelet/provider/supervisor"
	"github.com/vkubelet/vkubelet/provider/supervisor/proc"
)

// Usage reads each container's cgroup or, if it has none, sums over its processes.
func (r *hostRuntime) Usage(ctx context.Context, containers []supervisor.Container) (map[string]supervisor.Usage, error) {
	usage := make(map[string]supervisor.Usage, len(containers))
	var withoutCgroup []supervisor.Container
	for _, c := range containers {
		if used, err := r.limits.cgroups.Usage(c); err == nil && used.Processes > 0 {
			usage[c.ID] = used
		} else {
			withoutCgroup = append(withoutCgroup, c)
		}
	}
	trees, err := r.processesOf(withoutCgroup)
	if err != nil {
		return nil, err
	}
	for i, pids := range trees {
		if tree := measureTree(ctx, withoutCgroup[i].Pod.UID, pids); len(tree) > 0 {
			usage[withoutCgroup[i].ID] = tree.usage()
		}
	}
	return usage, nil
}

// processesOf lists the processes of each container, those of its execs and hooks included.
func (r *hostRuntime) processesOf(containers []supervisor.Container) ([][]int, error) {
	if len(containers) == 0 {
		return nil, nil
	}
	members := make([]proc.Tree, len(containers))
	for i, c := range containers {
		members[i] = proc.Tree{PID: c.PID, Marker: r.marker(c)}
	}
	return proc.TreePIDs(members)
}

// processUsage is what one process consumes.
type processUsage struct {
	pid int
	cpu time.Duration
	// resident counts in full the pages that the process shares with others.
	resident uint64
	// shared is the part of that which is shared memory, such as a file of a tmpfs.
	shared uint64
}

// processTree is the processes of a container, without its launchers.
type processTree []processUsage

func measureTree(ctx context.Context, pod types.UID, pids []int) (tree processTree) {
	for _, pid := range pids {
		// An error means that the process has ended since the scan.
		if used, err := measure(ctx, pid); err == nil && !launch.IsLauncher(pid, string(pod)) {
			tree = append(tree, used)
		}
	}
	return tree
}

func (t processTree) resident() (bytes uint64) {
	for _, p := range t {
		bytes += p.resident
	}
	return bytes
}

func (t processTree) shared() (bytes uint64) {
	for _, p := range t {
		bytes += p.shared
	}
	return bytes
}

// memoryRange bounds the memory in use. The bounds are equal if the system reports what each process shares.
type memoryRange struct{ atLeast, atMost uint64 }

// memory counts a page that the processes share once. It is slow, as the kernel walks their pages.
func (t processTree) memory() memoryRange {
	if len(t) == 1 {
		return memoryRange{t[0].resident, t[0].resident}
	}
	var known, unknown, largest uint64
	for _, p := range t {
		if share, err := proportionalMemory(p.pid); err == nil {
			known += share
		} else {
			unknown += p.resident
			largest = max(largest, p.resident)
		}
	}
	return memoryRange{atLeast: max(known, largest), atMost: known + unknown}
}

func (t processTree) usage() supervisor.Usage {
	bytes := t.memory().atMost
	sum := supervisor.Usage{CPUVolatile: true, MemoryBytes: bytes, WorkingSetBytes: bytes, RSSBytes: bytes, Processes: uint64(len(t))}
	for _, p := range t {
		sum.CPUNanoseconds += uint64(p.cpu)
	}
	return sum
}
