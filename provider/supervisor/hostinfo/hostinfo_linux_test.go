package hostinfo

import (
	"os"
	"path/filepath"
	"testing"
	"testing/fstest"
)

func TestMissingCPUTimeIsNamed(t *testing.T) {
	proc := t.TempDir()
	if err := os.WriteFile(filepath.Join(proc, "meminfo"), []byte("MemTotal: 2 kB\nMemAvailable: 1 kB\n"), 0o600); err != nil {
		t.Fatal(err)
	}
	t.Setenv("HOST_PROC", proc)
	const want = "reading the host's CPU time: the system gives none"
	if _, err := Stats(t.Context(), proc); err == nil || err.Error() != want {
		t.Errorf("got %v, want %s", err, want)
	}
}

func TestIDsComeFromTheKubeletsFiles(t *testing.T) {
	root := fstest.MapFS{}
	for _, c := range []struct{ path, content, machineID, systemUUID string }{
		{"var/lib/dbus/machine-id", "dbus\n", "dbus", ""},
		{"etc/machine-id", "etc\n", "etc", "etc"},
		{"proc/device-tree/system-id", "tree\x00", "etc", "tree"},
		{"sys/class/dmi/id/product_uuid", "dmi\n", "etc", "dmi"},
	} {
		root[c.path] = &fstest.MapFile{Data: []byte(c.content)}
		if machineID, systemUUID := identify(root); machineID != c.machineID || systemUUID != c.systemUUID {
			t.Errorf("%+v: got %q and %q", c, machineID, systemUUID)
		}
	}
}
