package cadvisor

import (
	"fmt"
	"slices"

	v1 "k8s.io/api/core/v1"
	stats "k8s.io/kubelet/pkg/apis/stats/v1alpha1"

	"github.com/vkubelet/vkubelet/provider"
)

// FromSummary presents the figures of a provider that has no cgroups to read. The specs of
// the node's pods give the images, by which queries select containers.
func FromSummary(summary *stats.Summary, podNamed func(namespace, name string) (*v1.Pod, bool)) *provider.CgroupMetrics {
	metrics := &provider.CgroupMetrics{}
	// A provider may list a pod or a container twice, and a series must be given once.
	seen := map[string]bool{}
	add := func(c cgroup) {
		if !seen[c.ID] {
			seen[c.ID] = true
			metrics.Cgroups = append(metrics.Cgroups, c)
		}
	}
	node := summary.Node
	root := withUsage(cgroup{ID: "/", StartTime: node.StartTime.Time}, node.CPU, node.Memory, node.Swap)
	root.Interfaces = interfacesOf(node.Network)
	add(root)

	for _, pod := range summary.Pods {
		ref := pod.PodRef
		names := cgroup{ID: fmt.Sprintf("/%s/%s/pod%s", ref.Namespace, ref.Name, ref.UID), Namespace: ref.Namespace, Pod: ref.Name}
		own := withUsage(names, pod.CPU, pod.Memory, pod.Swap)
		own.StartTime = pod.StartTime.Time
		add(own)
		if interfaces := interfacesOf(pod.Network); len(interfaces) > 0 {
			sandbox := names
			sandbox.ID += "/" + provider.SandboxImage
			sandbox.Name, sandbox.Image = nameOf(ref, provider.SandboxImage), provider.SandboxImage
			sandbox.Interfaces = interfaces
			add(sandbox)
		}
		spec, _ := podNamed(ref.Namespace, ref.Name)
		for _, container := range pod.Containers {
			c := withUsage(names, container.CPU, container.Memory, container.Swap)
			c.StartTime = container.StartTime.Time
			c.Container, c.Image = container.Name, imageOf(spec, container.Name)
			// A restart resets the counters, and so begins new series.
			run := fmt.Sprintf("%s_%d", container.Name, unixTime(c.StartTime).Value)
			c.ID += "/" + run
			c.Name = nameOf(ref, run)
			add(c)
		}
	}
	return metrics
}

// nameOf is unique on the node, as a container's ID is. Dashboards and agents tell containers apart by it.
func nameOf(pod stats.PodReference, run string) string {
	return pod.Namespace + "_" + pod.Name + "_" + run
}

func withUsage(c cgroup, cpu *stats.CPUStats, memory *stats.MemoryStats, swap *stats.SwapStats) cgroup {
	if cpu != nil {
		c.CPU = provider.CgroupCPU{Time: cpu.Time.Time, Nanoseconds: provider.FigureOf(cpu.UsageCoreNanoSeconds)}
		c.CPUPressure = cpu.PSI
	}
	if memory != nil {
		c.Memory = provider.CgroupMemory{
			Usage: provider.FigureOf(memory.UsageBytes), WorkingSet: provider.FigureOf(memory.WorkingSetBytes), RSS: provider.FigureOf(memory.RSSBytes),
			PageFaults: provider.FigureOf(memory.PageFaults), MajorPageFaults: provider.FigureOf(memory.MajorPageFaults),
		}
		c.MemoryPressure = memory.PSI
	}
	if swap != nil {
		c.Memory.Swap = provider.FigureOf(swap.SwapUsageBytes)
	}
	return c
}

func interfacesOf(network *stats.NetworkStats) (all []provider.InterfaceTraffic) {
	if network == nil {
		return nil
	}
	// The default interface is usually in the list too.
	for _, i := range slices.Concat(network.Interfaces, []stats.InterfaceStats{network.InterfaceStats}) {
		if i.Name != "" && !slices.ContainsFunc(all, func(other provider.InterfaceTraffic) bool { return other.Name == i.Name }) {
			all = append(all, provider.InterfaceTraffic{
				Name:        i.Name,
				Received:    provider.Traffic{Bytes: provider.FigureOf(i.RxBytes), Errors: provider.FigureOf(i.RxErrors)},
				Transmitted: provider.Traffic{Bytes: provider.FigureOf(i.TxBytes), Errors: provider.FigureOf(i.TxErrors)},
			})
		}
	}
	return all
}

func imageOf(pod *v1.Pod, container string) string {
	if pod == nil {
		return ""
	}
	for _, containers := range [][]v1.Container{pod.Spec.Containers, pod.Spec.InitContainers} {
		for i := range containers {
			if containers[i].Name == container {
				return containers[i].Image
			}
		}
	}
	for i := range pod.Spec.EphemeralContainers {
		if c := &pod.Spec.EphemeralContainers[i]; c.Name == container {
			return c.Image
		}
	}
	return ""
}
