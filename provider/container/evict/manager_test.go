//go:build linux

package evict

import (
	"fmt"
	"os"
	"path/filepath"
	"strings"
	"testing"
	"time"

	"golang.org/x/sys/unix"
	v1 "k8s.io/api/core/v1"
	"k8s.io/apimachinery/pkg/api/resource"

	"github.com/vkubelet/vkubelet/provider/podspec"
	"github.com/vkubelet/vkubelet/provider/providertest/isolate"
)

func asks(memory string) v1.ResourceRequirements {
	return v1.ResourceRequirements{Requests: one(v1.ResourceMemory, memory)}
}

func TestMemoryPressureEvictsNoMoreThanItMust(t *testing.T) {
	onNode(t, func(t *testing.T, n *node) {
		n.add("first", 0, 40*mi, asks("10Mi"))
		n.add("second", 0, 20*mi)
		n.add("third", 0, 10*mi)
		n.after(time.Minute)
		n.expectPressure(false, false)

		n.do(func() { n.supplies.Memory.Available = 50 * mi })
		n.after(checkPeriod+2*time.Second, "first")
		n.expectPressure(true, false)
		n.after(time.Second, "first", "second")
		n.after(4*time.Minute, "first", "second")
		n.expectPressure(true, false)
		n.after(2*time.Minute, "first", "second")
		n.expectPressure(false, false)
		const low = "The node was low on resource: memory. Threshold quantity: 100Mi, available: "
		n.expectMessages(
			low+"50Mi. Container a was using 40Mi, request is 10Mi, has larger consumption of memory. ",
			low+"90Mi. Container a was using 20Mi, request is 0, has larger consumption of memory. ",
		)
		n.do(func() {
			if n.changes != 2 {
				t.Errorf("the Node was told of %d changes, want 2", n.changes)
			}
		})
	})
}

func TestRanking(t *testing.T) {
	onNode(t, func(_ *testing.T, n *node) {
		n.add("waits since the boot", 0, 0)
		n.do(func() { n.pods[0].Containers = nil })
		n.add("critical", podspec.CriticalPriority, 9*mi)
		n.add("within, high", 5, 8*mi, asks("8Mi"))
		n.add("within, low", -5, 7*mi, asks("1Gi"))
		n.add("far over, high", 5, 9*mi)
		n.add("just over", 0, 9*mi, asks("8Mi"))
		n.add("well over", 0, 3*mi)
		n.do(func() { n.supplies.Memory.Available = 0 })
		n.after(time.Hour, "well over", "just over", "far over, high", "within, low", "within, high")
	})
}

func TestAPodsSecretsCountAsItsMemory(t *testing.T) {
	isolate.Need(t)
	onNode(t, func(t *testing.T, n *node) {
		n.add("bystander", 0, 2*mi)
		n.add("with secrets", 0, mi)
		dir := filepath.Join(n.dir, "run", "with secrets")
		must(t, os.MkdirAll(dir, 0o700))
		must(t, unix.Mount("tmpfs", dir, "tmpfs", 0, ""))
		defer func() { must(t, unix.Unmount(dir, 0)) }()
		fill(t, dir+"/key", 2*mi)
		n.do(func() { n.supplies.Memory.Available = 99 * mi })
		n.after(time.Minute, "with secrets")
	})
}

func TestAStuckPodHoldsUpTheNextOnlyForAWhile(t *testing.T) {
	onNode(t, func(_ *testing.T, n *node) {
		n.add("stuck", 0, 300*mi)
		n.add("next", 0, 200*mi)
		n.do(func() { n.stuck, n.supplies.Memory.Available = "stuck", 0 })
		n.after(podEndTimeout, "stuck")
		n.after(time.Hour, "stuck", "next")
	})
}

func TestImagesGoBeforePods(t *testing.T) {
	onNode(t, func(t *testing.T, n *node) {
		n.add("light", 0, 0)
		n.add("heavy", 0, 0)
		n.write("layers/light-a/file", mi)
		n.write("pods/heavy/scratch/file", 2*mi)
		for _, step := range []struct{ free, want int64 }{{160, 160}, {140, 200}, {50, 200}} {
			n.do(func() { n.images, n.supplies.Disk.Available = 500*mi, step.free*mi })
			n.after(checkPeriod)
			n.do(func() {
				if got := n.supplies.Disk.Available / mi; got != step.want {
					t.Errorf("%d MiB free became %d, want %d", step.free, got, step.want)
				}
			})
		}
		n.do(func() { n.images, n.supplies.Disk.Available = 10*mi, 50*mi })
		n.after(checkPeriod, "heavy")
		n.expectPressure(false, true)
		n.expectMessages("The node was low on resource: ephemeral-storage. Threshold quantity: 100Mi, available: 60Mi. ")
	})
}

