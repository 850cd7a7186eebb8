package process

import (
	"context"
	"time"

	"github.com/shirou/gopsutil/v4/process"
)

func measure(ctx context.Context, pid int) (cpu time.Duration, resident uint64, err error) {
	proc := process.Process{Pid: int32(pid)}
	times, err := proc.TimesWithContext(ctx)
	if err != nil {
		return 0, 0, err
	}
	memory, err := proc.MemoryInfoWithContext(ctx)
	if err != nil {
		return 0, 0, err
	}
	return time.Duration((times.User + times.System) * float64(time.Second)), memory.RSS, nil
}
