//go:build linux

package cgroup

import (
	"strings"
	"testing"

	v1 "k8s.io/api/core/v1"
	"k8s.io/apimachinery/pkg/types"

	"github.com/vkubelet/vkubelet/provider/providertest/isolate"
)

const (
	idle = "exec sleep 1000"
	// hold keeps 24 MiB in the container's /dev, which is a tmpfs.
	hold = "head -c 24M /dev/zero >/dev/held; sleep 1000; :"
)

func TestClassesAreWeighedAndAdopted(t *testing.T) {
	h := newHost(t, "runc")
	h.expect("/vkubelet-n", limits{3072, unlimited, 768 * mi, unlimited})
	h.expect("/vkubelet-n/besteffort", limits{2, unlimited, unlimited, unlimited})
	weighs := func(shares int64) {
		t.Helper()
		h.expect("/vkubelet-n/burstable", limits{shares, unlimited, unlimited, unlimited})
	}
	must(t, h.EnsurePod(newPod("one", needs("cpu=1", ""))))
	must(t, h.EnsurePod(newPod("two", needs("cpu=500m", ""))))
	must(t, h.EnsurePod(newPod("exact", exactly("cpu=1 memory=10Mi"))))
	h.expect("/vkubelet-n/podexact", limits{1024, 100_000, 10 * mi, 64})
	weighs(1536)

	options := testOptions()
	options.Reserved = nil
	var err error
	h.Tree, err = Open(options)
	must(t, err)
	h.expect("/vkubelet-n", limits{4096, unlimited, 1024 * mi, unlimited})
	must(t, h.RemovePod("two"))
	weighs(1024)

	must(t, h.Reset())
	must(t, h.EnsurePod(newPod("one", needs("cpu=250m", ""))))
	h.expect("/vkubelet-n", limits{4096, unlimited, 1024 * mi, unlimited})
	weighs(256)
}

func TestUsage(t *testing.T) {
	eachRuntime(t, func(t *testing.T, h *host) {
		pod := newPod("p", needs("", ""))
		h.start(pod, 0, hold)
		eventually(t, "the container's memory and two processes show", func() bool {
			used, err := h.Usage(pod, "a")
			must(t, err)
			return used.WorkingSetBytes >= 24*mi && used.Processes == 2 && used.CPUNanoseconds > 0 && used.RSSBytes > 0
		})
		if used, err := h.PodWorkingSet(pod); used < 24*mi {
			t.Errorf("the pod uses %d: %v", used, err)
		}
		if left, err := h.MemoryAvailable(); left <= 0 || left > (768-24)*mi {
			t.Errorf("pods may take %d more: %v", left, err)
		}
	})
}

func TestOOMKilled(t *testing.T) {
	eachRuntime(t, func(t *testing.T, h *host) {
		pod := newPod("p", exactly("memory=32Mi"), exactly("memory=32Mi"))
		h.start(pod, 0, idle)
		h.start(pod, 1, "sleep 0.1; exec tail /dev/zero")
		eventually(t, "the greedy container is killed", func() bool { return h.OOMKilled(pod, "b") })
		if h.OOMKilled(pod, "a") {
			t.Error("its neighbour is blamed too")
		}
	})
}

func TestResize(t *testing.T) {
	eachRuntime(t, func(t *testing.T, h *host) {
		sized := func(text string) *v1.Pod { return newPod("p", exactly(text), exactly(text)) }
		resize := func(pod *v1.Pod, index int) error {
			return h.Resize(pod, &pod.Spec.Containers[index], pod.Spec.Containers[index].Name)
		}
		const group = "/vkubelet-n/podp"
		small, large := sized("cpu=250m memory=64Mi"), sized("cpu=1 memory=256Mi")
		h.start(small, 0, hold)
		h.start(small, 1, idle)
		h.expect(group+"/a", limits{256, 25_000, 64 * mi, unlimited})

		must(t, resize(large, 0))
		must(t, resize(large, 1))
		h.expect(group+"/a", limits{1024, 100_000, 256 * mi, unlimited})
		h.expect(group, limits{2048, 200_000, 512 * mi, 64})

		must(t, h.EnsurePod(small))
		h.expect(group, limits{512, 200_000, 512 * mi, 64})
		must(t, resize(small, 0))
		h.expect(group, limits{512, 125_000, 320 * mi, 64})
		// The other container is resized by a restart.
		h.call("delete", "--force", "b")
		h.start(small, 1, idle)
		h.expect(group, limits{512, 50_000, 128 * mi, 64})

		eventually(t, "the memory is in use", func() bool {
			used, _ := h.Usage(small, "a")
			return used.WorkingSetBytes >= 24*mi
		})
		const tooLow = `attempting to set container "a" memory limit (16777216) below current usage (`
		if err := resize(sized("cpu=1 memory=16Mi"), 0); err == nil || !strings.HasPrefix(err.Error(), tooLow) {
			t.Errorf("got %v, want %s", err, tooLow)
		}
		h.expect(group+"/a", limits{256, 25_000, 64 * mi, unlimited})
	})
}

func TestPodIsLimitedOnlyOnceEveryContainerIs(t *testing.T) {
	h := newHost(t, "runc")
	before, after := needs("cpu=250m", ""), needs("cpu=250m", "cpu=500m memory=64Mi")
	h.start(newPod("p", before, before), 0, idle)
	h.start(newPod("p", before, before), 1, idle)
	pod := newPod("p", after, after)
	must(t, h.Resize(pod, &pod.Spec.Containers[0], "a"))
	h.expect("/vkubelet-n/burstable/podp", limits{512, unlimited, unlimited, 64})
	must(t, h.Resize(pod, &pod.Spec.Containers[1], "b"))
	h.expect("/vkubelet-n/burstable/podp", limits{512, 100_000, 128 * mi, 64})
}

func TestRemovePodLeavesNothing(t *testing.T) {
	test := func(t *testing.T, h *host) {
		pod, other := newPod("p", needs("cpu=1", ""), needs("", "")), newPod("q", needs("", ""), needs("", ""), needs("", ""))
		h.start(pod, 0, "sleep 1000 & sleep 1000")
		h.start(pod, 1, idle)
		h.start(other, 2, idle)
		h.call("pause", "b")
		for range 2 {
			must(t, h.RemovePod("p"))
		}
		h.expectGone("vkubelet-n/burstable/podp")
		for _, uid := range []types.UID{"", "p/../.."} {
			if h.RemovePod(uid) == nil {
				t.Errorf("the UID %q is accepted", uid)
			}
		}
		if used, err := h.Usage(other, "c"); used.Processes != 1 {
			t.Errorf("another pod has %d processes: %v", used.Processes, err)
		}
	}
	eachRuntime(t, test)
	t.Run("hybrid", func(t *testing.T) {
		if IsHybrid() && isolate.Inside() {
			t.Error("a plain layout is taken for a hybrid")
		}
		if !isolate.Hybrid(t) {
			t.Skip("SKIPPED: the host has no hybrid cgroup layout")
		}
		if !IsHybrid() {
			t.Error("the hybrid layout is not seen")
		}
		test(t, newHost(t, "runc"))
	})
}
