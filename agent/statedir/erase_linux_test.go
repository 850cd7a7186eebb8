package statedir

import (
	"os"
	"path/filepath"
	"strings"
	"syscall"
	"testing"

	"github.com/vkubelet/vkubelet/provider/providertest/isolate"
)

func TestMain(m *testing.M) { os.Exit(isolate.Main(m)) }

func TestEraseNeverCrossesAMount(t *testing.T) {
	isolate.Need(t)
	// The directory is a mount point itself, and is reached through a link.
	disk, data, link := t.TempDir(), t.TempDir(), filepath.Join(t.TempDir(), "state")
	must(t, syscall.Mount("tmpfs", disk, "tmpfs", 0, ""))
	defer func() { must(t, syscall.Unmount(disk, syscall.MNT_DETACH)) }()
	must(t, os.Symlink(disk, link))
	d, err := Open(link, tenant())
	must(t, err)
	defer func() { must(t, d.Close()) }()

	volume, kept := filepath.Join(disk, "pods", "a volume"), filepath.Join(data, "kept")
	must(t, os.MkdirAll(volume, 0o700))
	must(t, os.WriteFile(kept, nil, 0o600))
	must(t, syscall.Mount(data, volume, "", syscall.MS_BIND, ""))
	if err := d.Erase(); err == nil || !strings.Contains(err.Error(), volume+" is a mount point") {
		t.Errorf("got %v, want the mount named", err)
	}

	must(t, syscall.Unmount(volume, 0))
	must(t, d.Erase())
	if left, err := os.ReadDir(disk); err != nil || len(left) > 0 {
		t.Errorf("%v is left; error %v", left, err)
	}
	_, err = os.Stat(kept)
	must(t, err)
}
