package main

import (
	"context"
	"fmt"
	"slices"
	"time"

	"github.com/prometheus/procfs"
	"golang.org/x/sys/unix"
)

// usage is a sum over a contender's own processes.
type usage struct {
	// mebibytes is the proportional set size.
	mebibytes float64
	cpu       time.Duration
	at        time.Time
}

func (u usage) millicoresSince(earlier usage) float64 {
	return milliseconds(u.cpu-earlier.cpu) / u.at.Sub(earlier.at).Seconds()
}

func (c *contender) usageAfter(ctx context.Context, wait time.Duration) (usage, error) {
	if err := pause(ctx, wait); err != nil {
		return usage{}, err
	}
	return c.usage()
}

func (c *contender) usage() (usage, error) {
	processes, err := procfs.AllProcs()
	if err != nil {
		return usage{}, err
	}
	total := usage{at: time.Now()}
	for _, process := range processes {
		if executable, _ := process.Executable(); !slices.Contains(c.executables, executable) {
			continue
		}
		if err := total.add(process); err != nil {
			if executable, _ := process.Executable(); executable != "" { // Else it has just ended.
				return usage{}, fmt.Errorf("measuring %s: %w", executable, err)
			}
		}
	}
	if total.mebibytes == 0 {
		return usage{}, fmt.Errorf("no process of %s was found", c.name)
	}
	return total, nil
}

func (u *usage) add(process procfs.Proc) error {
	// A process's CPU clock is the scheduler's count in nanoseconds, as in schedstat,
	// but it keeps the share of threads that have ended. See clock_getcpuclockid(3).
	const schedulerClock = 2
	var own unix.Timespec
	if err := unix.ClockGettime(int32(^process.PID<<3|schedulerClock), &own); err != nil {
		return err
	}
	stat, err := process.Stat()
	if err != nil {
		return err
	}
	memory, err := process.ProcSMapsRollup()
	if err != nil {
		return err
	}
	// Children that have ended, such as CNI plugins, are counted only in ticks.
	const tick = 10 * time.Millisecond
	u.cpu += time.Duration(own.Nano()) + time.Duration(stat.CUTime+stat.CSTime)*tick
	u.mebibytes += float64(memory.Pss) / (1 << 20)
	return nil
}
