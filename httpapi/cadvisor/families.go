package cadvisor

import (
	stats "k8s.io/kubelet/pkg/apis/stats/v1alpha1"

	"github.com/vkubelet/vkubelet/provider"
)

type (
	cgroup = provider.Cgroup
	figure = provider.Figure
)

func (e *encoder) cpu() {
	e.each("container_cpu_usage_seconds_total", counter, "CPU time used, in core-seconds.", func(c *cgroup) {
		e.sampleAt(c.CPU.Time, c.CPU.Nanoseconds, nanoseconds, label{"cpu", "total"})
	})
	e.seconds("container_cpu_user_seconds_total", "CPU time used in user mode.", func(c *cgroup) figure { return c.CPU.UserNanoseconds })
	e.seconds("container_cpu_system_seconds_total", "CPU time used in the kernel.", func(c *cgroup) figure { return c.CPU.SystemNanoseconds })
	e.plain("container_cpu_cfs_periods_total", counter, "Periods in which the CPU quota applied.", func(c *cgroup) figure { return c.CPU.Periods })
	e.plain("container_cpu_cfs_throttled_periods_total", counter, "Periods in which the CPU quota ran out.", func(c *cgroup) figure { return c.CPU.ThrottledPeriods })
	e.seconds("container_cpu_cfs_throttled_seconds_total", "Time spent waiting for more CPU quota.", func(c *cgroup) figure { return c.CPU.ThrottledNanoseconds })
	e.plain("container_spec_cpu_shares", gauge, "Weight in the contest for CPU time; 1024 for each core.", func(c *cgroup) figure { return c.CPU.Shares })
	e.plain("container_spec_cpu_quota", gauge, "CPU time allowed in each period, in microseconds.", func(c *cgroup) figure { return c.CPU.QuotaMicroseconds })
	e.plain("container_spec_cpu_period", gauge, "Length of the quota's period, in microseconds.", func(c *cgroup) figure { return c.CPU.PeriodMicroseconds })
}

func (e *encoder) memory() {
	e.plain("container_memory_usage_bytes", gauge, "Memory held, with all of the page cache.", func(c *cgroup) figure { return c.Memory.Usage })
	e.plain("container_memory_max_usage_bytes", gauge, "The most memory ever held.", func(c *cgroup) figure { return c.Memory.MaxUsage })
	e.plain("container_memory_working_set_bytes", gauge, "Memory held, less the inactive page cache.", func(c *cgroup) figure { return c.Memory.WorkingSet })
	e.plain("container_memory_rss", gauge, "Anonymous memory, in bytes.", func(c *cgroup) figure { return c.Memory.RSS })
	e.plain("container_memory_cache", gauge, "Page cache, in bytes.", func(c *cgroup) figure { return c.Memory.Cache })
	e.plain("container_memory_swap", gauge, "Swap in use, in bytes.", func(c *cgroup) figure { return c.Memory.Swap })
	e.plain("container_memory_mapped_file", gauge, "Page cache that processes have mapped, in bytes.", func(c *cgroup) figure { return c.Memory.MappedFile })
	e.plain("container_memory_total_active_file_bytes", gauge, "Page cache in recent use.", func(c *cgroup) figure { return c.Memory.ActiveFile })
	e.plain("container_memory_total_inactive_file_bytes", gauge, "Page cache not in recent use.", func(c *cgroup) figure { return c.Memory.InactiveFile })
	e.plain("container_memory_kernel_usage", gauge, "Memory held in the kernel, in bytes.", func(c *cgroup) figure { return c.Memory.Kernel })
	e.plain("container_memory_failcnt", counter, "Times that the memory limit was reached.", func(c *cgroup) figure { return c.Memory.LimitHits })
	e.each("container_memory_failures_total", counter, "Page faults.", func(c *cgroup) {
		// Dashboards select either scope.
		for _, scope := range []string{"container", "hierarchy"} {
			e.sample(c.Memory.PageFaults, whole, label{"failure_type", "pgfault"}, label{"scope", scope})
			e.sample(c.Memory.MajorPageFaults, whole, label{"failure_type", "pgmajfault"}, label{"scope", scope})
		}
	})
	e.plain("container_oom_events_total", counter, "Processes of a container, or containers of a pod, killed for want of memory.", func(c *cgroup) figure { return c.OOMKills })
	e.plain("container_spec_memory_limit_bytes", gauge, "Limit of memory, or 0 for none.", func(c *cgroup) figure { return c.Memory.Limit })
	e.plain("container_spec_memory_swap_limit_bytes", gauge, "Limit of memory and swap together, or 0 for none.", func(c *cgroup) figure { return c.Memory.SwapLimit })
	e.plain("container_spec_memory_reservation_limit_bytes", gauge, "Memory that is reclaimed last, or 0 for none.", func(c *cgroup) figure { return c.Memory.Reservation })
}

