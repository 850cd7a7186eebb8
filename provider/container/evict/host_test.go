//go:build linux

package evict

import (
	"os"
	"testing"

	"golang.org/x/sys/unix"

	"github.com/vkubelet/vkubelet/provider/providertest/isolate"
)

func smallDisk(t *testing.T) string {
	t.Helper()
	isolate.Need(t)
	dir := t.TempDir()
	must(t, unix.Mount("tmpfs", dir, "tmpfs", 0, "size=16m,nr_inodes=100,huge=never"))
	t.Cleanup(func() { must(t, unix.Unmount(dir, unix.MNT_DETACH)) })
	return dir
}

func TestMeasureHost(t *testing.T) {
	dir := smallDisk(t)
	fill(t, dir+"/file", 4*mi)
	got, err := MeasureHost(dir, func() (int64, error) { return 5, nil })
	must(t, err)
	if got.Disk != (Supply{12 * mi, 16 * mi}) || got.Inodes != (Supply{98, 100}) || got.Memory.Available != 5 {
		t.Errorf("got %+v", got)
	}

	got, err = MeasureHost(dir+"/missing", func() (int64, error) { return 0, os.ErrNotExist })
	if err == nil || got.Disk != (Supply{}) || got.Memory.Available == 0 {
		t.Errorf("got %+v, %v; want an error, no disk, and the host's memory", got, err)
	}
}
