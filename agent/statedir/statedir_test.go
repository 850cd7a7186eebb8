package statedir

import (
	"io/fs"
	"os"
	"path/filepath"
	"strings"
	"testing"

	"github.com/google/go-cmp/cmp"
)

func tenant() Tenant { return Tenant{Node: "edge", Provider: "process"} }

func must(t *testing.T, err error) {
	t.Helper()
	if err != nil {
		t.Fatal(err)
	}
}

func open(t *testing.T, path string, tenant Tenant) *Dir {
	t.Helper()
	d, err := Open(path, tenant)
	must(t, err)
	t.Cleanup(func() { _ = d.Close() })
	return d
}

func refused(t *testing.T, path string, tenant Tenant, cause string) {
	t.Helper()
	if _, err := Open(path, tenant); err == nil || !strings.Contains(err.Error(), cause) || !strings.Contains(err.Error(), path) {
		t.Errorf("got %v, want an error with the path and %q", err, cause)
	}
}

func modeOf(t *testing.T, path string) fs.FileMode {
	t.Helper()
	info, err := os.Stat(path)
	must(t, err)
	return info.Mode().Perm()
}

func TestOneAgentAtATime(t *testing.T) {
	path := filepath.Join(t.TempDir(), "new", "state")
	first := open(t, path, tenant())
	if mode := modeOf(t, path); mode != 0o700 {
		t.Errorf("mode %o, want 700", mode)
	}
	refused(t, path, tenant(), "in use by another")
	must(t, first.Close())

	if second := open(t, path, tenant()); second.AgentID() != first.AgentID() {
		t.Errorf("the ID changed from %q to %q", first.AgentID(), second.AgentID())
	}
	if other := open(t, t.TempDir(), tenant()); other.AgentID() == first.AgentID() {
		t.Errorf("two directories share the ID %q", other.AgentID())
	}
}

func TestTenantIsFixedByBind(t *testing.T) {
	path := t.TempDir()
	must(t, open(t, path, Tenant{"mistyped", "mock"}).Close())
	d := open(t, path, tenant())
	must(t, d.Bind())
	must(t, d.Close())

	refused(t, path, Tenant{"other", "process"}, "VKUBELET_NODE_NAME=edge")
	refused(t, path, Tenant{"edge", "mock"}, "VKUBELET_PROVIDER=process")
	open(t, path, tenant())
}

func TestRefusedDirectoryIsLeftAlone(t *testing.T) {
	for cause, files := range map[string]map[string]string{
		"newer than":           {formatFile: "2\n", "pods": "x"},
		"no version number":    {formatFile: "", "pods": "x"},
		"not vkubelet's":       {"thesis.tex": "x"},
		"cannot be understood": {formatFile: "1\n", lockFile: "", identityFile: `{"id":`},
		"is missing":           {formatFile: "1\n", lockFile: "", "pods": "x"},
	} {
		path := t.TempDir()
		must(t, os.Chmod(path, 0o755))
		for name, content := range files {
			must(t, os.WriteFile(filepath.Join(path, name), []byte(content), 0o600))
		}
		refused(t, path, tenant(), cause)

		after := map[string]string{}
		entries, err := os.ReadDir(path)
		must(t, err)
		for _, entry := range entries {
			content, err := os.ReadFile(filepath.Join(path, entry.Name()))
			must(t, err)
			after[entry.Name()] = string(content)
		}
		if diff := cmp.Diff(files, after); diff != "" || modeOf(t, path) != 0o755 {
			t.Errorf("%s: mode %o, content:\n%s", cause, modeOf(t, path), diff)
		}
	}
}

func TestLooseModeIsTightened(t *testing.T) {
	for before, want := range map[fs.FileMode]fs.FileMode{0o777: 0o711, 0o711: 0o711, 0o744: 0o700} {
		path := t.TempDir()
		for _, name := range []string{"keeper", "lost+found", ".format123"} {
			must(t, os.Mkdir(filepath.Join(path, name), 0o700))
		}
		must(t, os.Chmod(path, before))
		if open(t, path, tenant()); modeOf(t, path) != want {
			t.Errorf("%o became %o, want %o", before, modeOf(t, path), want)
		}
	}
}

func TestAnotherUsersDirectory(t *testing.T) {
	if os.Geteuid() != 0 {
		t.Skip("only root can give a directory away")
	}
	path := t.TempDir()
	must(t, os.Chown(path, 12345, 12345))
	refused(t, path, tenant(), "owned by user 12345")
}
