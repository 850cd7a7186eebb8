//go:build linux

package apptainer

import (
	"context"
	"syscall"
	"time"

	v1 "k8s.io/api/core/v1"

	"github.com/vkubelet/vkubelet/provider/supervisor"
	"github.com/vkubelet/vkubelet/provider/supervisor/cgroup"
	"github.com/vkubelet/vkubelet/provider/supervisor/meter"
	"github.com/vkubelet/vkubelet/provider/supervisor/mount"
)

// Usage implements supervisor.UsageReader.
func (r *Runtime) Usage(ctx context.Context, containers []supervisor.Container) (map[string]supervisor.Usage, error) {
	usage := make(map[string]supervisor.Usage, len(containers))
	for _, c := range containers {
		if run := r.run(c.ID); run != nil {
			run.measure(ctx, func(tree meter.Tree) {
				if used := tree.Usage(); used.Processes > 0 {
					usage[c.ID] = used
				}
			})
		}
	}
	return usage, nil
}

// measure calls read with the processes of the container's own /proc, unless it has ended. So the
// compute node's other processes cost nothing.
func (r *run) measure(ctx context.Context, read func(meter.Tree)) {
	raw, err := r.procfs.SyscallConn()
	if err != nil {
		return
	}
	_ = raw.Control(func(fd uintptr) {
		if tree, err := meter.Procfs(mount.DescriptorPath(fd)).MeasureAll(ctx); err == nil {
			read(tree)
		}
	})
}

// enforceMemoryLimit kills the run if it outgrows its own limit. The job's cgroup holds only the pod's sum.
func (r *run) enforceMemoryLimit(c supervisor.Container) {
	limit := uint64(cgroup.ContainerLimit(c.Pod, c.Spec.Resources, v1.ResourceMemory))
	if limit == 0 {
		return
	}
	exceeds := func() (over bool) {
		r.measure(context.Background(), func(tree meter.Tree) { over = tree.Resident() > limit && tree.Memory().AtLeast > limit })
		return over
	}
	// A container with thousands of processes is measured less often, so that it costs little.
	const restFactor = 5
	for pause := meter.MemoryPeriod; r.outlives(pause); {
		began := time.Now()
		if exceeds() && r.outlives(meter.ConfirmDelay) && exceeds() {
			r.log.Warn("killing a container that exceeds its memory limit")
			r.oomKilled.Store(true)
			_ = r.signal(syscall.SIGKILL) // Apptainer is killed next in any case.
			return
		}
		pause = max(meter.MemoryPeriod, restFactor*time.Since(began))
	}
}

// outlives waits, and reports whether the run is still there.
func (r *run) outlives(pause time.Duration) bool {
	select {
	case <-time.After(pause):
		return true
	case <-r.apptainer.exited:
		return false
	}
}
