package main

import (
	"context"
	"errors"
	"fmt"
	"runtime"

	"github.com/shirou/gopsutil/v4/cpu"
	"github.com/shirou/gopsutil/v4/host"
	"github.com/shirou/gopsutil/v4/load"
	"github.com/shirou/gopsutil/v4/mem"
)

// setting is the machine, as a suite began.
type setting struct {
	Processor string  `json:"processor"`
	Cores     int     `json:"cores"`
	MemoryGiB float64 `json:"memory_gib"`
	Kernel    string  `json:"kernel"`
	Load      float64 `json:"load"`
}

func describeSetting(ctx context.Context) (setting, error) {
	processors, cpuErr := cpu.InfoWithContext(ctx)
	installed, memoryErr := mem.VirtualMemoryWithContext(ctx)
	kernel, kernelErr := host.KernelVersionWithContext(ctx)
	average, loadErr := load.AvgWithContext(ctx)
	if err := errors.Join(cpuErr, memoryErr, kernelErr, loadErr); err != nil {
		return setting{}, fmt.Errorf("describing the machine: %w", err)
	}
	s := setting{
		Processor: runtime.GOARCH, Cores: runtime.NumCPU(), MemoryGiB: float64(installed.Total) / (1 << 30),
		Kernel: kernel, Load: average.Load1,
	}
	if len(processors) > 0 {
		s.Processor = processors[0].ModelName
	}
	return s, nil
}

func (s setting) String() string {
	return fmt.Sprintf("%d cores (%s), %.0f GiB, Linux %s; load %.1f at the start.", s.Cores, s.Processor, s.MemoryGiB, s.Kernel, s.Load)
}
