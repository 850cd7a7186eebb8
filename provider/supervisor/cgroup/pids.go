//go:build linux

package cgroup

import v1 "k8s.io/api/core/v1"

// PIDs lists a container's processes, by their names in /proc.
func (t *Tree) PIDs(pod *v1.Pod, id string) ([]string, error) {
	return processes(t.fs.dir("pids", t.ContainerPath(pod, id)))
}
