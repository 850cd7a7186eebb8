//go:build linux

package evict

import (
	"time"

	v1 "k8s.io/api/core/v1"

	"github.com/vkubelet/vkubelet/provider"
)

// shortage is a resource that is below its threshold.
type shortage struct {
	resource             v1.ResourceName
	threshold, available int64
}

// shortages lists the thresholds that are crossed, the most urgent first.
func (t Thresholds) shortages(s Supplies) []shortage {
	var found []shortage
	check := func(name v1.ResourceName, supply Supply, threshold int64) {
		if supply.Capacity > 0 && supply.Available < threshold {
			found = append(found, shortage{resource: name, threshold: threshold, available: supply.Available})
		}
	}
	check(v1.ResourceMemory, s.Memory, int64(t.MemoryBytes))
	check(v1.ResourceEphemeralStorage, s.Disk, t.Disk(s.Disk.Capacity))
	check(resourceInodes, s.Inodes, t.Inodes(s.Inodes.Capacity))
	return found
}

func (s shortage) condition() v1.NodeConditionType {
	if s.resource == v1.ResourceMemory {
		return v1.NodeMemoryPressure
	}
	return v1.NodeDiskPressure
}

// Pressure returns the Node conditions that are raised, and nil for the others.
func (m *Manager) Pressure() (memory, disk *provider.Problem) {
	m.mu.Lock()
	defer m.mu.Unlock()
	problem := func(condition v1.NodeConditionType, reason, message string) *provider.Problem {
		if _, raised := m.lastCrossed[condition]; !raised {
			return nil
		}
		return &provider.Problem{Reason: reason, Message: message}
	}
	return problem(v1.NodeMemoryPressure, "KubeletHasInsufficientMemory", "kubelet has insufficient memory available"),
		problem(v1.NodeDiskPressure, "KubeletHasDiskPressure", "kubelet has disk pressure")
}

// updateConditions reports whether any was raised or lowered.
func (m *Manager) updateConditions(shortages []shortage) (changed bool) {
	m.mu.Lock()
	defer m.mu.Unlock()
	now := time.Now()
	for _, s := range shortages {
		if _, raised := m.lastCrossed[s.condition()]; !raised {
			m.options.Log.Warn("the node is under pressure", "resource", s.resource, "available", s.available, "threshold", s.threshold)
			changed = true
		}
		m.lastCrossed[s.condition()] = now
	}
	for condition, last := range m.lastCrossed {
		if now.Sub(last) > m.options.Thresholds.Transition {
			m.options.Log.Info("the pressure on the node has gone", "condition", condition)
			delete(m.lastCrossed, condition)
			changed = true
		}
	}
	return changed
}
