//go:build linux

package cgroup

import (
	"bytes"
	"os"
	"path/filepath"
	"slices"
	"strings"

	"github.com/vkubelet/vkubelet/provider"
)

// nanosecondsPerTick is the unit of cpuacct.stat on every architecture that we build for.
const nanosecondsPerTick = 10_000_000

// reader takes one round of measurements. What a group lacks, or a group that has just gone, is left unknown.
type reader struct {
	fs cgroupfs
	// procfs and sysfs are where those are mounted.
	procfs, sysfs string
	buffer        []byte
	// disks is read when first needed.
	disks []hostDisk
}

func (c cgroupfs) newReader() *reader {
	return &reader{fs: c, procfs: "/proc", sysfs: "/sys", buffer: make([]byte, bufferSize)}
}

func (r *reader) open(controller, group string) folder {
	return openFolder(r.fs.dir(controller, group), r.buffer)
}

// readCPU reads the quota's figures only where there is one, as cAdvisor does: the share
// of throttled periods would otherwise be zero divided by zero.
func (r *reader) readCPU(group string) (cpu provider.CgroupCPU) {
	dir := r.open("cpu", group)
	defer dir.close()
	var stat text
	if r.fs.unified {
		if cpu.Shares = dir.number("cpu.weight"); cpu.Shares.Known {
			cpu.Shares.Value = uint64(sharesOfWeight(int64(cpu.Shares.Value)))
		}
		bandwidth := dir.text("cpu.max")
		_, every, _ := bytes.Cut(bandwidth, []byte{' '})
		cpu.QuotaMicroseconds, cpu.PeriodMicroseconds = figureOf(bandwidth), figureOf(every)
		stat = dir.text("cpu.stat")
		cpu.Nanoseconds = times(stat.field("usage_usec "), 1000)
		cpu.UserNanoseconds = times(stat.field("user_usec "), 1000)
		cpu.SystemNanoseconds = times(stat.field("system_usec "), 1000)
	} else {
		r.readCPUAccount(group, &cpu)
		cpu.Shares = dir.number("cpu.shares")
		cpu.QuotaMicroseconds, cpu.PeriodMicroseconds = dir.number("cpu.cfs_quota_us"), dir.number("cpu.cfs_period_us")
		if cpu.QuotaMicroseconds.Known {
			stat = dir.text("cpu.stat")
		}
	}
	if cpu.QuotaMicroseconds.Known {
		cpu.Periods, cpu.ThrottledPeriods = stat.field("nr_periods "), stat.field("nr_throttled ")
		if cpu.ThrottledNanoseconds = stat.field("throttled_time "); r.fs.unified {
			cpu.ThrottledNanoseconds = times(stat.field("throttled_usec "), 1000)
		}
	}
	return cpu
}

func (r *reader) readCPUAccount(group string, cpu *provider.CgroupCPU) {
	dir := r.open("cpuacct", group)
	defer dir.close()
	cpu.Nanoseconds = dir.number("cpuacct.usage")
	ticks := dir.text("cpuacct.stat")
	cpu.UserNanoseconds = times(ticks.field("user "), nanosecondsPerTick)
	cpu.SystemNanoseconds = times(ticks.field("system "), nanosecondsPerTick)
}

func (r *reader) readMemory(group string) (memory provider.CgroupMemory, oomKills provider.Figure) {
	dir := r.open("memory", group)
	defer dir.close()
	if r.fs.unified {
		memory, oomKills = readMemoryV2(dir)
	} else {
		memory, oomKills = readMemoryV1(dir)
	}
	if memory.Usage.Known && memory.InactiveFile.Known {
		memory.WorkingSet = provider.Measured(memory.Usage.Value - min(memory.Usage.Value, memory.InactiveFile.Value))
	}
	return memory, oomKills
}

