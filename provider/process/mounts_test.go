package process

import (
	"io/fs"
	"os"
	"path/filepath"
	"testing"
)

func TestEveryFolderOfANewSubPathHasTheVolumesMode(t *testing.T) {
	volume, want := realPath(t.TempDir()), fs.ModeDir|fs.ModeSticky|0o775
	if err := os.Chmod(volume, want); err != nil {
		t.Fatal(err)
	}
	if err := (&link{at: "/data", source: volume, subPath: "a/b"}).resolve(); err != nil {
		t.Fatal(err)
	}
	for _, name := range []string{"a", "a/b"} {
		info, err := os.Stat(filepath.Join(volume, name))
		if err != nil {
			t.Fatal(err)
		}
		if info.Mode() != want {
			t.Errorf("%s: got %v, want %v", name, info.Mode(), want)
		}
	}
}
