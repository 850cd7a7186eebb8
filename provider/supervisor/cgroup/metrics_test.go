//go:build linux

package cgroup

import (
	"os"
	"path/filepath"
	"strings"
	"testing"
	"time"

	"github.com/google/go-cmp/cmp"
	"github.com/google/go-cmp/cmp/cmpopts"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	stats "k8s.io/kubelet/pkg/apis/stats/v1alpha1"

	"github.com/vkubelet/vkubelet/provider"
	"github.com/vkubelet/vkubelet/provider/supervisor"
)

const (
	podGroup       = "/vkubelet-n/besteffort/podp"
	containerGroup = podGroup + "/c"
	pressureText   = "some avg10=1.50 avg60=0.25 avg300=0.00 total=7000\nfull avg10=0.50 avg60=0.00 avg300=0.00 total=3000\n"
)

func somePressure() *stats.PSIStats {
	return &stats.PSIStats{Some: stats.PSIData{Avg10: 1.5, Avg60: 0.25, Total: 7000}, Full: stats.PSIData{Avg10: 0.5, Total: 3000}}
}

// fixtureMeter reads folders of files, given by their groups. Under v1 it puts each file in its controller's hierarchy.
func fixtureMeter(t *testing.T, unified bool, groups map[string]files) *Meter {
	t.Helper()
	fs, host := cgroupfs{root: t.TempDir(), unified: unified}, t.TempDir()
	for group, all := range groups {
		for name, content := range all {
			dir := filepath.Dir(fs.file(group, name))
			if name == "cgroup.procs" {
				dir = fs.dir("pids", group)
			}
			files{name: content}.put(t, dir)
		}
	}
	files{"diskstats": "   7       0 loop0 0 0 0 0 0 0 0 0 0 0 0\n   8       0 sda 10 1 20 5 30 1 40 5 0 0 0\n   8       1 sda1 9 1 18 5 29 1 38 5 0 0 0\n"}.put(t, host)
	files{"cpu": pressureText, "memory": pressureText, "io": pressureText}.put(t, host+"/pressure")
	files{"sda": "", "loop0": ""}.put(t, host+"/block")
	meter := (&Tree{fs: fs, top: "/vkubelet-n"}).Meter()
	for _, r := range []*reader{meter.pods, meter.host} {
		r.procfs, r.sysfs = host, host
	}
	return meter
}

func measuredPod() supervisor.MeasuredPod {
	pod := newPod("p", needs("", ""))
	pod.Namespace, pod.Name = "default", "web"
	return supervisor.MeasuredPod{Pod: pod, Sandbox: "s", OOMKilledRuns: 5, Runs: []supervisor.MeasuredRun{{
		Container: supervisor.Container{Pod: pod, Spec: &pod.Spec.Containers[0], ContainerID: "c"}, Image: "nginx", StartedAt: time.Unix(1000, 0),
	}}}
}

// limitedV1 and limitedV2 describe the same group.
func limitedV1() files {
	return files{
		"cpuacct.usage": "2500000000\n", "cpuacct.stat": "user 200\nsystem 50\n",
		"cpu.shares": "2\n", "cpu.cfs_quota_us": "50000\n", "cpu.cfs_period_us": "100000\n",
		"cpu.stat": "nr_periods 40\nnr_throttled 30\nthrottled_time 9000\nnr_bursts 0\n",
		"memory.stat": "cache 1\nrss 1\nswap 1\npgfault 1\ninactive_file 1\ntotal_cache 3000\ntotal_rss_huge 1\ntotal_rss 4096\ntotal_mapped_file 300\n" +
			"total_swap 100\ntotal_pgfault 77\ntotal_pgmajfault 7\ntotal_inactive_file 1000\ntotal_active_file 2000\n",
		"memory.usage_in_bytes": "9000\n", "memory.max_usage_in_bytes": "9900\n", "memory.kmem.usage_in_bytes": "500\n", "memory.failcnt": "31\n",
		"memory.limit_in_bytes": "16384\n", "memory.memsw.limit_in_bytes": "20480\n", "memory.soft_limit_in_bytes": "9223372036854771712\n",
		"memory.oom_control": "oom_kill_disable 0\nunder_oom 0\noom_kill 2\n",
		"pids.current":       "3\n", "pids.max": "max\n", "cgroup.procs": strings.Repeat("12345\n", 4000),
		"blkio.throttle.io_service_bytes_recursive": "8:0 Read 4096\n8:0 Write 8192\n8:0 Sync 1\n8:0 Total 12288\n9:9 Read 5\nTotal 12293\n",
		"blkio.throttle.io_serviced_recursive":      "8:0 Read 1\n8:0 Write 2\n8:0 Total 3\nTotal 3\n",
	}
}

