//go:build linux

package cgroup

import (
	"context"
	"path"

	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	stats "k8s.io/kubelet/pkg/apis/stats/v1alpha1"

	"github.com/vkubelet/vkubelet/provider"
	"github.com/vkubelet/vkubelet/provider/supervisor"
	"github.com/vkubelet/vkubelet/provider/supervisor/hostinfo"
)

// Meter takes one round of the measurements that monitoring asks for. It is not safe for concurrent use.
type Meter struct {
	tree *Tree
	// pods reads the tree, and host the roots of the hierarchies, which the tree may lie far below.
	pods, host *reader
}

// Meter begins a round of measurements.
func (t *Tree) Meter() *Meter {
	pods := t.fs.newReader()
	host := *pods
	host.fs.place = place{}
	return &Meter{tree: t, pods: pods, host: &host}
}

// Meter is Tree.Meter.
func (h *HostTree) Meter() *Meter { return h.tree.Meter() }

// measure fills in the figures of the group that c.ID names, and reports whether that exists.
func (r *reader) measure(c *provider.Cgroup) bool {
	c.Memory, c.OOMKills = r.readMemory(c.ID)
	c.CPU = r.readCPU(c.ID)
	r.readTasks(c.ID, c)
	r.readPressure(c.ID, c)
	switch {
	case c.ID == "/":
		c.Disks = r.readHostDisks()
	case r.fs.unified:
		c.Disks = r.readDisksV2(c.ID)
	case c.Name != "":
		// Above the containers, v1's counters would fall whenever one ends.
		c.Disks = r.readDisksV1(c.ID)
	}
	if c.Name == "" {
		// Under v1 only a container's own group counts them.
		c.OOMKills = provider.Figure{}
	}
	return c.Memory.Usage.Known || c.CPU.Nanoseconds.Known
}

// Host measures the machine. Its one Cgroup is the root, and there is room for those of the pods.
func (m *Meter) Host(ctx context.Context, pods []supervisor.MeasuredPod) (*provider.CgroupMetrics, error) {
	machine, booted, err := hostinfo.Machine(ctx)
	if err != nil {
		return nil, err
	}
	root := provider.Cgroup{ID: "/", StartTime: booted, Interfaces: hostinfo.Interfaces()}
	m.host.measure(&root)
	// Dashboards divide by it, and cAdvisor gives the same.
	root.Memory.Limit = machine.MemoryBytes
	// The root, the classes, and each pod with its sandbox and its containers.
	count := 4
	for _, p := range pods {
		count += 2 + len(p.Runs)
	}
	return &provider.CgroupMetrics{Machine: machine, Cgroups: append(make([]provider.Cgroup, 0, count), root)}, nil
}

// Classes measures all the pods together, and those of the two lower QoS classes.
func (m *Meter) Classes() (groups []provider.Cgroup) {
	for _, class := range []string{"", burstable, bestEffort} {
		if c := (provider.Cgroup{ID: path.Join(m.tree.top, class)}); m.pods.measure(&c) {
			groups = append(groups, c)
		}
	}
	return groups
}

// Pod measures a pod's group, and reports whether it has one.
func (m *Meter) Pod(p supervisor.MeasuredPod) (c provider.Cgroup, found bool) {
	c = provider.Cgroup{ID: m.tree.podGroup(p.Pod), Namespace: p.Pod.Namespace, Pod: p.Pod.Name}
	if p.Pod.Status.StartTime != nil {
		c.StartTime = p.Pod.Status.StartTime.Time
	}
	found = m.pods.measure(&c)
	c.OOMKills = provider.Measured(p.OOMKilledRuns)
	return c, found
}

// Container measures a run's group, and reports whether it has one. The names are set either way.
func (m *Meter) Container(run supervisor.MeasuredRun) (c provider.Cgroup, found bool) {
	c = provider.Cgroup{
		ID: m.tree.ContainerPath(run.Pod, run.ContainerID), Namespace: run.Pod.Namespace, Pod: run.Pod.Name,
		Name: run.ContainerID, Image: run.Image, Container: run.Spec.Name, StartTime: run.StartedAt,
	}
	found = m.pods.measure(&c)
	return c, found
}

