package process

import (
	"context"

	"github.com/vkubelet/vkubelet/provider/keeper"
	"github.com/vkubelet/vkubelet/provider/supervisor"
)

// Usage sums over each container's process tree. Pages that its processes share
// count once for each.
func (r *hostRuntime) Usage(ctx context.Context, containers []supervisor.Container) (map[string]supervisor.Usage, error) {
	members := make([]keeper.Member, len(containers))
	for i, c := range containers {
		members[i] = keeper.Member{PID: c.PID, Marker: r.marker(c)}
	}
	trees, err := keeper.Members(members)
	if err != nil {
		return nil, err
	}
	usage := make(map[string]supervisor.Usage, len(containers))
	for i, pids := range trees {
		sum := supervisor.Usage{CPUVolatile: true}
		for _, pid := range pids {
			// An error means that the process has ended since the scan.
			if cpu, resident, err := measure(ctx, pid); err == nil {
				sum.CPUNanoseconds += uint64(cpu)
				sum.RSSBytes += resident
				sum.Processes++
			}
		}
		if sum.Processes > 0 {
			sum.MemoryBytes, sum.WorkingSetBytes = sum.RSSBytes, sum.RSSBytes
			usage[containers[i].ID] = sum
		}
	}
	return usage, nil
}
