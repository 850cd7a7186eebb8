package images

import (
	"archive/tar"
	"errors"
	"fmt"
	"os"
	"path/filepath"
	"strings"
	"testing"
	"time"

	"github.com/google/go-cmp/cmp"
)

const plainFolder, plainFile = "drwxr-xr-x", "-rw-r--r-- "

func TestLayersAreFlattened(t *testing.T) {
	t.Parallel()
	r := newRig(t, 1<<30)
	dated := file("/./dated", "")
	dated.ModTime = time.Unix(1_700_000_000, 0)
	r.push("app", imageOf(t, layer{
		folder("./").mode(0o700), folder("tmp").mode(0o1777), symlink("bin", "usr/bin"), symlink("lib", "/../usr/lib"), symlink("sbin", "usr/bin"),
		file("usr/bin/su", "su").mode(0o6755), file("usr/bin/gone", ""), file("linked", "first"), special(tar.TypeLink, "twin", "linked"),
		file("opaque/old", ""), file("opaque/deep/old", ""), file("remade/old", ""), file("removed/a/b", ""), file("was-folder/a", ""), file("was-file", ""),
		folder("shut").mode(0), file("shut/shadow", "hash").mode(0), special(tar.TypeFifo, "fifo", ""), file("hidden", ""), dated,
		special(tar.TypeChar, "dev/null", ""), symlink("proc", "tmp"), file(".singularity.d/env/90.sh", "id"),
		symlink("etc/passwd", "/lib/passwd"), symlink("etc/group", "group"), folder("etc/apt/apt.conf.d"),
	}, layer{
		file("tmp/a", ""), file("bin/new", "new"), file("bin/.wh.gone", ""), file("lib/passwd", "app:x:7:7::/:\n"), folder("sbin"),
		special(tar.TypeLink, "su", "bin/su"), file("linked", "second"),
		file("opaque/deep/new", ""), file("opaque/.wh..wh..opq", ""), file("remade/new", ""), file(".wh.remade", ""), file(".wh.removed", ""),
		file("was-folder", "file"), file("was-folder/.wh.a", ""), file("was-file/a", ""), file("absent/.wh.a", ""),
		special(tar.TypeBlock, "hidden", ""), special(tar.TypeLink, "device-twin", "hidden"),
	}))
	image := r.get("app", "")
	if image.Passwd != "app:x:7:7::/:\n" || image.Group != "" || image.User != "app" || len(image.Cmd) != 1 {
		t.Errorf("got %+v", image)
	}
	want := map[string]string{
		"tmp": "dtrwxrwxrwx", "tmp/a": plainFile, "bin": "usr/bin", "lib": "/../usr/lib", "dated": plainFile,
		"usr/bin/su": "-rwxr-xr-x su", "su": "-rwxr-xr-x su", "usr/bin/new": plainFile + "new", "usr/lib/passwd": plainFile + image.Passwd,
		"linked": plainFile + "second", "twin": plainFile + "first", "opaque/deep/new": plainFile, "remade/new": plainFile,
		"was-folder": plainFile + "file", "was-file/a": plainFile, "shut": "dr-x------", "shut/shadow": "-r-------- hash", "fifo": "prw-r--r--",
		"etc/passwd": "/lib/passwd", "etc/group": "group",
		"etc/apt/apt.conf.d/99vkubelet-one-user": plainFile + "APT::Sandbox::User \"root\";\n",
	}
	for name := range strings.FieldsSeq(". usr usr/bin usr/lib sbin opaque opaque/deep remade was-file etc etc/apt etc/apt/apt.conf.d dev proc sys .singularity.d .singularity.d/env .singularity.d/libs") {
		want[name] = plainFolder
	}
	root, got := extract(t, image)
	must(t, os.Chmod(filepath.Join(root, "shut"), 0o700)) // so that it can be removed
	if diff := cmp.Diff(want, got); diff != "" {
		t.Error(diff)
	}
	stat := func(name string) os.FileInfo {
		info, err := os.Stat(filepath.Join(root, name))
		must(t, err)
		return info
	}
	if !os.SameFile(stat("su"), stat("usr/bin/su")) || !stat("dated").ModTime().Equal(dated.ModTime) {
		t.Error("a hard link or a time is lost")
	}
}

// The sizes lie around those of SquashFS's blocks, and the folder needs several blocks of every table.
func TestLargeFilesAndFolders(t *testing.T) {
	t.Parallel()
	const block = 128 << 10
	const line = "user:x:1000:1000::/home/user:/bin/sh\n"
	items := layer{file("etc/passwd", strings.Repeat(line, 10_000)), file("etc/group", noise(block-1))}
	for _, size := range []int{0, 1, block - 1, block, block + 1, 12*block + 5} {
		items = append(items, file(fmt.Sprint("noise", size), noise(size)), file(fmt.Sprint("text", size), strings.Repeat("x", size)))
	}
	for i := range 3000 {
		items = append(items, file(fmt.Sprintf("many/%d-%s", i, strings.Repeat("n", i%250)), fmt.Sprint(i)))
	}
	r := newRig(t, 1<<30)
	r.push("app", imageOf(t, items))
	image := r.get("app", "")
	if image.Passwd != strings.Repeat(line, maxAccountsSize/len(line)) || image.Group != items[1].body {
		t.Errorf("the accounts have %d and %d bytes", len(image.Passwd), len(image.Group))
	}
	_, got := extract(t, image)
	for _, item := range items {
		if got[item.Name] != plainFile+item.body {
			t.Errorf("%s differs", item.Name)
		}
	}
	r.push("empty", imageOf(t))
	if _, got := extract(t, r.get("empty", "")); got["etc"] != plainFolder {
		t.Errorf("an image with no layers has %v", got)
	}
}

func TestBadLayersAreRefusedAndLeaveNothing(t *testing.T) {
	t.Parallel()
	r := newRig(t, 1<<30)
	r.options.Registry.MaxSize = 16 << 20
	for refusal, items := range map[string]layer{
		`entry "a/../../b": the path leads outside`: {file("a/../../b", "")},
		"its target: the path leads outside":        {special(tar.TypeLink, "a", "../b")},
		`its target "b" is missing`:                 {special(tar.TypeLink, "a", "b")},
		"or a folder":                               {folder("a"), special(tar.TypeLink, "a/b", "a")},
		"too many symbolic links":                   {symlink("a", "a"), file("a/b", "")},
		`its parent "a" is not a folder`:            {file("a", ""), file("a/b", "")},
		"names no file":                             {file("a/.wh...", "")},
		"longer than 255":                           {file(strings.Repeat("n", 256)+"/a", "")},
		"folders deep":                              {symlink("a", strings.Repeat("d/", 2000)), file("a/"+strings.Repeat("d/", 100)+"f", "")},
		"its target is empty":                       {symlink("a", "")},
		"is unknown":                                {special('?', "a", "")},
		"larger than 16Mi unpacked":                 {file("a", strings.Repeat("x", 16<<20))},
	} {
		r.push("app", imageOf(t, items))
		r.refuses("app", "", refusal)
		r.wantFiles(0)
	}
}

func TestTheTreeIsBounded(t *testing.T) {
	t.Parallel()
	full := newTree(nil, 1<<30)
	full.fresh = map[place]bool{}
	full.entries = maxEntries - 1
	must(t, full.put(place{full.root, "last"}, newFolder(0o755)))
	if err := full.put(place{full.root, "more"}, newFolder(0o755)); !errors.Is(err, errTooManyFiles) {
		t.Errorf("got %v", err)
	}
}
