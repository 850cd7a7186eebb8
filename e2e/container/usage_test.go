package container

import (
	"context"
	"encoding/json"
	"errors"
	"fmt"
	"os"
	"os/exec"
	"path/filepath"
	"runtime"
	"slices"
	"strconv"
	"strings"
	"testing"

	v1 "k8s.io/api/core/v1"
	"k8s.io/apimachinery/pkg/api/resource"
	statsapi "k8s.io/kubelet/pkg/apis/stats/v1alpha1"

	"github.com/vkubelet/vkubelet/e2e/expect"
	"github.com/vkubelet/vkubelet/e2e/harness"
)

const mebibyte = 1 << 20

// cadvisorScrape holds the value of each series of /metrics/cadvisor, by its name and labels as they were written.
type cadvisorScrape map[string]float64

func (n node) cadvisor() cadvisorScrape {
	n.T.Helper()
	scrape := cadvisorScrape{}
	for line := range strings.Lines(n.Fetch("/metrics/cadvisor")) {
		if strings.HasPrefix(line, "#") {
			continue
		}
		series, text, _ := strings.Cut(strings.TrimSpace(line), " ")
		value, err := strconv.ParseFloat(text, 64)
		expect.NoError(n.T, err)
		if _, repeated := scrape[series]; repeated {
			n.T.Errorf("%s is given twice", series)
		}
		scrape[series] = value
	}
	return scrape
}

// values selects series by matchers such as pod=web, container= and image!=.
func (s cadvisorScrape) values(name string, matchers ...string) (values []float64) {
	for series, value := range s {
		family, labels, _ := strings.Cut(series, "{")
		fails := func(matcher string) bool {
			label, want, _ := strings.Cut(matcher, "=")
			label, negated := strings.CutSuffix(label, "!")
			return strings.Contains(","+labels, fmt.Sprintf(",%s=%q", label, want)) == negated
		}
		if family == name && !slices.ContainsFunc(matchers, fails) {
			values = append(values, value)
		}
	}
	return values
}

// between expects one series, with a value in the range.
func (s cadvisorScrape) between(least, most float64, name string, matchers ...string) error {
	if got := s.values(name, matchers...); len(got) != 1 || got[0] < least || got[0] > most {
		return fmt.Errorf("%s%v is %v, want one value from %v to %v", name, matchers, got, least, most)
	}
	return nil
}

// expectNoFall compares the counters with those of an earlier scrape.
func (s cadvisorScrape) expectNoFall(t *testing.T, earlier cadvisorScrape) {
	t.Helper()
	for series, before := range earlier {
		if now, ok := s[series]; ok && strings.Contains(series, "_total{") && !strings.Contains(series, "inodes") && now < before {
			t.Errorf("%s fell from %v to %v", series, before, now)
		}
	}
}

func (n node) summaryOf(pod *v1.Pod) (statsapi.NodeStats, statsapi.PodStats) {
	n.T.Helper()
	var summary statsapi.Summary
	expect.NoError(n.T, json.Unmarshal([]byte(n.Fetch("/stats/summary")), &summary))
	for _, p := range summary.Pods {
		if p.PodRef.UID == string(pod.UID) {
			return summary.Node, p
		}
	}
	return summary.Node, statsapi.PodStats{}
}

func volumeNamed(pod statsapi.PodStats, name string) *statsapi.VolumeStats {
	for i := range pod.VolumeStats {
		if pod.VolumeStats[i].Name == name {
			return &pod.VolumeStats[i]
		}
	}
	return nil
}

// usesMebibytes allows for folders and small files.
func usesMebibytes(what string, usage *statsapi.FsStats, want uint64) error {
	if usage == nil || usage.UsedBytes == nil || usage.CapacityBytes == nil || usage.InodesUsed == nil {
		return fmt.Errorf("%s lacks figures: %+v", what, usage)
	}
	if used := *usage.UsedBytes; used == 0 || used/mebibyte != want {
		return fmt.Errorf("%s uses %d bytes, want %d MiB", what, used, want)
	}
	return nil
}

