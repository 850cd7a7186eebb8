//go:build linux

package cgroup

import (
	"fmt"
	"strconv"

	"github.com/moby/sys/userns"
	"github.com/opencontainers/runtime-spec/specs-go"
	"golang.org/x/sys/unix"
	v1 "k8s.io/api/core/v1"
)

// Resources is the part of a container's OCI spec that sets its limits. It is never nil.
func (t *Tree) Resources(pod *v1.Pod, c *v1.Container) *specs.LinuxResources {
	l := containerLimits(pod, c)
	r := &specs.LinuxResources{CPU: &specs.LinuxCPU{}}
	if l.quota != unlimited {
		r.CPU.Quota, r.CPU.Period = &l.quota, new(uint64(period))
	}
	if l.memory != unlimited {
		r.Memory = &specs.LinuxMemory{Limit: &l.memory}
	}
	if !t.fs.unified {
		r.CPU.Shares = new(uint64(l.shares))
		if r.Memory != nil && t.fs.swap {
			r.Memory.Swap = new(l.memory)
		}
		return r
	}
	// Runtimes differ in how they turn shares into a weight, and Resize must agree with them.
	r.Unified = map[string]string{"cpu.weight": strconv.FormatInt(weightOf(l.shares), 10), "memory.oom.group": "1"}
	if t.fs.swap {
		r.Unified["memory.swap.max"] = "0"
	}
	return r
}

// OOMScoreAdj is the kubelet's value for the container, or the lowest that this process may set.
func (t *Tree) OOMScoreAdj(pod *v1.Pod, c *v1.Container) int {
	return max(oomScore(pod, c, t.memoryCapacity), t.leastOOMScore)
}

// leastOOMScore is this process's own, unless it has the privilege to go lower.
func leastOOMScore() (int, error) {
	var sets [2]unix.CapUserData
	if err := unix.Capget(&unix.CapUserHeader{Version: unix.LINUX_CAPABILITY_VERSION_3}, &sets[0]); err != nil {
		return 0, fmt.Errorf("reading this process's capabilities: %w", err)
	}
	if sets[0].Effective&(1<<unix.CAP_SYS_RESOURCE) != 0 && !userns.RunningInUserNS() {
		return -1000, nil
	}
	text, err := readText("/proc/self/oom_score_adj")
	if err != nil {
		return 0, err
	}
	return strconv.Atoi(text)
}