func (e *encoder) processes() {
	e.plain("container_processes", gauge, "Processes that run.", func(c *cgroup) figure { return c.Processes })
	e.plain("container_threads", gauge, "Threads that run.", func(c *cgroup) figure { return c.Threads })
	e.plain("container_threads_max", gauge, "Limit of threads, or 0 for none.", func(c *cgroup) figure { return c.MaxThreads })
	e.plain("container_start_time_seconds", gauge, "When it started, in Unix time.", func(c *cgroup) figure { return unixTime(c.StartTime) })
	e.plain("container_last_seen", gauge, "When it was last measured, in Unix time.", func(*cgroup) figure { return unixTime(e.now) })
}

func (e *encoder) pressure(resource string, of func(*cgroup) *stats.PSIStats) {
	e.each("container_pressure_"+resource+"_waiting_seconds_total", counter, "Time in which some task waited for "+resource+".", func(c *cgroup) {
		if pressure := of(c); pressure != nil {
			e.sample(provider.Measured(pressure.Some.Total), microseconds)
		}
	})
	e.each("container_pressure_"+resource+"_stalled_seconds_total", counter, "Time in which every task waited for "+resource+".", func(c *cgroup) {
		if pressure := of(c); pressure != nil {
			e.sample(provider.Measured(pressure.Full.Total), microseconds)
		}
	})
}

func (e *encoder) network(direction string, of func(*provider.InterfaceTraffic) *provider.Traffic) {
	family := func(name, help string, value func(*provider.Traffic) figure) {
		e.each("container_network_"+direction+"_"+name+"_total", counter, help+" in the "+direction+" direction.", func(c *cgroup) {
			for i := range c.Interfaces {
				e.sample(value(of(&c.Interfaces[i])), whole, label{"interface", c.Interfaces[i].Name})
			}
		})
	}
	family("bytes", "Bytes", func(t *provider.Traffic) figure { return t.Bytes })
	family("packets", "Packets", func(t *provider.Traffic) figure { return t.Packets })
	family("packets_dropped", "Packets dropped", func(t *provider.Traffic) figure { return t.Dropped })
	family("errors", "Errors", func(t *provider.Traffic) figure { return t.Errors })
}

func (e *encoder) disks() {
	family := func(name, help string, value func(provider.DiskTraffic) uint64) {
		e.each(name, counter, help, func(c *cgroup) {
			for _, disk := range c.Disks {
				e.sample(provider.Measured(value(disk)), whole, label{"device", disk.Device})
			}
		})
	}
	family("container_fs_reads_total", "Reads from the device.", func(d provider.DiskTraffic) uint64 { return d.Reads })
	family("container_fs_writes_total", "Writes to the device.", func(d provider.DiskTraffic) uint64 { return d.Writes })
	family("container_fs_reads_bytes_total", "Bytes read from the device.", func(d provider.DiskTraffic) uint64 { return d.ReadBytes })
	family("container_fs_writes_bytes_total", "Bytes written to the device.", func(d provider.DiskTraffic) uint64 { return d.WrittenBytes })
}

func (e *encoder) fileSystems() {
	family := func(name, help string, value func(provider.FileSystemUsage) figure) {
		e.each(name, gauge, help, func(c *cgroup) {
			for _, system := range c.FileSystems {
				e.sample(value(system), whole, label{"device", system.Device})
			}
		})
	}
	family("container_fs_usage_bytes", "Space used on the file system.", func(f provider.FileSystemUsage) figure { return f.UsedBytes })
	family("container_fs_limit_bytes", "Size of the file system.", func(f provider.FileSystemUsage) figure { return f.CapacityBytes })
	family("container_fs_inodes_total", "Inodes of the file system.", func(f provider.FileSystemUsage) figure { return f.Inodes })
	family("container_fs_inodes_free", "Free inodes of the file system.", func(f provider.FileSystemUsage) figure { return f.FreeInodes })
}

func (e *encoder) machine(m provider.Machine) {
	e.names = appendLabels(nil, label{"boot_id", m.BootID}, label{"machine_id", m.MachineID}, label{"system_uuid", m.SystemUUID})
	family := func(name, help string, value figure) {
		e.begin(name, gauge, help)
		e.sample(value, whole)
	}
	family("machine_cpu_cores", "Logical CPUs of the machine.", m.Cores)
	family("machine_memory_bytes", "Memory of the machine.", m.MemoryBytes)
	family("machine_swap_bytes", "Swap of the machine.", m.SwapBytes)
}
