// Package evict ends pods when the node runs short of memory or disk, and when a pod
// stores more than its limits allow. It follows the kubelet's hard eviction thresholds.
package evict

import (
	"time"

	v1 "k8s.io/api/core/v1"
	"k8s.io/apimachinery/pkg/api/resource"
)

// Thresholds say how much must stay free. Zero turns a threshold off.
type Thresholds struct {
	// MemoryBytes applies to the host, and to what the pods together may use.
	MemoryBytes int64
	// DiskPercent applies to the space on the state directory's file system, and half of it to the inodes.
	DiskPercent int
	// DiskBytes, when set, replaces DiskPercent for space.
	DiskBytes int64
	// Transition is how long a Node condition stays after the pressure has gone.
	Transition time.Duration
}

// Reserved is what the thresholds take from the node's allocatable resources.
func (t Thresholds) Reserved(capacity v1.ResourceList) v1.ResourceList {
	reserved := v1.ResourceList{}
	for name, bytes := range map[v1.ResourceName]int64{
		v1.ResourceMemory:           t.MemoryBytes,
		v1.ResourceEphemeralStorage: t.Disk(capacity.StorageEphemeral().Value()),
	} {
		if bytes > 0 {
			reserved[name] = *resource.NewQuantity(bytes, resource.BinarySI)
		}
	}
	return reserved
}

// Disk is the space that must stay free on a disk of this capacity.
func (t Thresholds) Disk(capacity int64) int64 {
	if t.DiskBytes > 0 {
		return t.DiskBytes
	}
	return percent(capacity, t.DiskPercent)
}

// Inodes is how many must stay free on a disk that has this many.
func (t Thresholds) Inodes(capacity int64) int64 { return percent(capacity, t.DiskPercent) / 2 }

// percent does not overflow on the vast capacities that some file systems claim.
func percent(total int64, parts int) int64 {
	return total/100*int64(parts) + total%100*int64(parts)/100
}
