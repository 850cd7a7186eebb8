package process

import (
	"context"
	"errors"
	"time"

	"github.com/shirou/gopsutil/v4/process"
)

// knowsSharedMemory says whether proportionalMemory works.
const knowsSharedMemory = false

func measure(ctx context.Context, pid int) (processUsage, error) {
	proc := process.Process{Pid: int32(pid)}
	times, err := proc.TimesWithContext(ctx)
	if err != nil {
		return processUsage{}, err
	}
	memory, err := proc.MemoryInfoWithContext(ctx)
	if err != nil {
		return processUsage{}, err
	}
	return processUsage{pid: pid, cpu: time.Duration((times.User + times.System) * float64(time.Second)), resident: memory.RSS}, nil
}

func proportionalMemory(int) (uint64, error) { return 0, errors.ErrUnsupported }
