package hostinfo

import (
	"os"
	"path/filepath"
	"testing"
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