func TestUsageOfAKnownLoad(t *testing.T) {
	t.Parallel()
	n := newNode(t)
	n.Start()
	n.SetConfigMap("settings", map[string]string{"key": "value"})
	n.SetSecret("secret", map[string]string{"key": "value"})
	expect.NoError(t, os.Mkdir(n.path("local"), 0o755))
	n.bind("usage-local", v1.PersistentVolumeSource{Local: &v1.LocalVolumeSource{Path: n.path("local")}})
	n.bind("usage-host", v1.PersistentVolumeSource{HostPath: hostPath(n.path("local")).HostPath})
	pod := n.limited(`fill() { head -c $(($2 << 20)) /dev/urandom >$1; }
		fill /tmp/file 1; fill /disk/file 2; fill /memory/file 8; note filled yes; `+serve, nil, amounts("1", "64Mi"))
	for name, source := range map[string]v1.VolumeSource{
		"disk": emptyDir(), "settings": harness.ConfigMapVolume("settings"), "secret": harness.SecretVolume("secret"),
		"memory": {EmptyDir: &v1.EmptyDirVolumeSource{Medium: v1.StorageMediumMemory, SizeLimit: new(resource.MustParse("16Mi"))}},
		"local":  claimed("usage-local"), "host": claimed("usage-host"),
	} {
		harness.Mount(pod, name, source)
	}
	quiet := n.Create(n.pod(idle))
	pod = n.Run(pod)
	n.Notes("filled", 1)
	n.Await(quiet, "run", harness.Running("main"))
	awaitAnswer(t, pod.Status.PodIP, pod)
	n.exec(quiet, "wget -qO /dev/null http://"+pod.Status.PodIP+"/file")

	ofPod, ofQuiet, cores := "pod="+pod.Name, "pod="+quiet.Name, float64(runtime.NumCPU())
	expect.Eventually(t, "the load in /metrics/cadvisor", func(context.Context) error {
		s := n.cadvisor()
		return errors.Join(
			s.between(0, 0, "container_scrape_error"),
			s.between(cores, cores, "machine_cpu_cores"),
			s.between(0.001, 1e9, "container_cpu_usage_seconds_total", "id=/", "cpu=total"),
			// Each of the mixin's ways to select containers finds one series.
			s.between(0.001, 60, "container_cpu_usage_seconds_total", ofPod, "image!="),
			s.between(8*mebibyte, 64*mebibyte, "container_memory_working_set_bytes", ofPod, "container!=", "image="+images.busybox),
			s.between(8*mebibyte, 64*mebibyte, "container_memory_working_set_bytes", ofPod, "container=", "image="),
			s.between(64*mebibyte, 64*mebibyte, "container_spec_memory_limit_bytes", ofPod, "container=main"),
			s.between(1e5, 1e5, "container_spec_cpu_quota", ofPod, "container=main"),
			s.between(1, 1e5, "container_cpu_cfs_periods_total", ofPod, "container=main"),
			s.between(3, 5, "container_processes", ofPod),
			s.between(0, 0, "container_oom_events_total", ofPod, "container=main"),
			s.between(mebibyte, 2*mebibyte, "container_fs_usage_bytes", ofPod),
			s.between(mebibyte, 1.2*mebibyte, "container_network_transmit_bytes_total", ofPod, "image!=", "interface=eth0"),
			s.between(mebibyte, 1.2*mebibyte, "container_network_receive_bytes_total", ofQuiet),
			s.between(1, 0.2*mebibyte, "container_network_receive_bytes_total", ofPod),
		)
	})
	expect.Equal(t, "periods without a quota", n.cadvisor().values("container_cpu_cfs_periods_total", ofQuiet), nil)

	var host statsapi.NodeStats
	var p statsapi.PodStats
	expect.Eventually(t, "the load in /stats/summary", func(context.Context) error {
		host, p = n.summaryOf(pod)
		errs := []error{usesMebibytes("the pod", p.EphemeralStorage, 3), usesMebibytes("the root", p.Containers[0].Rootfs, 1)}
		for name, want := range map[string]uint64{"disk": 2, "memory": 8, "settings": 0, "secret": 0} {
			if volume := volumeNamed(p, name); volume == nil {
				errs = append(errs, errors.New("no volume "+name))
			} else {
				errs = append(errs, usesMebibytes(name, &volume.FsStats, want))
			}
		}
		if volumeNamed(p, "local") == nil || host.Runtime == nil || p.Containers[0].Logs.CapacityBytes == nil {
			errs = append(errs, errors.New("a file system has no figures"))
		}
		return errors.Join(errs...)
	})
	expect.Equal(t, "the size of the volume in memory", *volumeNamed(p, "memory").CapacityBytes, 16*mebibyte)
	expect.Equal(t, "the claim", *volumeNamed(p, "local").PVCRef, statsapi.PVCReference{Namespace: pod.Namespace, Name: "usage-local"})
	expect.Equal(t, "the claim's size", *volumeNamed(p, "local").CapacityBytes, *host.Fs.CapacityBytes)
	expect.Equal(t, "a claim of a hostPath", volumeNamed(p, "host"), nil)
	expect.Equal(t, "mebibytes sent", *p.Network.TxBytes/mebibyte, 1)
	for what, figure := range map[string]uint64{
		"page faults": *p.Containers[0].Memory.PageFaults, "images": *host.Runtime.ImageFs.UsedBytes, "the host's interfaces": uint64(len(host.Network.Interfaces)),
		"PIDs": uint64(*host.Rlimit.MaxPID), "all pods' memory": *host.SystemContainers[0].Memory.WorkingSetBytes,
	} {
		expect.Equal(t, "a figure for "+what, figure > 0, true)
	}
	expect.Equal(t, "all pods have a rate", host.SystemContainers[0].CPU.UsageNanoCores != nil, true)
	expect.Contains(t, "/metrics", n.Fetch("/metrics"), fmt.Sprintf(`kubelet_volume_stats_capacity_bytes{namespace=%q,persistentvolumeclaim="usage-local"}`, pod.Namespace))
}

