package vm

import (
	"context"
	"errors"
	"fmt"
	"path"
	"strconv"
	"strings"
	"testing"

	v1 "k8s.io/api/core/v1"
	"k8s.io/apimachinery/pkg/util/intstr"
	statsapi "k8s.io/kubelet/pkg/apis/stats/v1alpha1"

	"github.com/vkubelet/vkubelet/e2e/expect"
	"github.com/vkubelet/vkubelet/e2e/harness"
)

const (
	mebibyte = 1 << 20
	plenty   = 1e15

	// load is killed for its greed once. Then it holds 8 MiB, takes 32 MiB to the disk and
	// back, which is more than its memory, is throttled, and serves 4 MiB.
	load = `mkdir /scratch/once 2>/dev/null && ` + greedy + `
		trap 'exit 0' TERM
		dd if=/dev/zero of=/dev/shm/held bs=1M count=8
		dd if=/dev/zero of=/scratch/file bs=1M count=32 conv=fsync
		dd if=/scratch/file of=/dev/null bs=1M iflag=direct
		timeout 2 sh -c 'while :; do :; done'
		dd if=/dev/zero of=/tmp/large bs=1M count=4; echo served >/tmp/index.html; httpd -h /tmp; idle`
)

// metrics holds the figures against a known load, and against the kernel's files.
func (s *story) metrics(t *testing.T) {
	pod := limited(newPod("container", "load", load), "400m", "32Mi")
	harness.Mount(pod, "scratch", v1.VolumeSource{EmptyDir: &v1.EmptyDirVolumeSource{}})
	harness.MainOf(pod).ReadinessProbe = &v1.Probe{
		ProbeHandler: v1.ProbeHandler{HTTPGet: &v1.HTTPGetAction{Port: intstr.FromInt32(80)}}, PeriodSeconds: 5, TimeoutSeconds: 60,
	}
	s.create(t, pod)
	pod = s.awaitPod(t, "load", "be Ready", harness.Ready)
	s.vm.run(t, fetch(pod.Status.PodIP, 80, "/large")+" >/dev/null")
	// systemd takes the controllers that no unit needs from the root, if it can.
	s.vm.run(t, "systemctl daemon-reload")

	group := s.cgroupOf(t, pod)
	for _, each := range []string{group, path.Dir(group), "/vkubelet-" + nodeName, "/"} {
		s.compareWithCgroup(t, each)
	}
	s.checkLoad(t)
	s.checkSummary(t, group)

	const main = ` container="main" pod="load"`
	expectWithin(t, "the probes", s.scrape(t, "/metrics/probes").value(t, `prober_probe_total result="successful"`+main), 1, plenty)
	kubelet := s.scrape(t, "/metrics")
	running := number(t, s.vm.run(t, "find /sys/fs/cgroup/vkubelet-"+nodeName+" -type d -name 'pod*' | wc -l"))
	expect.Equal(t, "the running pods", kubelet.value(t, "kubelet_running_pods"), running)
	expect.Equal(t, "the limit of files", kubelet.value(t, "process_max_fds"), 1048576)
	expectWithin(t, "the log's size", kubelet.value(t, "kubelet_container_log_filesystem_used_bytes"+main), 1, mebibyte)
	s.kubectl(t, "delete", "pod", "load")
	expect.Lacks(t, "the metrics", string(s.scrape(t, "/metrics/cadvisor")+s.scrape(t, "/metrics/probes")), `pod="load"`)
}

