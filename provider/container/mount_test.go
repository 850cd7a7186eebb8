//go:build linux

package container

import (
	"os"
	"path/filepath"
	"strconv"
	"strings"
	"testing"

	"golang.org/x/sys/unix"

	"github.com/vkubelet/vkubelet/provider/providertest/isolate"
)

func TestRemovalSparesWhatIsMountedOrLinked(t *testing.T) {
	isolate.Need(t)
	host, box := t.TempDir(), filepath.Join(t.TempDir(), "box")
	kept, nested := filepath.Join(host, "kept"), filepath.Join(host, "nested")
	must(t, os.WriteFile(kept, nil, 0o600))
	must(t, ensureTmpfs(nested, 0, ""))
	t.Cleanup(func() { must(t, removeMounted(nested)) })
	must(t, os.WriteFile(filepath.Join(nested, "kept"), nil, 0o600))

	stacked, file := filepath.Join(box, "a", "b", "stacked"), filepath.Join(box, "file")
	must(t, os.MkdirAll(filepath.Join(stacked, "covered"), 0o700))
	must(t, unix.Mount(host, stacked, "", unix.MS_BIND|unix.MS_REC, ""))
	must(t, unix.Mount("", stacked, "", unix.MS_SLAVE, ""))
	must(t, unix.Mount(host, stacked, "", unix.MS_BIND|unix.MS_REC, ""))
	must(t, os.WriteFile(file, nil, 0o600))
	must(t, unix.Mount(kept, file, "", unix.MS_BIND, ""))
	must(t, os.Symlink(host, filepath.Join(box, "link")))
	for i := range 1500 {
		must(t, os.Link(kept, filepath.Join(box, "a", strconv.Itoa(i))))
	}

	must(t, removeMounted(box, box, filepath.Join(box, "absent")))
	if exists(box) {
		t.Error("the folder is still there")
	}
	if !exists(kept) || !exists(filepath.Join(nested, "kept")) {
		t.Error("the host lost a file or a mount")
	}
}

func TestRemovalOfATreeDeeperThanAnyPath(t *testing.T) {
	box, name := t.TempDir(), strings.Repeat("d", unix.NAME_MAX)
	dir, err := os.OpenRoot(box)
	must(t, err)
	for range 200 {
		must(t, dir.Mkdir(name, 0o700))
		inner, err := dir.OpenRoot(name)
		must(t, err)
		must(t, dir.Close())
		dir = inner
	}
	must(t, dir.Close())
	must(t, removeMounted(box))
	if exists(box) {
		t.Error("the folder is still there")
	}
}

func TestAFailedRemovalNamesTheWholePath(t *testing.T) {
	box := t.TempDir()
	path := filepath.Join(box, strings.Repeat("d", unix.NAME_MAX+1))
	if err := removeMounted(path); err == nil || !strings.Contains(err.Error(), "remove "+path+":") {
		t.Errorf("got %v, want an error that names %s", err, path)
	}
}
