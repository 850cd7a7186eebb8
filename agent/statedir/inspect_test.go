package statedir

import (
	"os"
	"path/filepath"
	"runtime"
	"testing"
)

func TestInspectSeesTheHolderComeAndGo(t *testing.T) {
	path, tenant := filepath.Join(t.TempDir(), "a", "state"), Tenant{Node: "edge", Provider: "mock"}
	inspect := func() Inspection {
		t.Helper()
		found, err := Inspect(path, tenant)
		if err != nil {
			t.Fatal(err)
		}
		return found
	}
	if found := inspect(); found != (Inspection{Nearest: filepath.Dir(filepath.Dir(path))}) {
		t.Errorf("before the first agent: %+v", found)
	}

	dir, err := Open(path, tenant)
	if err != nil {
		t.Fatal(err)
	}
	want := Inspection{Nearest: path, Format: currentFormat, AgentID: dir.AgentID(), Holder: Holder{Running: true}}
	if runtime.GOOS == "linux" {
		want.Holder.PID = int32(os.Getpid())
	}
	if found := inspect(); found != want {
		t.Errorf("while it is open: %+v, want %+v", found, want)
	}

	if err := dir.Close(); err != nil {
		t.Fatal(err)
	}
	if err := os.Chmod(path, 0o755); err != nil {
		t.Fatal(err)
	}
	want.Holder, want.Exposed = Holder{}, true
	if found := inspect(); found != want {
		t.Errorf("afterwards: %+v, want %+v", found, want)
	}
}