func TestUsageOfThrottledAndKilledContainers(t *testing.T) {
	long(t)
	t.Parallel()
	n := newNode(t)
	n.Start()
	const hog = "dd if=/dev/zero of=/dev/null bs=200M count=1"
	busy := n.Run(n.limited("trap 'exit 0' TERM; while :; do :; done", nil, amounts("20m", "32Mi")))
	killed := n.limited("note run yes; if [ ! -e /disk/ran ]; then touch /disk/ran; await grow; exec "+hog+"; fi; "+idle, nil, amounts("1", "32Mi"))
	killed.Spec.RestartPolicy = v1.RestartPolicyAlways
	harness.Mount(killed, "disk", emptyDir())
	killed = n.Run(killed)
	onHost := n.pod(idle)
	onHost.Spec.HostNetwork = true
	onHost = n.Run(onHost)

	ofBusy, ofKilled := "pod="+busy.Name, "pod="+killed.Name
	var before cadvisorScrape
	expect.Eventually(t, "throttling", func(context.Context) error {
		before = n.cadvisor()
		return errors.Join(
			before.between(10, 1e6, "container_cpu_cfs_throttled_periods_total", ofBusy, "container=main"),
			before.between(0.5, 1e6, "container_cpu_cfs_throttled_seconds_total", ofBusy, "container=main"),
			before.between(0, 0, "container_oom_events_total", ofKilled, "container="),
		)
	})
	expect.Equal(t, "the interfaces of a pod on the host's network",
		len(before.values("container_network_receive_bytes_total", "pod="+onHost.Name)), len(before.values("container_network_receive_bytes_total", "id=/")))

	// The kill outlives the container in its pod's series, and outlives the agent.
	n.Release("grow")
	n.Notes("run", 2)
	n.Await(killed, "run again", func(pod *v1.Pod) bool { return harness.Restarted(pod) && harness.Running("main")(pod) })
	n.Kill()
	n.Start()
	after := n.cadvisor()
	expect.NoError(t, errors.Join(
		after.between(1, 1, "container_oom_events_total", ofKilled, "container="),
		after.between(0, 0, "container_oom_events_total", ofKilled, "container=main"),
		after.between(0, 1e9, "container_network_receive_bytes_total", ofKilled),
	))
	after.expectNoFall(t, before)

	// Under cgroup v2 the kernel kills the whole container.
	if !exists("/sys/fs/cgroup/cgroup.controllers") {
		n.exec(killed, hog+" || true")
		expect.NoError(t, n.cadvisor().between(1, 1, "container_oom_events_total", ofKilled, "container=main"))
	}
}

