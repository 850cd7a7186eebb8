package httpapi_test

import (
	"compress/gzip"
	"context"
	"errors"
	"fmt"
	"io"
	"net/http"
	"strings"
	"sync"
	"sync/atomic"
	"testing"
	"time"

	"github.com/google/go-cmp/cmp"
	dto "github.com/prometheus/client_model/go"
	"github.com/prometheus/common/expfmt"
	"github.com/prometheus/common/model"
	stats "k8s.io/kubelet/pkg/apis/stats/v1alpha1"

	"github.com/vkubelet/vkubelet/provider"
)

// measuredBackend also has cgroups, and figures that cost more.
type measuredBackend struct {
	backend
	metrics     func() (*provider.CgroupMetrics, error)
	completions *atomic.Int32
}

func (b measuredBackend) CgroupMetrics(context.Context) (*provider.CgroupMetrics, error) {
	return b.metrics()
}

func (b measuredBackend) CompleteStats(_ context.Context, summary *stats.Summary) {
	b.completions.Add(1)
	summary.Node.Rlimit = &stats.RlimitStats{MaxPID: new(int64(99))}
}

// parseCadvisor returns the value of each series, named with the labels that are not empty.
func parseCadvisor(t *testing.T, text string) map[string]float64 {
	t.Helper()
	parser := expfmt.NewTextParser(model.LegacyValidation)
	families, err := parser.TextToMetricFamilies(strings.NewReader(text))
	must(t, err)
	values := map[string]float64{}
	for name, family := range families {
		// These two are named against the convention.
		isCounter := strings.HasSuffix(name, "_total") && name != "container_fs_inodes_total" || name == "container_memory_failcnt"
		if isCounter != (family.GetType() == dto.MetricType_COUNTER) || family.GetHelp() == "" {
			t.Errorf("%s is a %v with the help %q", name, family.GetType(), family.GetHelp())
		}
		for _, metric := range family.GetMetric() {
			words := []string{name}
			for _, label := range metric.GetLabel() {
				if label.GetValue() != "" {
					words = append(words, label.GetName()+"="+label.GetValue())
				}
			}
			series := strings.Join(words, " ")
			if _, repeated := values[series]; repeated {
				t.Errorf("%s is given twice", series)
			}
			values[series] = metric.GetCounter().GetValue() + metric.GetGauge().GetValue()
		}
	}
	return values
}

func cgroupMetrics() (*provider.CgroupMetrics, error) {
	is := provider.Measured
	pressure := func(some uint64) *stats.PSIStats {
		return &stats.PSIStats{Some: stats.PSIData{Total: some * 1e6}, Full: stats.PSIData{Total: some * 5e5}}
	}
	return &provider.CgroupMetrics{
		Machine: provider.Machine{BootID: "b", MachineID: "m", SystemUUID: "s", Cores: is(4), MemoryBytes: is(1 << 33), SwapBytes: is(0)},
		Cgroups: []provider.Cgroup{{
			ID: "/", StartTime: time.Unix(1000, 0), OOMKills: is(1), Processes: is(2), Threads: is(3), MaxThreads: is(4),
			CPU: provider.CgroupCPU{
				Nanoseconds: is(1500e6), UserNanoseconds: is(1e9), SystemNanoseconds: is(500e6), Periods: is(5), ThrottledPeriods: is(6),
				ThrottledNanoseconds: is(7e9), Shares: is(8), QuotaMicroseconds: is(9), PeriodMicroseconds: is(10),
			},
			Memory: provider.CgroupMemory{
				Usage: is(11), MaxUsage: is(12), WorkingSet: is(13), RSS: is(14), Cache: is(15), Swap: is(16), MappedFile: is(17), ActiveFile: is(18),
				InactiveFile: is(19), Kernel: is(20), LimitHits: is(21), PageFaults: is(22), MajorPageFaults: is(23), Limit: is(24), SwapLimit: is(25), Reservation: is(26),
			},
			CPUPressure: pressure(27), MemoryPressure: pressure(28), IOPressure: pressure(29),
			Interfaces: []provider.InterfaceTraffic{{
				Name:        "eth0",
				Received:    provider.Traffic{Bytes: is(30), Packets: is(31), Errors: is(32), Dropped: is(33)},
				Transmitted: provider.Traffic{Bytes: is(34), Packets: is(35), Errors: is(36), Dropped: is(37)},
			}},
			Disks:       []provider.DiskTraffic{{Device: "/dev/sda", Reads: 38, Writes: 39, ReadBytes: 40, WrittenBytes: 41}},
			FileSystems: []provider.FileSystemUsage{{Device: "/dev/sda1", UsedBytes: is(42), CapacityBytes: is(43), Inodes: is(44), FreeInodes: is(45)}},
		}, {
			ID: "/p/c", Namespace: "default", Pod: "web", Name: "c", Image: "a\"b\\c\nd\xff", Container: "app", Memory: provider.CgroupMemory{RSS: is(0)},
		}},
	}, nil
}

