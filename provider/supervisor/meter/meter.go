// Package meter measures a container that has no cgroup, by summing over its processes.
package meter

import (
	"context"
	"time"

	"github.com/vkubelet/vkubelet/provider/supervisor"
)

const (
	// MemoryPeriod is how often a container is held against its memory limit.
	MemoryPeriod = 500 * time.Millisecond
	// ConfirmDelay separates the two measurements that a kill requires. Until it calls
	// exec, a child of vfork shows all its parent's memory as its own.
	ConfirmDelay = 100 * time.Millisecond
)

// Procfs is the folder of the proc file system that gives PIDs their meaning. macOS ignores it.
type Procfs string

// OwnProcfs is that of the caller's PID namespace.
const OwnProcfs Procfs = "/proc"

// process is what one process consumes.
type process struct {
	pid int
	cpu time.Duration
	// resident counts in full the pages that the process shares with others.
	resident uint64
	// shared is the part of that which is shared memory, such as a file of a tmpfs.
	shared uint64
}

// Tree is the processes of a container.
type Tree struct {
	procfs    Procfs
	processes []process
}

// Measure leaves out the processes that have ended.
func (p Procfs) Measure(ctx context.Context, pids []int) Tree {
	tree := Tree{procfs: p}
	for _, pid := range pids {
		if used, err := p.measure(ctx, pid); err == nil {
			tree.processes = append(tree.processes, used)
		}
	}
	return tree
}

// Resident counts a page once for each process that has it. It is cheap, and no less than Memory.
func (t Tree) Resident() (bytes uint64) {
	for _, p := range t.processes {
		bytes += p.resident
	}
	return bytes
}

// Shared is the part of Resident that is shared memory.
func (t Tree) Shared() (bytes uint64) {
	for _, p := range t.processes {
		bytes += p.shared
	}
	return bytes
}

// MemoryRange bounds the memory in use. The bounds are equal if the system reports what each process shares.
type MemoryRange struct{ AtLeast, AtMost uint64 }

// Memory counts a page that the processes share once. It is slow, as the kernel walks their pages.
func (t Tree) Memory() MemoryRange {
	if len(t.processes) == 1 {
		return MemoryRange{t.Resident(), t.Resident()}
	}
	var known, unknown, largest uint64
	for _, p := range t.processes {
		if share, err := t.procfs.proportionalMemory(p.pid); err == nil {
			known += share
		} else {
			unknown += p.resident
			largest = max(largest, p.resident)
		}
	}
	return MemoryRange{AtLeast: max(known, largest), AtMost: known + unknown}
}

// Usage has no Processes if all of them have ended.
func (t Tree) Usage() supervisor.Usage {
	bytes := t.Memory().AtMost
	sum := supervisor.Usage{
		CPUVolatile: true, MemoryBytes: bytes, WorkingSetBytes: bytes, RSSBytes: bytes, Processes: uint64(len(t.processes)),
	}
	for _, p := range t.processes {
		sum.CPUNanoseconds += uint64(p.cpu)
	}
	return sum
}
