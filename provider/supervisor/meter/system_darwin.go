package meter

import (
	"context"
	"errors"
	"time"

	psutil "github.com/shirou/gopsutil/v4/process"
)

// KnowsSharedMemory says whether the system reports what a process shares with others.
const KnowsSharedMemory = false

func (Procfs) measure(ctx context.Context, pid int) (process, error) {
	proc := psutil.Process{Pid: int32(pid)}
	times, err := proc.TimesWithContext(ctx)
	if err != nil {
		return process{}, err
	}
	memory, err := proc.MemoryInfoWithContext(ctx)
	if err != nil {
		return process{}, err
	}
	return process{pid: pid, cpu: time.Duration((times.User + times.System) * float64(time.Second)), resident: memory.RSS}, nil
}

func (Procfs) proportionalMemory(int) (uint64, error) { return 0, errors.ErrUnsupported }