func (s *story) checkLoad(t *testing.T) {
	t.Helper()
	const main, pod, sandbox = ` container="main" pod="load"`, ` image="" pod="load"`, ` image="pause" pod="load" interface="eth0"`
	memory := 1024 * number(t, s.vm.run(t, "awk '/MemTotal/ {print $2}' /proc/meminfo"))
	cadvisor := s.scrape(t, "/metrics/cadvisor")
	for series, want := range map[string][2]float64{
		"container_spec_cpu_quota" + main:                             {40000, 40000},
		"container_spec_cpu_shares" + main:                            {380, 440}, // A weight is coarser.
		"container_cpu_cfs_throttled_periods_total" + main:            {1, plenty},
		"container_pressure_cpu_waiting_seconds_total" + main:         {0.1, plenty},
		"container_spec_memory_limit_bytes" + main:                    {32 * mebibyte, 32 * mebibyte},
		"container_memory_working_set_bytes" + main:                   {8 * mebibyte, 32 * mebibyte},
		"container_memory_failcnt" + pod:                              {1, plenty}, // The pod has the same limit, and is fuller.
		"container_pressure_memory_stalled_seconds_total" + main:      {1e-6, plenty},
		"container_oom_events_total" + main:                           {0, 0},
		"container_oom_events_total" + pod:                            {1, 1},
		"container_fs_writes_bytes_total" + main:                      {32 * mebibyte, 40 * mebibyte},
		"container_fs_reads_bytes_total" + main:                       {32 * mebibyte, 64 * mebibyte},
		"container_pressure_io_waiting_seconds_total" + main:          {1e-6, plenty},
		"container_network_transmit_bytes_total" + sandbox:            {4 * mebibyte, 5 * mebibyte},
		"container_network_receive_bytes_total" + sandbox:             {1, mebibyte},
		`container_network_receive_bytes_total interface="vkubelet0"`: {4 * mebibyte, 5 * mebibyte},
		`container_memory_working_set_bytes id="/"`:                   {32 * mebibyte, memory},
		`container_spec_memory_limit_bytes id="/"`:                    {memory, memory},
		`container_fs_limit_bytes id="/" device="/dev/vda"`:           {3 << 30, 4 << 30},
		"machine_memory_bytes":                                        {memory, memory},
		"machine_cpu_cores":                                           {1, 1},
		"container_scrape_error":                                      {0, 0},
	} {
		expectWithin(t, series, cadvisor.value(t, series), want[0], want[1])
	}
}

// checkSummary expects the pod load, whose container has the group.
func (s *story) checkSummary(t *testing.T, group string) {
	t.Helper()
	var node statsapi.NodeStats
	var pod statsapi.PodStats
	var container, root readings
	expect.Eventually(t, "figures of the pod's files", func(context.Context) error {
		container.before, root.before = s.readCgroup(t, group), s.readCgroup(t, "/")
		summary := s.summary(t)
		container.after, root.after = s.readCgroup(t, group), s.readCgroup(t, "/")
		for _, pod = range summary.Pods {
			if node = summary.Node; pod.PodRef.Name == "load" && pod.EphemeralStorage != nil && *pod.EphemeralStorage.UsedBytes >= 36*mebibyte {
				return nil
			}
		}
		return errors.New("there are none, or old ones")
	})
	main := pod.Containers[0]
	for key, got := range map[string]uint64{
		"cpu.stat usage_usec": *main.CPU.UsageCoreNanoSeconds / 1000, "memory.current": *main.Memory.UsageBytes,
		"memory.stat anon": *main.Memory.RSSBytes, "memory.stat pgfault": *main.Memory.PageFaults, "memory.swap.current": *main.Swap.SwapUsageBytes,
		"cpu.pressure some total": main.CPU.PSI.Some.Total, "memory.pressure full total": main.Memory.PSI.Full.Total, "io.pressure some total": main.IO.PSI.Some.Total,
	} {
		container.expect(t, "the container's summary", key, float64(got))
	}
	for key, got := range map[string]uint64{
		"memory.stat anon": *node.Memory.RSSBytes, "memory.stat pgfault": *node.Memory.PageFaults,
		"cpu.pressure some total": node.CPU.PSI.Some.Total, "io.pressure full total": node.IO.PSI.Full.Total,
	} {
		root.expect(t, "the node's summary", key, float64(got))
	}
	expect.Equal(t, "the container's memory, used and available", *main.Memory.WorkingSetBytes+*main.Memory.AvailableBytes, 32*mebibyte)
	expectWithin(t, "the writable layer", float64(*main.Rootfs.UsedBytes), 4*mebibyte, 5*mebibyte)
	expectWithin(t, "the ephemeral storage", float64(*pod.EphemeralStorage.UsedBytes), 36*mebibyte, 37*mebibyte)
	expectWithin(t, "the bytes sent", float64(*pod.Network.TxBytes), 4*mebibyte, 5*mebibyte)
}

