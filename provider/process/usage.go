package process

import (
	"context"
	"slices"

	"k8s.io/apimachinery/pkg/types"

	"github.com/vkubelet/vkubelet/provider/process/launch"
	"github.com/vkubelet/vkubelet/provider/supervisor"
	"github.com/vkubelet/vkubelet/provider/supervisor/meter"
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
		if used := measureTree(ctx, withoutCgroup[i].Pod.UID, pids).Usage(); used.Processes > 0 {
			usage[withoutCgroup[i].ID] = used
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

// measureTree leaves out the container's launchers.
func measureTree(ctx context.Context, pod types.UID, pids []int) meter.Tree {
	return meter.OwnProcfs.Measure(ctx, slices.DeleteFunc(slices.Clone(pids), func(pid int) bool { return launch.IsLauncher(pid, string(pod)) }))
}
