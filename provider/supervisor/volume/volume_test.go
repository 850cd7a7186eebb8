package volume_test

import (
	"errors"
	"fmt"
	"io/fs"
	"os"
	"path/filepath"
	"strconv"
	"strings"
	"sync"
	"sync/atomic"
	"syscall"
	"testing"
	"time"

	"github.com/google/go-cmp/cmp"

	"github.com/vkubelet/vkubelet/provider"
	"github.com/vkubelet/vkubelet/provider/supervisor/volume"
)

func file(path, data string) provider.File {
	return provider.File{Path: path, Data: []byte(data), Mode: 0o644}
}

func must(t *testing.T, err error) {
	t.Helper()
	if err != nil {
		t.Fatal(err)
	}
}

func write(t *testing.T, dir string, files ...provider.File) (version string) {
	t.Helper()
	must(t, volume.Write(dir, files, volume.Owner{}))
	version, err := os.Readlink(filepath.Join(dir, "..data"))
	must(t, err)
	return version
}

// wantTree compares every file and link under dir, with the current version's name as "V".
func wantTree(t *testing.T, dir string, want ...string) {
	t.Helper()
	version, err := os.Readlink(filepath.Join(dir, "..data"))
	must(t, err)
	var got []string
	tree := os.DirFS(dir)
	must(t, fs.WalkDir(tree, ".", func(name string, entry fs.DirEntry, err error) error {
		if err != nil || entry.IsDir() {
			return err
		}
		if target, err := fs.ReadLink(tree, name); err == nil {
			got = append(got, strings.ReplaceAll(name+" -> "+target, version, "V"))
			return nil
		}
		data, err := fs.ReadFile(tree, name)
		got = append(got, strings.ReplaceAll(name, version, "V")+"="+string(data))
		return err
	}))
	if diff := cmp.Diff(want, got); diff != "" {
		t.Errorf("(-want +got):\n%s", diff)
	}
}

func TestLayoutFollowsTheFiles(t *testing.T) {
	dir := filepath.Join(t.TempDir(), "new")
	write(t, dir, file("a", "1"), file("./b/c/d", "2"))
	wantTree(t, dir, "V/a=1", "V/b/c/d=2", "..data -> V", "a -> ..data/a", "b -> ..data/b")
	write(t, dir, file("a", "1"))
	wantTree(t, dir, "V/a=1", "..data -> V", "a -> ..data/a")
	write(t, dir, file("a/b", "3"))
	wantTree(t, dir, "V/a/b=3", "..data -> V", "a -> ..data/a")
	write(t, dir)
	wantTree(t, dir, "..data -> V")
}

func TestWritesOnlyOnChange(t *testing.T) {
	dir, past := t.TempDir(), time.Unix(1e9, 0)
	first := write(t, dir, file("a/b", "1"))
	must(t, os.Mkdir(filepath.Join(dir, "a/mount-point"), 0o755))
	must(t, os.Chtimes(dir, past, past))
	write(t, dir, file("a/b", "1"))
	info, err := os.Stat(dir)
	must(t, err)
	if !info.ModTime().Equal(past) {
		t.Error("the same files were written again")
	}
	second := write(t, dir, file("a/b", "2"))
	third := write(t, dir, provider.File{Path: "a/b", Data: []byte("2"), Mode: 0o400})
	if first == second || second == third {
		t.Errorf("a change of content or mode made no new version: %s, %s, %s", first, second, third)
	}
}

func TestRepairsACrashAndKeepsWhatIsNotItsOwn(t *testing.T) {
	for _, data := range []string{"1", "changed"} {
		dir := t.TempDir()
		at := func(name string) string { return filepath.Join(dir, name) }
		write(t, dir, file("a", "1"))
		for _, folder := range []string{"..2020_01_02_03_04_05.4294967295", "mounted"} {
			must(t, os.Mkdir(at(folder), 0o700))
			must(t, os.WriteFile(at(folder+"/x"), []byte("x"), 0o600))
		}
		must(t, os.Symlink("..2020_01_02_03_04_05.4294967295", at("..data_tmp")))
		must(t, os.Symlink("..data/old", at("old")))
		must(t, os.Symlink("mounted", at("link")))
		must(t, os.Remove(at("a")))

		write(t, dir, file("a", data))
		wantTree(t, dir, "V/a="+data, "..data -> V", "a -> ..data/a", "link -> mounted", "mounted/x=x")
	}
}

func TestBadPathChangesNothing(t *testing.T) {
	dir := t.TempDir()
	write(t, dir, file("a", "1"))
	for _, path := range []string{"", ".", "/abs", "..", "../x", "x/../y", "..x", "./..data/x", "b", "b/c", "nul\x00", strings.Repeat("x", 256)} {
		if volume.Write(dir, []provider.File{file("b", "2"), file(path, "3")}, volume.Owner{}) == nil {
			t.Errorf("path %q was accepted", path)
		}
		wantTree(t, dir, "V/a=1", "..data -> V", "a -> ..data/a")
	}
}

