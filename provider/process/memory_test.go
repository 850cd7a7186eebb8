package process

import (
	"bytes"
	"log/slog"
	"os"
	"path/filepath"
	"strings"
	"testing"
)

func must(t *testing.T, err error) {
	t.Helper()
	if err != nil {
		t.Fatal(err)
	}
}

func exists(path string) bool {
	_, err := os.Lstat(path)
	return err == nil
}

// memoryWithAPod opens the folder as a new agent does.
func memoryWithAPod(t *testing.T, stateDir, place string) *memoryFolder {
	t.Helper()
	m := openMemoryFolder(stateDir, func() []string { return []string{place} }, slog.New(slog.DiscardHandler))
	must(t, m.add("pod"))
	return m
}

func TestMemoryFolderOutlastsTheAgentButNotItsLastPod(t *testing.T) {
	state, place := t.TempDir(), t.TempDir()
	dir := memoryWithAPod(t, state, place).path()
	next := memoryWithAPod(t, state, place)
	must(t, next.add("other"))
	must(t, next.remove("pod"))
	if next.path() != dir || !exists(filepath.Join(dir, "other")) {
		t.Errorf("the folder was %s and is %s", dir, next.path())
	}
	must(t, next.remove("other"))
	if exists(dir) || exists(filepath.Join(state, memoryLink)) || next.path() == dir {
		t.Errorf("%s is still there, or still in use", dir)
	}
}

func TestMemoryFolderIsNeverSomebodyElses(t *testing.T) {
	for name, take := range map[string]func(t *testing.T, dir string){
		"a link": func(t *testing.T, dir string) { must(t, os.Symlink(t.TempDir(), dir)) },
		"another user's": func(t *testing.T, dir string) {
			must(t, os.Mkdir(dir, 0o777))
			if os.Chown(dir, 64001, 64001) != nil {
				t.Skip("only root can give a folder away")
			}
		},
	} {
		t.Run(name, func(t *testing.T) {
			state, place := t.TempDir(), t.TempDir()
			running := memoryWithAPod(t, state, place)
			dir := running.path()
			must(t, os.RemoveAll(dir))
			take(t, dir)
			if running.path() == dir || memoryWithAPod(t, state, place).path() == dir || exists(filepath.Join(dir, "pod")) {
				t.Errorf("%s is in use", dir)
			}
		})
	}
}

func TestMemoryOfADeletedStateDirectoryIsSwept(t *testing.T) {
	place, deleted, unseen := t.TempDir(), t.TempDir(), t.TempDir()
	kept, swept, foreign := memoryWithAPod(t, t.TempDir(), place).path(), memoryWithAPod(t, deleted, place).path(), memoryWithAPod(t, unseen, place).path()
	must(t, os.RemoveAll(deleted))
	must(t, os.RemoveAll(unseen))
	must(t, os.Remove(filepath.Join(foreign, ownerLink)))
	must(t, os.Symlink("mnt:[1] "+unseen, filepath.Join(foreign, ownerLink)))
	memoryWithAPod(t, t.TempDir(), place)
	if !exists(kept) || exists(swept) || !exists(foreign) {
		t.Errorf("left: a live agent's %t, a deleted one's %t, that of another namespace %t", exists(kept), exists(swept), exists(foreign))
	}
}

func TestWithNoTmpfsTheLogSaysSoOnce(t *testing.T) {
	var log bytes.Buffer
	state := t.TempDir()
	m := openMemoryFolder(state, func() []string { return nil }, slog.New(slog.NewTextHandler(&log, nil)))
	for range 2 {
		must(t, m.add("pod"))
		if !exists(filepath.Join(state, filepath.Base(m.path()), "pod")) {
			t.Errorf("the folder is %s", m.path())
		}
		must(t, m.remove("pod"))
	}
	if strings.Count(log.String(), "on disk") != 1 {
		t.Errorf("the log is:\n%s", &log)
	}
}