func limitedV2() files {
	return files{
		"cpu.weight": "1\n", "cpu.max": "50000 100000\n",
		"cpu.stat": "usage_usec 2500000\nuser_usec 2000000\nsystem_usec 500000\nnr_periods 40\nnr_throttled 30\nthrottled_usec 9\n",
		"memory.stat": "inactive_anon 1\nanon 4096\ninactive_file 1000\nactive_file 2000\nfile_mapped 300\nfile 3000\nkernel_stack 1\nkernel 500\n" +
			"pgfault 77\npgmajfault 7\n",
		"memory.current": "9000\n", "memory.peak": "9900\n", "memory.swap.current": "100\n",
		"memory.max": "16384\n", "memory.swap.max": "4096\n", "memory.min": "0\n",
		"memory.events": "low 0\nhigh 0\nmax 31\noom 1\noom_kill 2\noom_group_kill 1\n",
		"pids.current":  "3\n", "pids.max": "max\n", "cgroup.procs": strings.Repeat("12345\n", 4000),
		"io.stat":      "7:0 \n8:0 rbytes=4096 wbytes=8192 rios=1 wios=2 dbytes=0 dios=0\n9:9 rbytes=5 wbytes=0 rios=1 wios=0\n",
		"cpu.pressure": pressureText, "memory.pressure": pressureText, "io.pressure": pressureText,
	}
}

func TestBothVersionsGiveTheSameFigures(t *testing.T) {
	is, p := provider.Measured, measuredPod()
	for unified, group := range map[bool]files{false: limitedV1(), true: limitedV2()} {
		meter := fixtureMeter(t, unified, map[string]files{podGroup: group, containerGroup: group})
		want := provider.Cgroup{
			ID: containerGroup, Namespace: "default", Pod: "web", Name: "c", Image: "nginx", Container: "a", StartTime: time.Unix(1000, 0),
			CPU: provider.CgroupCPU{
				Nanoseconds: is(2500e6), UserNanoseconds: is(2e9), SystemNanoseconds: is(500e6), Periods: is(40), ThrottledPeriods: is(30),
				ThrottledNanoseconds: is(9000), Shares: is(2), QuotaMicroseconds: is(50_000), PeriodMicroseconds: is(100_000),
			},
			Memory: provider.CgroupMemory{
				Usage: is(9000), MaxUsage: is(9900), WorkingSet: is(8000), RSS: is(4096), Cache: is(3000), Swap: is(100),
				MappedFile: is(300), ActiveFile: is(2000), InactiveFile: is(1000), Kernel: is(500),
				LimitHits: is(31), PageFaults: is(77), MajorPageFaults: is(7), Limit: is(16384), SwapLimit: is(20480), Reservation: is(0),
			},
			OOMKills: is(2), Processes: is(4000), Threads: is(3), MaxThreads: is(0),
			Disks: []provider.DiskTraffic{{Device: "/dev/sda", Reads: 1, Writes: 2, ReadBytes: 4096, WrittenBytes: 8192}},
		}
		if unified {
			want.CPUPressure, want.MemoryPressure, want.IOPressure = somePressure(), somePressure(), somePressure()
		}
		got, found := meter.Container(p.Runs[0])
		if diff := cmp.Diff(want, got); diff != "" || !found {
			t.Errorf("the container (unified: %t, found: %t):\n%s", unified, found, diff)
		}

		want.ID, want.Name, want.Image, want.Container, want.StartTime = podGroup, "", "", "", time.Time{}
		want.OOMKills, want.Processes = is(5), provider.Figure{}
		if !unified {
			want.Disks = nil
		}
		got, found = meter.Pod(p)
		if diff := cmp.Diff(want, got); diff != "" || !found {
			t.Errorf("the pod (unified: %t, found: %t):\n%s", unified, found, diff)
		}
	}
}