// Sandbox names the pod's sandbox. If that has a pause container, it gives the memory of the one with
// this ID, and none of the counters, which would start afresh if the container were replaced.
func (m *Meter) Sandbox(p supervisor.MeasuredPod, pauseID string) provider.Cgroup {
	c := provider.Cgroup{
		ID: m.tree.ContainerPath(p.Pod, p.Sandbox), Namespace: p.Pod.Namespace, Pod: p.Pod.Name, Name: p.Sandbox, Image: provider.SandboxImage,
	}
	if hasPause(p.Pod) {
		used, _ := m.pods.readMemory(m.tree.ContainerPath(p.Pod, pauseID))
		c.Memory = provider.CgroupMemory{Usage: used.Usage, WorkingSet: used.WorkingSet, RSS: used.RSS, Cache: used.Cache}
	}
	return c
}

// CompleteNode adds the host's page faults and pressure to a summary.
func (m *Meter) CompleteNode(node *stats.NodeStats) {
	var memory provider.CgroupMemory
	memory, node.IO = m.host.complete("/", node.CPU, node.Memory)
	if node.Memory != nil {
		node.Memory.RSSBytes = memory.RSS.Pointer()
	}
}

// AllPods measures the pods together, as the system container of a summary.
func (m *Meter) AllPods(summary *stats.Summary) stats.ContainerStats {
	now, group := metav1.Now(), m.tree.top
	var nanoCores uint64
	for _, pod := range summary.Pods {
		nanoCores += *pod.CPU.UsageNanoCores
	}
	all := stats.ContainerStats{
		Name: stats.SystemContainerPods, StartTime: summary.Node.StartTime, Memory: &stats.MemoryStats{Time: now},
		CPU: &stats.CPUStats{Time: now, UsageNanoCores: &nanoCores, UsageCoreNanoSeconds: m.pods.readCPU(group).Nanoseconds.Pointer()},
	}
	var memory provider.CgroupMemory
	memory, all.IO = m.pods.complete(group, all.CPU, all.Memory)
	setUsage(all.Memory, memory)
	all.Swap = swapStats(memory)
	return all
}

// CompletePod adds the page faults, swap and pressure of a pod and its containers to a summary.
func (m *Meter) CompletePod(p supervisor.PodSummary) {
	var memory provider.CgroupMemory
	memory, p.Stats.IO = m.pods.complete(m.tree.podGroup(p.Pod), p.Stats.CPU, p.Stats.Memory)
	p.Stats.Swap = swapStats(memory)
	// A run that the process provider has adopted may be outside the pod's group.
	whole := memory.WorkingSet.Known
	for _, run := range p.Runs {
		if c := p.StatsOf(run); c != nil {
			var own provider.CgroupMemory
			own, c.IO = m.pods.complete(m.tree.ContainerPath(p.Pod, run.ContainerID), c.CPU, c.Memory)
			c.Swap = swapStats(own)
			whole = whole && own.Usage.Known
		}
	}
	if whole {
		// The group also holds what ended containers have left in a volume in memory.
		setUsage(p.Stats.Memory, memory)
	}
}

// complete adds to those of cpu and memory that are not nil.
func (r *reader) complete(group string, cpu *stats.CPUStats, memory *stats.MemoryStats) (provider.CgroupMemory, *stats.IOStats) {
	var c provider.Cgroup
	c.Memory, _ = r.readMemory(group)
	r.readPressure(group, &c)
	if cpu != nil {
		cpu.PSI = c.CPUPressure
	}
	if memory != nil {
		memory.PageFaults, memory.MajorPageFaults, memory.PSI = c.Memory.PageFaults.Pointer(), c.Memory.MajorPageFaults.Pointer(), c.MemoryPressure
	}
	if c.IOPressure == nil {
		return c.Memory, nil
	}
	return c.Memory, &stats.IOStats{Time: metav1.Now(), PSI: c.IOPressure}
}

// setUsage leaves out what is available where there is no limit.
func setUsage(to *stats.MemoryStats, memory provider.CgroupMemory) {
	to.UsageBytes, to.WorkingSetBytes, to.RSSBytes = memory.Usage.Pointer(), memory.WorkingSet.Pointer(), memory.RSS.Pointer()
	if limit := memory.Limit.Value; limit > 0 && memory.WorkingSet.Known {
		to.AvailableBytes = new(limit - min(limit, memory.WorkingSet.Value))
	}
}

func swapStats(memory provider.CgroupMemory) *stats.SwapStats {
	if !memory.Swap.Known {
		return nil
	}
	swap := &stats.SwapStats{Time: metav1.Now(), SwapUsageBytes: memory.Swap.Pointer()}
	if limit := memory.SwapLimit.Value; limit > 0 {
		swap.SwapAvailableBytes = new(limit - min(limit, memory.Limit.Value+memory.Swap.Value))
	}
	return swap
}