func TestCadvisorNamesEachFigure(t *testing.T) {
	got := parseCadvisor(t, startNode(t, measuredBackend{metrics: cgroupMetrics}).get("/metrics/cadvisor", 200, ""))
	const app = " container=app id=/p/c image=a\"b\\c\nd\uFFFD name=c namespace=default pod=web"
	const machine = " boot_id=b machine_id=m system_uuid=s"
	for _, series := range []string{"container_last_seen id=/", "container_last_seen" + app} {
		if got[series] <= 1000 {
			t.Errorf("%s is %v", series, got[series])
		}
		delete(got, series)
	}
	want := map[string]float64{
		"container_scrape_error": 0, "container_memory_rss" + app: 0,
		"machine_cpu_cores" + machine: 4, "machine_memory_bytes" + machine: 1 << 33, "machine_swap_bytes" + machine: 0,
	}
	for series, value := range map[string]float64{
		"start_time_seconds": 1000, "oom_events_total": 1, "processes": 2, "threads": 3, "threads_max": 4,
		"cpu_usage_seconds_total cpu=total": 1.5, "cpu_user_seconds_total": 1, "cpu_system_seconds_total": 0.5,
		"cpu_cfs_periods_total": 5, "cpu_cfs_throttled_periods_total": 6, "cpu_cfs_throttled_seconds_total": 7,
		"spec_cpu_shares": 8, "spec_cpu_quota": 9, "spec_cpu_period": 10,
		"memory_usage_bytes": 11, "memory_max_usage_bytes": 12, "memory_working_set_bytes": 13, "memory_rss": 14, "memory_cache": 15,
		"memory_swap": 16, "memory_mapped_file": 17, "memory_total_active_file_bytes": 18, "memory_total_inactive_file_bytes": 19,
		"memory_kernel_usage": 20, "memory_failcnt": 21,
		"memory_failures_total failure_type=pgfault scope=container": 22, "memory_failures_total failure_type=pgfault scope=hierarchy": 22,
		"memory_failures_total failure_type=pgmajfault scope=container": 23, "memory_failures_total failure_type=pgmajfault scope=hierarchy": 23,
		"spec_memory_limit_bytes": 24, "spec_memory_swap_limit_bytes": 25, "spec_memory_reservation_limit_bytes": 26,
		"pressure_cpu_waiting_seconds_total": 27, "pressure_cpu_stalled_seconds_total": 13.5,
		"pressure_memory_waiting_seconds_total": 28, "pressure_memory_stalled_seconds_total": 14,
		"pressure_io_waiting_seconds_total": 29, "pressure_io_stalled_seconds_total": 14.5,
		"network_receive_bytes_total interface=eth0": 30, "network_receive_packets_total interface=eth0": 31,
		"network_receive_errors_total interface=eth0": 32, "network_receive_packets_dropped_total interface=eth0": 33,
		"network_transmit_bytes_total interface=eth0": 34, "network_transmit_packets_total interface=eth0": 35,
		"network_transmit_errors_total interface=eth0": 36, "network_transmit_packets_dropped_total interface=eth0": 37,
		"fs_reads_total device=/dev/sda": 38, "fs_writes_total device=/dev/sda": 39,
		"fs_reads_bytes_total device=/dev/sda": 40, "fs_writes_bytes_total device=/dev/sda": 41,
		"fs_usage_bytes device=/dev/sda1": 42, "fs_limit_bytes device=/dev/sda1": 43,
		"fs_inodes_total device=/dev/sda1": 44, "fs_inodes_free device=/dev/sda1": 45,
	} {
		words := strings.Fields(series)
		want[strings.Join(append([]string{"container_" + words[0], "id=/"}, words[1:]...), " ")] = value
	}
	if diff := cmp.Diff(want, got); diff != "" {
		t.Error(diff)
	}
}