func readMemoryV1(dir folder) (m provider.CgroupMemory, oomKills provider.Figure) {
	// The totals, which take in the groups below, come last.
	stat := dir.text("memory.stat")
	stat = stat[max(0, bytes.Index(stat, []byte("total_"))):]
	m = provider.CgroupMemory{
		RSS: stat.field("total_rss "), Cache: stat.field("total_cache "), Swap: stat.field("total_swap "), MappedFile: stat.field("total_mapped_file "),
		ActiveFile: stat.field("total_active_file "), InactiveFile: stat.field("total_inactive_file "),
		PageFaults: stat.field("total_pgfault "), MajorPageFaults: stat.field("total_pgmajfault "),
	}
	m.Usage, m.MaxUsage = dir.number("memory.usage_in_bytes"), dir.number("memory.max_usage_in_bytes")
	m.Kernel, m.LimitHits = dir.number("memory.kmem.usage_in_bytes"), dir.number("memory.failcnt")
	m.Limit, m.SwapLimit = dir.limit("memory.limit_in_bytes"), dir.limit("memory.memsw.limit_in_bytes")
	m.Reservation = dir.limit("memory.soft_limit_in_bytes")
	return m, dir.text("memory.oom_control").field("oom_kill ")
}

func readMemoryV2(dir folder) (m provider.CgroupMemory, oomKills provider.Figure) {
	stat := dir.text("memory.stat")
	m = provider.CgroupMemory{
		RSS: stat.field("anon "), Cache: stat.field("file "), MappedFile: stat.field("file_mapped "), Kernel: stat.field("kernel "),
		ActiveFile: stat.field("active_file "), InactiveFile: stat.field("inactive_file "),
		PageFaults: stat.field("pgfault "), MajorPageFaults: stat.field("pgmajfault "),
	}
	if m.Usage = dir.number("memory.current"); !m.Usage.Known {
		// The host's root has no such file. v1 adds up the same two for its own.
		m.Usage = plus(m.RSS, m.Cache)
	}
	m.MaxUsage, m.Swap = dir.number("memory.peak"), dir.number("memory.swap.current")
	m.Limit, m.Reservation = dir.limit("memory.max"), dir.limit("memory.min")
	if swap := dir.text("memory.swap.max"); len(swap) > 0 {
		m.SwapLimit = provider.Measured(0)
		if limit := figureOf(swap); limit.Known && m.Limit.Value > 0 {
			m.SwapLimit = plus(m.Limit, limit)
		}
	}
	events := dir.text("memory.events")
	m.LimitHits = events.field("max ")
	return m, events.field("oom_kill ")
}

// readTasks counts processes only in a container's group: those above it hold none of their own.
func (r *reader) readTasks(group string, c *provider.Cgroup) {
	dir := r.open("pids", group)
	defer dir.close()
	c.Threads, c.MaxThreads = dir.number("pids.current"), dir.limit("pids.max")
	if c.Name != "" {
		c.Processes = dir.countLines("cgroup.procs")
	}
}

// readPressure finds the whole host's in /proc, which has it under v1 too.
func (r *reader) readPressure(group string, c *provider.Cgroup) {
	var dir folder
	cpu, memory, io := "cpu.pressure", "memory.pressure", "io.pressure"
	switch {
	case group == "/":
		dir = openFolder(filepath.Join(r.procfs, "pressure"), r.buffer)
		cpu, memory, io = "cpu", "memory", "io"
	case r.fs.unified:
		dir = r.open("", group)
	default:
		return
	}
	defer dir.close()
	c.CPUPressure, c.MemoryPressure, c.IOPressure = dir.pressure(cpu), dir.pressure(memory), dir.pressure(io)
}

// hostDisk is a line of /proc/diskstats.
type hostDisk struct {
	// number is as in 8:0.
	number, name string
	provider.DiskTraffic
}

