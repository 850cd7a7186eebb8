package process

import (
	"context"
	"errors"
	"os"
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

func shareByDefault(*os.File) error { return nil }

func tmpfsPlaces(string) []string { return nil }

func forbidsPrograms(string) bool { return false }

// removeIPC does nothing, as macOS lists System V objects only through a private interface.
func removeIPC(uint32, func(ipcObject) bool) error { return nil }

func openCgroups(*hostRuntime) cgroups { return noCgroups{errors.New("macOS has no cgroups")} }
