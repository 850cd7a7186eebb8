//go:build linux

package csi

import (
	"fmt"
	"testing"
	"time"

	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/types"
	stats "k8s.io/kubelet/pkg/apis/stats/v1alpha1"
)

func TestStatsAreAskedForOnDemandAndKept(t *testing.T) {
	r := newRig(t, func(timing *timing) { timing.statsWait = time.Hour })
	path := r.mustMount(claim("a", "h"))
	r.mustMount(inline("b"))
	r.wantCalls(stage, publish, publish)

	got := r.Stats(t.Context(), "a")
	if len(got) != 1 || got[0].Time.IsZero() {
		t.Fatalf("got %v", got)
	}
	got[0].Time = metav1.Time{}
	wantEqual(t, "figures", got[0], stats.VolumeStats{Name: "data", PVCRef: &stats.PVCReference{Namespace: "ns", Name: "claim-h"}, FsStats: stats.FsStats{
		CapacityBytes: count(100), UsedBytes: count(30), AvailableBytes: count(70), Inodes: count(10), InodesUsed: count(4),
	}})
	if got := r.Stats(t.Context(), "b"); len(got) != 1 || got[0].PVCRef != nil {
		t.Errorf("got %v for an inline volume", got)
	}
	r.Stats(t.Context(), "a")
	r.wantCalls(getStats, getStats)

	// After a reboot the driver would measure the node's disk.
	r.restart()
	wantEqual(t, "volumes that may not be mounted", len(r.Stats(t.Context(), "a")), 0)
	r.Resume(claim("a", "h"), path)
	wantEqual(t, "volumes that are", len(r.Stats(t.Context(), "a")), 1)
}

func TestHungDriverHoldsUpNoScrapeAndGetsFewCalls(t *testing.T) {
	r := newRig(t, func(timing *timing) { timing.statsAge, timing.statsWait, timing.call = 0, time.Millisecond, time.Hour })
	const pods = 2 * maxStatsCalls
	for i := range pods {
		r.mustMount(inline(types.UID(fmt.Sprint(i))))
	}
	r.driver.takeCalls()
	arrived, _ := r.driver.hold(getStats)
	for i := range 2 * pods {
		wantEqual(t, "figures", len(r.Stats(t.Context(), types.UID(fmt.Sprint(i%pods)))), 0)
	}
	for range maxStatsCalls {
		<-arrived
	}
	wantEqual(t, "calls", len(r.driver.takeCalls()), maxStatsCalls)
	r.mustUnmount("0")
}