func (r *reader) hostDisks() []hostDisk {
	if r.disks != nil {
		return r.disks
	}
	const sectorBytes = 512
	r.disks = []hostDisk{}
	table, _ := os.ReadFile(filepath.Join(r.procfs, "diskstats")) // Without it no device has a name.
	for line := range bytes.Lines(table) {
		if columns := bytes.Fields(line); len(columns) >= 10 {
			name := string(columns[2])
			r.disks = append(r.disks, hostDisk{number: string(columns[0]) + ":" + string(columns[1]), name: name, DiskTraffic: provider.DiskTraffic{
				Device: "/dev/" + name,
				Reads:  figureOf(columns[3]).Value, ReadBytes: figureOf(columns[5]).Value * sectorBytes,
				Writes: figureOf(columns[7]).Value, WrittenBytes: figureOf(columns[9]).Value * sectorBytes,
			}})
		}
	}
	return r.disks
}

// readHostDisks leaves out unused devices, and partitions, whose traffic is also their disk's.
func (r *reader) readHostDisks() (used []provider.DiskTraffic) {
	for _, disk := range r.hostDisks() {
		if disk.Reads+disk.Writes > 0 && exists(filepath.Join(r.sysfs, "block", strings.ReplaceAll(disk.name, "/", "!"))) {
			used = append(used, disk.DiskTraffic)
		}
	}
	return used
}

// diskList collects a group's traffic by device.
type diskList struct {
	reader *reader
	disks  []provider.DiskTraffic
}

// of returns the entry of the device that begins the line, and nil if there is no such device.
func (l *diskList) of(line []byte) *provider.DiskTraffic {
	number := firstWord(line)
	if !bytes.ContainsRune(number, ':') {
		return nil
	}
	known := l.reader.hostDisks()
	host := slices.IndexFunc(known, func(d hostDisk) bool { return d.number == string(number) })
	if host < 0 {
		return nil
	}
	i := slices.IndexFunc(l.disks, func(d provider.DiskTraffic) bool { return d.Device == known[host].Device })
	if i < 0 {
		i = len(l.disks)
		l.disks = append(l.disks, provider.DiskTraffic{Device: known[host].Device})
	}
	return &l.disks[i]
}

func (r *reader) readDisksV2(group string) []provider.DiskTraffic {
	dir := r.open("", group)
	defer dir.close()
	list := diskList{reader: r}
	for line := range bytes.Lines(dir.text("io.stat")) {
		// A device that the group has not used is listed with no figures, or with other controllers'.
		if figures := text(line); figures.field("rbytes=").Known {
			if disk := list.of(line); disk != nil {
				disk.ReadBytes, disk.WrittenBytes = figures.field("rbytes=").Value, figures.field("wbytes=").Value
				disk.Reads, disk.Writes = figures.field("rios=").Value, figures.field("wios=").Value
			}
		}
	}
	return list.disks
}

// readDisksV1 finds nothing, on recent kernels, for a device on which no group has a limit.
func (r *reader) readDisksV1(group string) []provider.DiskTraffic {
	dir := r.open("blkio", group)
	defer dir.close()
	list := diskList{reader: r}
	each := func(content text, operation string, set func(*provider.DiskTraffic, uint64)) {
		for line := range bytes.Lines(content) {
			if count := text(line).field(operation); count.Known {
				if disk := list.of(line); disk != nil {
					set(disk, count.Value)
				}
			}
		}
	}
	sizes := dir.text("blkio.throttle.io_service_bytes_recursive")
	each(sizes, "Read ", func(d *provider.DiskTraffic, count uint64) { d.ReadBytes = count })
	each(sizes, "Write ", func(d *provider.DiskTraffic, count uint64) { d.WrittenBytes = count })
	if len(list.disks) == 0 {
		return nil
	}
	calls := dir.text("blkio.throttle.io_serviced_recursive")
	if len(calls) == 0 {
		// The group has just gone.
		return nil
	}
	each(calls, "Read ", func(d *provider.DiskTraffic, count uint64) { d.Reads = count })
	each(calls, "Write ", func(d *provider.DiskTraffic, count uint64) { d.Writes = count })
	return list.disks
}