func TestOwnersAndModes(t *testing.T) {
	if os.Geteuid() != 0 {
		t.Skip("only root can give files away")
	}
	defer syscall.Umask(syscall.Umask(0o077))
	uid, group, tokenUID := new(int64(1001)), new(int64(2002)), new(int64(3003))
	files := []provider.File{{Path: "sub/file", Mode: 0o500}, {Path: "token", Mode: 0o644, Token: true}}
	dir := t.TempDir()
	for _, test := range []struct {
		owner               volume.Owner
		folder, file, token string
	}{
		{volume.Owner{}, "0:0 drwxr-xr-x", "0:0 -r-x------", "0:0 -rw-r--r--"},
		{volume.Owner{UID: uid}, "0:0 drwxr-xr-x", "1001:0 -r-x------", "1001:0 -rw-r--r--"},
		{volume.Owner{FSGroup: group}, "0:2002 dgrwxr-xr-x", "0:2002 -r-xr-----", "0:2002 -rw-r-----"},
		{volume.Owner{TokenUID: tokenUID}, "0:0 drwxr-xr-x", "0:0 -r-x------", "3003:0 -rw-------"},
		{volume.Owner{UID: uid, FSGroup: group, TokenUID: tokenUID}, "0:2002 dgrwxr-xr-x", "1001:2002 -r-xr-----", "3003:2002 -rw-r-----"},
	} {
		must(t, volume.Write(dir, files, test.owner))
		for name, want := range map[string]string{".": test.folder, "..data": test.folder, "sub": test.folder, "sub/file": test.file, "token": test.token} {
			info, err := os.Stat(filepath.Join(dir, name))
			must(t, err)
			stat := info.Sys().(*syscall.Stat_t)
			if got := fmt.Sprintf("%d:%d %s", stat.Uid, stat.Gid, info.Mode()); got != want {
				t.Errorf("%s is %s, want %s", name, got, want)
			}
		}
	}
}

func TestReaderNeverSeesAPartialVersion(t *testing.T) {
	dir := t.TempDir()
	write(t, dir, file("a", "0"), file("b", "0"))
	var done atomic.Bool
	var reader sync.WaitGroup
	defer reader.Wait()
	defer done.Store(true)
	reader.Go(func() {
		for !done.Load() {
			before, _ := os.Readlink(filepath.Join(dir, "..data"))
			a, errA := os.ReadFile(filepath.Join(dir, "a"))
			b, errB := os.ReadFile(filepath.Join(dir, "b"))
			after, _ := os.Readlink(filepath.Join(dir, "..data"))
			if before == after && (errA != nil || errB != nil || string(a) != string(b)) {
				t.Errorf("version %q has a=%q (%v) and b=%q (%v)", before, a, errA, b, errB)
				return
			}
		}
	})
	for i := range 100 {
		write(t, dir, file("a", strconv.Itoa(i)), file("b", strconv.Itoa(i)))
	}
}

func TestWhatAPowerCutDamagedIsReplaced(t *testing.T) {
	for name, damage := range map[string]func(dir, version string) error{
		"an empty file":     func(dir, _ string) error { return os.Truncate(dir+"/a", 0) },
		"zeros in a file":   func(dir, _ string) error { return os.WriteFile(dir+"/a", []byte{0}, 0) },
		"a missing version": func(dir, version string) error { return os.RemoveAll(dir + "/" + version) },
		"a link that is none": func(dir, _ string) error {
			return errors.Join(os.Remove(dir+"/..data"), os.WriteFile(dir+"/..data", nil, 0o600))
		},
	} {
		t.Run(name, func(t *testing.T) {
			dir := t.TempDir()
			must(t, damage(dir, write(t, dir, file("a", "1"))))
			write(t, dir, file("a", "1"))
			wantTree(t, dir, "V/a=1", "..data -> V", "a -> ..data/a")
		})
	}
}

func TestMountPointsOutlastUpdatesAndHideNothing(t *testing.T) {
	dir := t.TempDir()
	write(t, dir, file("conf/a", "1"), file("key", "1"))
	points := map[string]fs.FileInfo{"conf/deep/folder": nil, "conf/file": nil, "key": nil}
	for name := range points {
		must(t, volume.MakeMountPoint(t.Context(), dir, name, !strings.HasSuffix(name, "folder")))
		info, err := os.Lstat(filepath.Join(dir, name))
		must(t, err)
		points[name] = info
	}
	wantTree(t, dir, "V/conf/a=1", "V/key=1", "..data -> V", "conf/a -> ../..data/conf/a", "conf/file=", "key=1")
	write(t, dir, file("conf/b", "2"), file("key", "2"))
	wantTree(t, dir, "V/conf/b=2", "V/key=2", "..data -> V", "conf/b -> ../..data/conf/b", "conf/file=", "key=2")
	write(t, dir)
	wantTree(t, dir, "..data -> V", "conf/file=", "key=")
	for name, before := range points {
		if now, err := os.Lstat(filepath.Join(dir, name)); err != nil || !os.SameFile(before, now) {
			t.Errorf("%s was replaced or removed: %v", name, err)
		}
	}
}
