// Package cgroup keeps pods within their CPU, memory and process limits, on cgroup
// v2, v1 and hybrid hosts.
//
// It writes to cgroupfs directly, in a tree of its own outside any systemd unit:
//
//	/vkubelet-<node>/{burstable/,besteffort/,}pod<uid>/<container id>
//
// In a Tree, the OCI runtime makes and deletes the last level. A HostTree does that
// itself, and may lie in a group that is delegated to an ordinary user.
//
// It does not use github.com/opencontainers/cgroups. That library's managers each own one
// group, and enable every controller from the root down, while this package sizes a tree and
// may have only part of a delegated one. The library also turns shares into weights by another
// formula, which would change those of running pods; reads a missing statistic as zero; and
// removes a group without killing what is in it. The few helpers that would fit link D-Bus.
package cgroup

import v1 "k8s.io/api/core/v1"

// Options describe the node.
type Options struct {
	// Name is the node's.
	Name string
	// PodPIDs is the most processes and threads in a pod; zero means no limit.
	PodPIDs int64
	// Pods together get the CPU and memory of Capacity, less Reserved.
	Capacity, Reserved v1.ResourceList
}
