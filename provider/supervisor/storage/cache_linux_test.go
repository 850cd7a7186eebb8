package storage

import (
	"context"
	"fmt"
	"os"
	"path/filepath"
	"testing"
	"time"

	"golang.org/x/sys/unix"
	stats "k8s.io/kubelet/pkg/apis/stats/v1alpha1"

	"github.com/vkubelet/vkubelet/provider/providertest/isolate"
)

// awaitReading asks until the target has a reading, as a busy machine may outlast one call.
func awaitReading(t *testing.T, cache *Cache, want Target, others ...Target) *stats.FsStats {
	t.Helper()
	for deadline := time.Now().Add(30 * time.Second); time.Now().Before(deadline); time.Sleep(5 * time.Millisecond) {
		if reading := cache.Read(t.Context(), append(others, want))[want]; reading != nil {
			return reading
		}
	}
	t.Fatalf("no reading of %+v", want)
	return nil
}

func TestReadingsAreKeptUntilDueOrMeasuredForEviction(t *testing.T) {
	var cache Cache
	dir := t.TempDir()
	megabytes := func() uint64 { return *awaitReading(t, &cache, Files(dir)).UsedBytes / mi }
	fill(t, filepath.Join(dir, "a"), mi)
	first := megabytes()
	fill(t, filepath.Join(dir, "b"), mi)
	if kept := megabytes(); first != 1 || kept != 1 {
		t.Errorf("got %d MiB and then %d, want one reading of 1", first, kept)
	}
	if fresh := cache.Measure(t.Context(), dir).Bytes / mi; fresh != 2 || megabytes() != 2 {
		t.Errorf("eviction found %d MiB and left %d, want 2", fresh, megabytes())
	}
	fill(t, filepath.Join(dir, "c"), mi)
	cache.entries[Files(dir)].due = time.Now()
	for deadline := time.Now().Add(30 * time.Second); megabytes() != 3; time.Sleep(5 * time.Millisecond) {
		if time.Now().After(deadline) {
			t.Fatal("the reading that was due is not taken again")
		}
	}

	cache.entries[Files(dir)].asked = time.Now().Add(-2 * keepFor)
	if cache.Read(t.Context(), nil); len(cache.entries) > 0 {
		t.Errorf("what nobody asks for is kept: %v", cache.entries)
	}
}

func TestAHungFileSystemCostsOnlyItsOwnReading(t *testing.T) {
	isolate.Need(t)
	device, err := os.OpenFile("/dev/fuse", os.O_RDWR, 0)
	if err != nil {
		isolate.Skip(t, err.Error())
	}
	hung, sound := t.TempDir(), t.TempDir()
	// Nothing ever reads the device, so each call on the folder blocks.
	mount(t, "hung", hung, "fuse", 0, fmt.Sprintf("fd=%d,rootmode=40000,user_id=0,group_id=0", device.Fd()))
	defer device.Close()
	mount(t, "tmpfs", sound, "tmpfs", unix.MS_NODEV, "size=4m")
	fill(t, filepath.Join(sound, "file"), mi)

	var cache Cache
	got := awaitReading(t, &cache, FileSystem(sound), FileSystem(hung))
	if *got.CapacityBytes != 4*mi || *got.UsedBytes != mi || *got.AvailableBytes != 3*mi {
		t.Errorf("got %d used and %d free of %d", *got.UsedBytes, *got.AvailableBytes, *got.CapacityBytes)
	}
	if covered := awaitReading(t, &cache, Files(hung)); *covered.InodesUsed != 0 {
		t.Errorf("the walk entered a mount, and found %d files", *covered.InodesUsed)
	}
	first, again := cache.request(t.Context(), []Target{FileSystem(hung)}), cache.request(t.Context(), []Target{FileSystem(hung)})
	if len(first) != 1 || len(again) != 1 || first[0] != again[0] {
		t.Fatal("the call that hangs was made again")
	}
	// Once this is closed, no caller waits for it.
	<-first[0]
	readings := cache.Read(t.Context(), []Target{FileSystem(hung), Files(hung)})
	if readings[FileSystem(hung)] != nil || readings.Sum(nil, hung, sound) != nil {
		t.Errorf("a figure was made up: %v", readings)
	}
}

func TestALargeWalkWaitsItsTurnAndIsNeverCutShort(t *testing.T) {
	var cache Cache
	large, small := t.TempDir(), t.TempDir()
	for i := range 10 {
		fill(t, filepath.Join(large, fmt.Sprint(i)), 0)
	}
	cache.largeWalks.Lock()
	outlasted, cancel := context.WithCancel(t.Context())
	cancel()
	result := make(chan *stats.FsStats)
	go func() { result <- cache.measure(t.Context(), outlasted, Files(large)) }()
	if got := cache.measure(t.Context(), t.Context(), Files(small)); *got.InodesUsed != 1 {
		t.Errorf("the small folder has %d inodes", *got.InodesUsed)
	}
	select {
	case <-result:
		t.Fatal("two large walks ran at once")
	default:
	}
	cache.largeWalks.Unlock()
	if got := <-result; *got.InodesUsed != 11 {
		t.Errorf("the large folder has %d inodes", *got.InodesUsed)
	}
}