// cgroupOf returns the group of the pod's container main.
func (s *story) cgroupOf(t *testing.T, pod *v1.Pod) string {
	t.Helper()
	_, id, _ := strings.Cut(harness.StatusOf(pod, "main").ContainerID, "://")
	return s.vm.run(t, "find /sys/fs/cgroup -type d -name '*"+id+"' -printf /%P")
}

// readCgroup names a figure by its file and the words that lead to it, as in "cpu.pressure some total".
func (s *story) readCgroup(t *testing.T, group string) map[string]float64 {
	t.Helper()
	figures := map[string]float64{}
	files := s.vm.run(t, "cd /sys/fs/cgroup"+group+"; grep -s . {cpu,memory,io}.{stat,pressure} memory.{current,peak,swap.current,events} || test -e cpu.stat")
	for line := range strings.Lines(files) {
		words := strings.Fields(strings.Replace(line, ":", " ", 1))
		for i, word := range words {
			key, text := strings.Join(words[:i], " "), word
			if name, value, ok := strings.Cut(word, "="); ok {
				key, text = words[0]+" "+words[1]+" "+name, value
			}
			if value, err := strconv.ParseFloat(text, 64); err == nil {
				figures[key] = value
			}
		}
	}
	return figures
}

// readings are taken on both sides of a scrape.
type readings struct{ before, after map[string]float64 }

func (r readings) expect(t *testing.T, what, key string, got float64) {
	t.Helper()
	// A count only rises, but the scrape and the readings themselves take memory for a while.
	slack := 1.0
	if strings.HasPrefix(key, "memory.") && !strings.Contains(key, "fault") && !strings.Contains(key, "pressure") && !strings.Contains(key, "events") {
		slack = mebibyte + r.after[key]/10
	}
	expectWithin(t, fmt.Sprintf("%s, as %s,", what, key), got, min(r.before[key], r.after[key])-slack, max(r.before[key], r.after[key])+slack)
}

// compareWithCgroup expects a series for each figure that the kernel has of the group.
func (s *story) compareWithCgroup(t *testing.T, group string) {
	t.Helper()
	disk := "io.stat " + s.vm.run(t, "cat /sys/block/vda/dev")
	r := readings{before: s.readCgroup(t, group)}
	cadvisor := s.scrape(t, "/metrics/cadvisor")
	r.after = s.readCgroup(t, group)
	if r.before["cpu.stat usage_usec"] == 0 {
		t.Errorf("%s has used no CPU: %v", group, r.before)
	}
	sources := map[string]string{
		"cpu_usage_seconds_total": "cpu.stat usage_usec", "cpu_user_seconds_total": "cpu.stat user_usec", "cpu_system_seconds_total": "cpu.stat system_usec",
		"memory_usage_bytes": "memory.current", "memory_max_usage_bytes": "memory.peak", "memory_swap": "memory.swap.current",
		"memory_rss": "memory.stat anon", "memory_cache": "memory.stat file", "memory_kernel_usage": "memory.stat kernel",
		"memory_total_inactive_file_bytes": "memory.stat inactive_file", "memory_failcnt": "memory.events max",
		`memory_failures_total failure_type="pgfault" scope="container"`: "memory.stat pgfault",
		`fs_reads_total device="/dev/vda"`:                               disk + " rios", `fs_reads_bytes_total device="/dev/vda"`: disk + " rbytes",
		`fs_writes_total device="/dev/vda"`: disk + " wios", `fs_writes_bytes_total device="/dev/vda"`: disk + " wbytes",
	}
	for _, resource := range []string{"cpu", "memory", "io"} {
		sources["pressure_"+resource+"_waiting_seconds_total"] = resource + ".pressure some total"
		sources["pressure_"+resource+"_stalled_seconds_total"] = resource + ".pressure full total"
	}
	if r.before["cpu.stat nr_periods"] > 0 {
		sources["cpu_cfs_periods_total"], sources["cpu_cfs_throttled_periods_total"] = "cpu.stat nr_periods", "cpu.stat nr_throttled"
		sources["cpu_cfs_throttled_seconds_total"] = "cpu.stat throttled_usec"
	}
	for series, key := range sources {
		if _, ok := r.before[key]; ok {
			got := cadvisor.value(t, "container_"+series, fmt.Sprintf("id=%q", group))
			if strings.Contains(series, "seconds") {
				got *= 1e6
			}
			r.expect(t, series+" of "+group, key, got)
		}
	}
}
