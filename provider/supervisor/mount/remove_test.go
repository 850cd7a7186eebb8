//go:build linux

package mount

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
	host, sandbox := t.TempDir(), filepath.Join(t.TempDir(), "sandbox")
	kept, nested := filepath.Join(host, "kept"), filepath.Join(host, "nested")
	must(t, os.WriteFile(kept, nil, 0o600))
	must(t, EnsureTmpfs(nested, 0, ""))
	t.Cleanup(func() { must(t, Remove(nested)) })
	must(t, os.WriteFile(filepath.Join(nested, "kept"), nil, 0o600))

	stacked, file := filepath.Join(sandbox, "a", "b", "stacked"), filepath.Join(sandbox, "file")
	must(t, os.MkdirAll(filepath.Join(stacked, "covered"), 0o700))
	must(t, unix.Mount(host, stacked, "", unix.MS_BIND|unix.MS_REC, ""))
	must(t, unix.Mount("", stacked, "", unix.MS_SLAVE, ""))
	must(t, unix.Mount(host, stacked, "", unix.MS_BIND|unix.MS_REC, ""))
	must(t, os.WriteFile(file, nil, 0o600))
	must(t, unix.Mount(kept, file, "", unix.MS_BIND, ""))
	must(t, os.Symlink(host, filepath.Join(sandbox, "link")))
	for i := range 1500 {
		must(t, os.Link(kept, filepath.Join(sandbox, "a", strconv.Itoa(i))))
	}

	must(t, Remove(sandbox, sandbox, filepath.Join(sandbox, "absent")))
	if exists(sandbox) {
		t.Error("the folder is still there")
	}
	if !exists(kept) || !exists(filepath.Join(nested, "kept")) {
		t.Error("the host lost a file or a mount")
	}
}

func TestRemovalOfATreeDeeperThanAnyPath(t *testing.T) {
	sandbox, name := t.TempDir(), strings.Repeat("d", unix.NAME_MAX)
	dir, err := os.OpenRoot(sandbox)
	must(t, err)
	for range 200 {
		must(t, dir.Mkdir(name, 0o700))
		inner, err := dir.OpenRoot(name)
		must(t, err)
		must(t, dir.Close())
		dir = inner
	}
	must(t, dir.Close())
	must(t, Remove(sandbox))
	if exists(sandbox) {
		t.Error("the folder is still there")
	}
}

func TestAFailedRemovalNamesTheWholePath(t *testing.T) {
	sandbox := t.TempDir()
	path := filepath.Join(sandbox, strings.Repeat("d", unix.NAME_MAX+1))
	if err := Remove(path); err == nil || !strings.Contains(err.Error(), "remove "+path+":") {
		t.Errorf("got %v, want an error that names %s", err, path)
	}
}