func TestWhatAGroupLacksIsLeftOut(t *testing.T) {
	is, run := provider.Measured, measuredPod().Runs[0]
	for unified, group := range map[bool]files{
		false: {"cpuacct.usage": "1000\n", "cpu.cfs_quota_us": "-1\n", "cpu.cfs_period_us": "100000\n", "cpu.stat": "nr_periods 0\n", "memory.limit_in_bytes": "9223372036854771712\n"},
		true:  {"cpu.stat": "usage_usec 1\nnr_periods 0\n", "cpu.max": "max 100000\n", "memory.max": "max\n", "memory.peak": "garbage\n"},
	} {
		meter := fixtureMeter(t, unified, map[string]files{containerGroup: group})
		got, _ := meter.Container(run)
		want := provider.Cgroup{CPU: provider.CgroupCPU{Nanoseconds: is(1000), PeriodMicroseconds: is(100_000)}, Memory: provider.CgroupMemory{Limit: is(0)}}
		if diff := cmp.Diff(want, got, cmpopts.IgnoreFields(want, "ID", "Namespace", "Pod", "Name", "Image", "Container", "StartTime")); diff != "" {
			t.Errorf("unified: %t:\n%s", unified, diff)
		}
		must(t, os.RemoveAll(meter.tree.fs.root))
		if got, found := meter.Container(run); found {
			t.Errorf("a group that is gone gives %+v", got)
		}
	}
}

func TestTheRootOfV2HasFewerFiles(t *testing.T) {
	meter := fixtureMeter(t, true, map[string]files{"/": {"cpu.stat": "usage_usec 5\n", "memory.stat": "anon 4096\nfile 3000\ninactive_file 1000\n"}})
	metrics, err := meter.Host(t.Context(), nil)
	must(t, err)
	root := metrics.Cgroups[0]
	if root.ID != "/" || root.CPU.Nanoseconds.Value != 5000 || root.Memory.Usage.Value != 7096 || root.Memory.WorkingSet.Value != 6096 || root.Memory.Limit != metrics.Machine.MemoryBytes {
		t.Errorf("got %+v", root)
	}
	if diff := cmp.Diff(somePressure(), root.IOPressure); diff != "" {
		t.Error(diff)
	}
	if diff := cmp.Diff([]provider.DiskTraffic{{Device: "/dev/sda", Reads: 10, Writes: 30, ReadBytes: 20 * 512, WrittenBytes: 40 * 512}}, root.Disks); diff != "" {
		t.Error(diff)
	}
}

func TestASummaryGainsFaultsSwapAndPressure(t *testing.T) {
	meter, p := fixtureMeter(t, true, map[string]files{podGroup: limitedV2(), containerGroup: limitedV2()}), measuredPod()
	summary := &stats.Summary{Pods: []stats.PodStats{{
		PodRef: stats.PodReference{UID: "p"}, Memory: &stats.MemoryStats{},
		Containers: []stats.ContainerStats{{Name: "a", StartTime: metav1.Unix(1000, 0), CPU: &stats.CPUStats{}, Memory: &stats.MemoryStats{}}},
	}}}
	meter.CompletePod(supervisor.Summarized(summary, []supervisor.MeasuredPod{p})[0])
	memory := stats.MemoryStats{PageFaults: new(uint64(77)), MajorPageFaults: new(uint64(7)), PSI: somePressure()}
	ofPod := memory
	group, _ := meter.Pod(p)
	ofPod.UsageBytes, ofPod.RSSBytes = group.Memory.Usage.Pointer(), group.Memory.RSS.Pointer()
	ofPod.WorkingSetBytes, ofPod.AvailableBytes = new(uint64(8000)), new(uint64(16384-8000))
	swap, io := &stats.SwapStats{SwapUsageBytes: new(uint64(100)), SwapAvailableBytes: new(uint64(3996))}, &stats.IOStats{PSI: somePressure()}
	want := []stats.PodStats{{
		PodRef: stats.PodReference{UID: "p"}, Memory: &ofPod, Swap: swap, IO: io,
		Containers: []stats.ContainerStats{{Name: "a", CPU: &stats.CPUStats{PSI: somePressure()}, Memory: &memory, Swap: swap, IO: io}},
	}}
	if diff := cmp.Diff(want, summary.Pods, cmpopts.IgnoreTypes(metav1.Time{})); diff != "" {
		t.Error(diff)
	}
}