func TestDeadLogsGoBeforePodsAndIdlePodsStay(t *testing.T) {
	onNode(t, func(_ *testing.T, n *node) {
		n.add("idle", -5, 0)
		n.write("logs/idle/a/0.log", 100)
		n.write("pods/idle/etc/hosts", 100)
		n.add("writer", 0, 0)
		n.write("layers/writer-a/file", 2*mi)
		n.addDeadLog("finished", 10, true)
		n.addDeadLog("crash", 10, false)
		n.addDeadLog("earlier", 2*mi, false)
		n.addDeadLog("evicted", 3*mi, true)

		n.do(func() { n.supplies.Disk.Available = 98 * mi })
		n.after(time.Minute)
		n.expectDeadLogs("crash", "earlier", "finished")

		n.do(func() { n.supplies.Disk.Available, n.supplies.Inodes.Available = 50*mi, 0 })
		n.after(time.Hour, "writer")
		n.expectDeadLogs("crash")
		n.expectPressure(false, true)
	})
}

func TestWhatIsOnAnotherDiskIsLeftAlone(t *testing.T) {
	logs := smallDisk(t)
	onNode(t, func(t *testing.T, n *node) {
		must(t, os.Symlink(logs, n.dir+"/logs"))
		n.add("noisy", 0, 0)
		n.write("logs/noisy/a/0.log", 4*mi)
		n.addDeadLog("evicted", 4*mi, true)
		n.do(func() { n.supplies.Disk.Available = 99 * mi })
		n.after(time.Minute)
		n.expectDeadLogs("evicted")
		n.expectPressure(false, true)
	})
}

func TestAPullInFlightEvictsNobody(t *testing.T) {
	onNode(t, func(_ *testing.T, n *node) {
		n.add("writer", 0, 0)
		n.write("layers/writer-a/file", 2*mi)
		n.addDeadLog("finished", mi, true)
		n.do(func() { n.supplies.Disk.Available, n.pulling = 50*mi, 60*mi })
		n.after(time.Minute)
		n.expectDeadLogs("finished")
		n.do(func() { n.pulling = 40 * mi })
		n.after(time.Minute, "writer")
	})
}

func TestInodePressure(t *testing.T) {
	onNode(t, func(_ *testing.T, n *node) {
		n.add("bytes", 0, mi)
		n.add("files", 0, mi)
		n.write("layers/bytes-a/file", 2*mi)
		for i := range 200 {
			n.write(fmt.Sprint("layers/files-a/", i), 0)
		}
		n.do(func() { n.supplies.Inodes.Available = 49 })
		n.after(checkPeriod, "files")
		n.do(func() { n.supplies = Supplies{} })
		n.after(time.Minute, "files")
		n.expectPressure(false, true)
		n.expectMessages("The node was low on resource: inodes. Threshold quantity: 50, available: 49. ")
	})
}

func TestStorageLimits(t *testing.T) {
	onNode(t, func(_ *testing.T, n *node) {
		limited := v1.ResourceRequirements{Limits: one(v1.ResourceEphemeralStorage, "1Mi")}
		volume := n.add("volume", 0, 0)
		n.do(func() {
			source := v1.VolumeSource{EmptyDir: &v1.EmptyDirVolumeSource{SizeLimit: new(resource.MustParse("1Mi"))}}
			volume.Spec.Volumes = []v1.Volume{{Name: "data", VolumeSource: source}}
		})
		n.add("pod", 0, 0, limited)
		n.add("container", 0, 0, limited, limited)
		n.add("free", 0, 0)
		n.add("critical", podspec.CriticalPriority, 0, limited)
		const most = mi * 3 / 4
		for path := range strings.FieldsSeq("pods/volume/data/1 layers/volume-a/1 layers/pod-a/1 layers/container-b/1") {
			n.write(path, most)
		}
		n.write("layers/free-a/1", 2*mi)
		n.write("layers/critical-a/1", 2*mi)
		n.after(time.Minute)

		for path := range strings.FieldsSeq("pods/volume/data/2 pods/pod/data/2 logs/container/b/0.log") {
			n.write(path, most)
		}
		n.after(time.Minute, "volume", "pod", "container")
		n.expectPressure(false, false)
		n.expectMessages(
			`Usage of EmptyDir volume "data" exceeds the limit "1Mi". `,
			`Pod ephemeral local storage usage exceeds the total limit of containers 1Mi. `,
			`Container b exceeded its local ephemeral storage limit "1Mi". `,
		)
	})
}

func TestReserved(t *testing.T) {
	for thresholds, want := range map[Thresholds][2]int64{
		{}: {0, 0},
		{MemoryBytes: 7, DiskFree: DiskShare{Percent: 10}}: {7, 105},
		{DiskFree: DiskShare{Percent: 10, Size: 9}}:        {0, 9},
	} {
		got := thresholds.Reserved(one(v1.ResourceEphemeralStorage, "1050"))
		if got.Memory().Value() != want[0] || got.StorageEphemeral().Value() != want[1] {
			t.Errorf("%+v reserves %v, want %v", thresholds, got, want)
		}
	}
}
