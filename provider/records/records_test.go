package records

import (
	"os"
	"path/filepath"
	"slices"
	"testing"
)

func TestOpenRemovesOnlyWhatAnInterruptedSaveLeft(t *testing.T) {
	dir := t.TempDir()
	folder := Folder[string](dir)
	if err := folder.Save("a", "kept"); err != nil {
		t.Fatal(err)
	}
	draft, foreign := filepath.Join(dir, ".a.json123"), filepath.Join(dir, "a.json.bak")
	for _, path := range []string{draft, foreign} {
		if err := os.WriteFile(path, []byte(`"ha`), 0o600); err != nil {
			t.Fatal(err)
		}
	}
	if paths, err := folder.Open(); err != nil || !slices.Equal(paths, []string{folder.Path("a"), foreign}) {
		t.Errorf("got %q, %v", paths, err)
	}
	if _, err := os.Stat(draft); !os.IsNotExist(err) {
		t.Errorf("the draft stays: %v", err)
	}
	if record, err := folder.Read(folder.Path("a")); err != nil || record != "kept" {
		t.Errorf("got %q, %v", record, err)
	}
}
