//go:build linux

package cgroup

import (
	"path/filepath"
	"strings"

	v1 "k8s.io/api/core/v1"

	"github.com/vkubelet/vkubelet/provider/supervisor"
)

// Usage measures a container.
func (t *Tree) Usage(pod *v1.Pod, id string) (supervisor.Usage, error) {
	group := t.ContainerPath(pod, id)
	used, err := t.fs.memory(group)
	if err != nil {
		return used, err
	}
	if used.CPUNanoseconds, err = t.fs.cpuTime(group); err != nil {
		return used, err
	}
	pids, err := processes(t.fs.dir("pids", group))
	used.Processes = uint64(len(pids))
	return used, err
}

// PodWorkingSet is in bytes, and includes the pod's volumes in memory.
func (t *Tree) PodWorkingSet(pod *v1.Pod) (int64, error) {
	used, err := t.fs.memory(t.podGroup(pod))
	return int64(used.WorkingSetBytes), err
}

// MemoryAvailable is how many bytes the pods together may still take.
func (t *Tree) MemoryAvailable() (int64, error) {
	used, err := t.fs.memory(t.top)
	return max(t.all.memory-int64(used.WorkingSetBytes), 0), err
}

// OOMKilled reports whether the kernel killed a process of the container for lack of
// memory. Ask before the runtime deletes the container's group.
func (t *Tree) OOMKilled(pod *v1.Pod, id string) bool {
	kills, err := readKeys(t.fs.file(t.ContainerPath(pod, id), t.fs.byVersion("memory.oom_control", "memory.events")), "oom_kill")
	return err == nil && kills[0] > 0
}

// memory fills in the figures for memory alone.
func (c cgroupfs) memory(group string) (supervisor.Usage, error) {
	total, err := readNumber(c.file(group, c.byVersion("memory.usage_in_bytes", "memory.current")))
	if err != nil {
		return supervisor.Usage{}, err
	}
	stat, err := readKeys(c.file(group, "memory.stat"), c.byVersion("total_inactive_file", "inactive_file"), c.byVersion("total_rss", "anon"))
	if err != nil {
		return supervisor.Usage{}, err
	}
	bytes := uint64(total)
	return supervisor.Usage{MemoryBytes: bytes, WorkingSetBytes: bytes - min(bytes, stat[0]), RSSBytes: stat[1]}, nil
}

func (c cgroupfs) cpuTime(group string) (nanoseconds uint64, err error) {
	if !c.unified {
		used, err := readNumber(c.file(group, "cpuacct.usage"))
		return uint64(used), err
	}
	stat, err := readKeys(c.file(group, "cpu.stat"), "usage_usec")
	if err != nil {
		return 0, err
	}
	return stat[0] * 1000, nil
}

// processes lists the IDs of those that are directly in a group's folder.
func processes(dir string) ([]string, error) {
	text, err := readText(filepath.Join(dir, "cgroup.procs"))
	return strings.Fields(text), err
}

// PIDs lists a container's processes, by their names in /proc.
func (t *Tree) PIDs(pod *v1.Pod, id string) ([]string, error) {
	return processes(t.fs.dir("pids", t.ContainerPath(pod, id)))
}
