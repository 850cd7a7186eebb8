package process

import (
	"context"
	"time"

	"github.com/prometheus/procfs"
)

// clockTick is the unit of CPU time in /proc on every architecture that we build for.
const clockTick = 10 * time.Millisecond

// measure counts the children that a process has reaped too, or a shell script would use nothing.
func measure(_ context.Context, pid int) (cpu time.Duration, resident uint64, err error) {
	proc, err := procfs.NewProc(pid)
	if err != nil {
		return 0, 0, err
	}
	stat, err := proc.Stat()
	if err != nil {
		return 0, 0, err
	}
	ticks := int64(stat.UTime) + int64(stat.STime) + int64(stat.CUTime) + int64(stat.CSTime)
	return time.Duration(ticks) * clockTick, uint64(stat.ResidentMemory()), nil
}