func TestCadvisorFromASummary(t *testing.T) {
	withTraffic := func() (*stats.Summary, error) {
		all, _ := summary()
		eth0 := stats.InterfaceStats{Name: "eth0", RxBytes: new(uint64(9))}
		all.Pods[0].Network = &stats.NetworkStats{InterfaceStats: eth0, Interfaces: []stats.InterfaceStats{eth0}}
		all.Pods = append(all.Pods, all.Pods[0])
		return all, nil
	}
	noCgroups := func() (*provider.CgroupMetrics, error) { return nil, errors.ErrUnsupported }
	text := startNode(t, measuredBackend{backend: backend{stats: withTraffic}, metrics: noCgroups}).get("/metrics/cadvisor", 200, `cpu="total"} 1.5 2000000`)
	got := parseCadvisor(t, text)
	const web = " namespace=default pod=web"
	for series, want := range map[string]float64{
		"container_memory_working_set_bytes id=/":                                                                                           4096,
		"container_memory_working_set_bytes id=/default/web/poduid-1" + web:                                                                 4096,
		"container_memory_working_set_bytes container=app id=/default/web/poduid-1/app_1000 name=default_web_app_1000" + web:                4096,
		"container_cpu_usage_seconds_total container=app id=/default/web/poduid-0/app_900 name=default_web_app_900" + web + " cpu=total":    1.5,
		"container_network_receive_bytes_total id=/default/web/poduid-1/pause image=pause name=default_web_pause" + web + " interface=eth0": 9,
	} {
		if got[series] != want {
			t.Errorf("%s is %v, want %v, in:\n%s", series, got[series], want, text)
		}
	}
	for _, unmeasured := range []string{"container_memory_rss", "container_network_transmit", "machine_"} {
		if strings.Contains(text, unmeasured) {
			t.Errorf("%s is made up in:\n%s", unmeasured, text)
		}
	}
}

func TestCadvisorStaysUpWithoutFigures(t *testing.T) {
	if text := startNode(t, struct{ provider.Provider }{}).get("/metrics/cadvisor", 200, ""); text != "" {
		t.Errorf("a provider with no stats gives %q", text)
	}
	failing := backend{stats: func() (*stats.Summary, error) { return nil, errors.New("no procfs") }}
	startNode(t, failing).get("/metrics/cadvisor", 200, "\ncontainer_scrape_error 1\n")
	panicking := backend{stats: func() (*stats.Summary, error) { panic("not implemented") }}
	startNode(t, panicking).get("/metrics/cadvisor", 200, "\ncontainer_scrape_error 1\n")
}

func TestCadvisorServesOthersWhileScrapersDoNotRead(t *testing.T) {
	// The page is larger than the buffers of a connection.
	large := &provider.CgroupMetrics{}
	for i := range 16 {
		large.Cgroups = append(large.Cgroups, provider.Cgroup{ID: fmt.Sprint(i), Image: strings.Repeat("x", 1<<20)})
	}
	n := startNode(t, measuredBackend{metrics: func() (*provider.CgroupMetrics, error) { return large, nil }})
	n.client.Transport.(*http.Transport).DisableCompression = true
	// Each would take until an earlier one is given up.
	n.client.Timeout = 20 * time.Second
	for range 6 {
		defer n.open("get:metrics", http.MethodGet, "/metrics/cadvisor").Body.Close()
	}
}

func TestCadvisorCompressesForManyScrapersAndMeasuresOneAtATime(t *testing.T) {
	var measuring sync.Mutex
	n := startNode(t, measuredBackend{metrics: func() (*provider.CgroupMetrics, error) {
		if !measuring.TryLock() {
			return nil, errors.New("two measurements overlap")
		}
		defer measuring.Unlock()
		return cgroupMetrics()
	}})
	scrape := func(accept string, compressed bool) error {
		request, _ := http.NewRequestWithContext(t.Context(), http.MethodGet, n.config.Host+"/metrics/cadvisor", nil)
		request.Header.Set("Authorization", "Bearer get:metrics")
		request.Header.Set("Accept-Encoding", accept)
		response, err := n.client.Do(request)
		if err != nil {
			return err
		}
		defer response.Body.Close()
		var body io.Reader = response.Body
		if compressed != (response.Header.Get("Content-Encoding") == "gzip") {
			return fmt.Errorf("the headers are %v", response.Header)
		} else if compressed {
			if body, err = gzip.NewReader(body); err != nil {
				return err
			}
		}
		text, err := io.ReadAll(body)
		if !strings.HasSuffix(string(text), `device="/dev/sda1"} 45`+"\n") {
			return errors.Join(err, fmt.Errorf("got %q", text))
		}
		return err
	}
	var scrapers sync.WaitGroup
	for range 3 {
		for accept, compressed := range map[string]bool{"gzip": true, "zstd, gzip;q=0.5": true, "gzip;q=0": false, "identity": false} {
			scrapers.Go(func() {
				if err := scrape(accept, compressed); err != nil {
					t.Errorf("accepting %q: %v", accept, err)
				}
			})
		}
	}
	scrapers.Wait()
}

func TestOnlyTheFullSummaryPaysForCostlyFigures(t *testing.T) {
	var completions atomic.Int32
	n := startNode(t, measuredBackend{backend: backend{stats: summary}, completions: &completions})
	n.get("/metrics/resource", 200, "")
	n.get("/stats/summary?only_cpu_and_memory=true", 200, "")
	n.get("/stats/summary", 200, `"maxpid":99`)
	if got := completions.Load(); got != 1 {
		t.Errorf("the costly figures were taken %d times", got)
	}
}
