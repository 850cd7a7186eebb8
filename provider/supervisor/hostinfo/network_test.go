package hostinfo

import (
	"fmt"
	"strings"
	"testing"
	"testing/fstest"

	"github.com/google/go-cmp/cmp"

	"github.com/vkubelet/vkubelet/provider"
)

func interfaceTable(names ...string) *strings.Reader {
	var table strings.Builder
	table.WriteString("Inter-|   Receive   |  Transmit\n face |bytes packets errs drop fifo frame compressed multicast|bytes packets errs drop fifo colls carrier compressed\n")
	for _, name := range names {
		fmt.Fprintf(&table, "%6s:18446744073709551615 2 3 4 0 0 0 0 5 6 7 8 0 0 0 0\n", name)
	}
	return strings.NewReader(table.String())
}

func TestInterfacesAreThoseThatCadvisorReports(t *testing.T) {
	is := provider.Measured
	got := parseInterfaces(interfaceTable("lo", "veth12", "docker0", "bad\xff", "eth0", "eth0", "past-the-limit"), 1)
	want := []provider.InterfaceTraffic{{
		Name:        "eth0",
		Received:    provider.Traffic{Bytes: is(1<<64 - 1), Packets: is(2), Errors: is(3), Dropped: is(4)},
		Transmitted: provider.Traffic{Bytes: is(5), Packets: is(6), Errors: is(7), Dropped: is(8)},
	}}
	if diff := cmp.Diff(want, got); diff != "" {
		t.Error(diff)
	}
	if got := parseInterfaces(interfaceTable("br1", "br2", "br3", "eth0"), 2); len(got) != 3 || got[2].Name != "eth0" {
		t.Errorf("a pod with many interfaces has %v", got)
	}
	network := NetworkStats(parseInterfaces(interfaceTable("tunl0", "eth0", "net1"), maxPodInterfaces))
	if network.Name != "eth0" || *network.TxBytes != 5 || *network.RxErrors != 3 || len(network.Interfaces) != 3 {
		t.Errorf("got %+v", network)
	}
}

func TestTaskLimitIsTheLowerOfTwo(t *testing.T) {
	limit := taskLimit(fstest.MapFS{
		"sys/kernel/pid_max": {Data: []byte("4194304\n")}, "sys/kernel/threads-max": {Data: []byte("7000\n")},
		"loadavg": {Data: []byte("0.10 0.20 0.30 2/345 6789\n")},
	})
	if *limit.MaxPID != 7000 || *limit.NumOfRunningProcesses != 345 {
		t.Errorf("got %d of %d", *limit.NumOfRunningProcesses, *limit.MaxPID)
	}
	if limit := taskLimit(fstest.MapFS{}); limit != nil {
		t.Errorf("a system without /proc gives %+v", limit)
	}
}