func TestUsageOfAPodBetweenRuns(t *testing.T) {
	long(t)
	t.Parallel()
	n := newNode(t)
	n.Start()
	pod := n.pod("head -c 2097152 /dev/urandom >/disk/file; cp /disk/file /memory; exit 1")
	pod.Spec.RestartPolicy = v1.RestartPolicyAlways
	harness.Mount(pod, "disk", emptyDir())
	harness.Mount(pod, "memory", v1.VolumeSource{EmptyDir: &v1.EmptyDirVolumeSource{Medium: v1.StorageMediumMemory}})
	pod = n.Await(n.Create(pod), "back off", harness.Waiting("CrashLoopBackOff"))
	expect.Eventually(t, "the figures of a pod in which nothing runs", func(context.Context) error {
		_, p := n.summaryOf(pod)
		if len(p.Containers) > 0 || p.Network == nil || p.CPU == nil || p.Memory == nil || *p.Memory.WorkingSetBytes < 2*mebibyte {
			return fmt.Errorf("got %+v", p)
		}
		return errors.Join(usesMebibytes("the pod", p.EphemeralStorage, 2),
			n.cadvisor().between(0.001, 60, "container_cpu_usage_seconds_total", "pod="+pod.Name, "container="))
	})
	n.remove(pod)
	expect.Equal(t, "the series of a pod that is gone", n.cadvisor().values("container_last_seen", "pod="+pod.Name), nil)
}

func TestUsageOfADisk(t *testing.T) {
	long(t)
	t.Parallel()
	n := newNode(t)
	backing := n.write("disk", strings.Repeat("\x00", 8*mebibyte))
	out, err := exec.Command("losetup", "--find", "--show", backing).Output()
	if err != nil {
		t.Skip("no loop device: ", err)
	}
	device := strings.TrimSpace(string(out))
	t.Cleanup(func() { harness.Succeed(t, exec.Command("losetup", "--detach", device)) })
	n.Start()
	pod := n.pod(fmt.Sprintf("await go; dd if=/dev/zero of=%[1]s bs=64k count=64 oflag=direct; dd if=%[1]s of=/dev/null bs=64k count=32 iflag=direct; note done yes; ", device) + idle)
	harness.MainOf(pod).SecurityContext.Privileged = new(true)
	pod = n.Run(pod)
	if !exists("/sys/fs/cgroup/cgroup.controllers") {
		// Under cgroup v1, a recent kernel counts only for a device on which some group has a limit.
		limit := fmt.Sprintf("/sys/fs/cgroup/blkio/vkubelet-%s/blkio.throttle.read_iops_device", n.Name)
		expect.NoError(t, os.WriteFile(limit, []byte(read(t, "/sys/class/block/"+filepath.Base(device)+"/dev")+" 1000000"), 0))
	}
	n.Release("go")
	n.Notes("done", 1)
	selector := []string{"pod=" + pod.Name, "container=main", "device=" + device}
	expect.Eventually(t, "the traffic of "+device, func(context.Context) error {
		s := n.cadvisor()
		return errors.Join(
			s.between(4*mebibyte, 4*mebibyte, "container_fs_writes_bytes_total", selector...),
			s.between(2*mebibyte, 2*mebibyte, "container_fs_reads_bytes_total", selector...),
			s.between(64, 66, "container_fs_writes_total", selector...),
			s.between(32, 32, "container_fs_reads_total", selector...),
			s.between(4*mebibyte, 1e18, "container_fs_writes_bytes_total", "id=/", "device="+device),
		)
	})
}
