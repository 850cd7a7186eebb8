//go:build linux

package image

import (
	"archive/tar"
	"fmt"
	"os"
	"path/filepath"
	"strconv"
	"strings"
	"testing"

	"github.com/klauspost/compress/zstd"
	"golang.org/x/sys/unix"
	v1 "k8s.io/api/core/v1"

	"github.com/vkubelet/vkubelet/provider/supervisor/registry"
)

func mountLayers(t *testing.T, layers ...testLayer) *Rootfs {
	r := plainRegistry(t)
	r.push("app", layers...)
	return newStore(t, Options{}).mount("run", r.host+"/app", v1.PullIfNotPresent)
}

func wantStat(t *testing.T, rootfs *Rootfs, name string, mode, owner uint32) {
	t.Helper()
	var stat unix.Stat_t
	if err := unix.Lstat(filepath.Join(rootfs.Path, name), &stat); err != nil || stat.Mode != mode || stat.Uid != owner || stat.Gid != owner {
		t.Errorf("%s has mode %o and owner %d:%d, %v; want %o and %d", name, stat.Mode, stat.Uid, stat.Gid, err, mode, owner)
	}
}

func wantXattr(t *testing.T, rootfs *Rootfs, name, xattr, want string) {
	t.Helper()
	if got, err := getXattr(filepath.Join(rootfs.Path, name), xattr); err != nil || string(got) != want {
		t.Errorf("%s of %s is %q, %v; want %q", xattr, name, got, err, want)
	}
}

func TestFilesKeepTheirAttributes(t *testing.T) {
	defer unix.Umask(unix.Umask(0o077))
	netRaw := "\x01\x00\x00\x02\x00\x20\x00\x00" + strings.Repeat("\x00", 12)
	setuid, null := file("bin/su", "su"), special(tar.TypeChar, "dev/null", "")
	setuid.Mode, setuid.Uid, setuid.Gid = 0o6755, 7, 7
	null.Devmajor, null.Devminor = 1, 3
	long := strings.Repeat("long-é/", 40) + "name"
	rootfs := mountLayers(t, layerOf(folder("./", 0o700, 9), setuid, null, special(tar.TypeFifo, "pipe", ""), file(long, "x"),
		file("bin/ping", "ping").with(capabilityXattr, netRaw), special(tar.TypeLink, "bin/ping6", "/bin/ping"),
		file("mac", "").with("com.apple.provenance", "x"), special(tar.TypeSymlink, "dangling", "/none").with("security.ima", "x")))
	wantStat(t, rootfs, ".", unix.S_IFDIR|0o755, 0)
	wantStat(t, rootfs, "bin", unix.S_IFDIR|0o755, 0)
	wantStat(t, rootfs, "bin/su", unix.S_IFREG|0o6755, 7)
	wantStat(t, rootfs, "dev/null", unix.S_IFCHR|0o644, 0)
	wantStat(t, rootfs, "pipe", unix.S_IFIFO|0o644, 0)
	wantXattr(t, rootfs, "bin/ping", capabilityXattr, netRaw)
	wantFile(t, rootfs, "bin/ping6", "ping")
	wantFile(t, rootfs, long, "x")
}

func TestWhiteouts(t *testing.T) {
	rootfs := mountLayers(t,
		layerOf(file("gone", ""), file("kept", "1"), file("opaque/old", ""), file("a/old", ""), file("b/old", ""), file("c/old", ""), file("own/old", "1")),
		layerOf(file(".wh.gone", ""), file("opaque/new", "2"), file("opaque/.wh..wh..opq", ""),
			file(".wh.a", ""), folder("a", 0o755, 0), file(".wh.b", ""), file("b/new", "2"), file("c/new", "2"), file(".wh.c", ""),
			folder("own", 0o755, 0).with(opaqueXattr, "y")))
	wantAbsent(t, rootfs.Path, "gone", ".wh.gone", "opaque/old", "opaque/.wh..wh..opq", "a/old", "b/old", "c/old")
	for name, want := range map[string]string{"kept": "1", "opaque/new": "2", "b/new": "2", "c/new": "2", "own/old": "1"} {
		wantFile(t, rootfs, name, want)
	}

	rootfs = mountLayers(t, layerOf(file("old", "")), layerOf(file(".wh..wh..opq", ""), file("new", "2")))
	wantAbsent(t, rootfs.Path, "old")
	wantFile(t, rootfs, "new", "2")
}

func TestImpliedParentsTakeEachImagesOwnAttributes(t *testing.T) {
	r, s := plainRegistry(t), newStore(t, Options{})
	shared := layerOf(file("tmp/x", "x"), file("home/user/x", ""), file("later/x", ""), file("gone/sub/x", ""), file("link/sub/x", ""))
	r.push("one", layerOf(folder("tmp", 0o1777, 0).with(capabilityXattr, "\x01\x00\x00\x02"+strings.Repeat("\x00", 16)), folder("home", 0o711, 0), folder("home/user", 0o700, 1000)), shared,
		layerOf(folder("later", 0o750, 3), file(".wh.gone", ""), special(tar.TypeSymlink, "link", "/tmp")))
	r.push("two", layerOf(folder("tmp", 0o770, 5)), shared)
	one, two := s.mount("one", r.host+"/one", ""), s.mount("two", r.host+"/two", "")
	wantStat(t, one, "tmp", unix.S_IFDIR|0o1777, 0)
	wantXattr(t, one, "tmp", capabilityXattr, "\x01\x00\x00\x02"+strings.Repeat("\x00", 16))
	wantStat(t, one, "home", unix.S_IFDIR|0o711, 0)
	wantStat(t, one, "home/user", unix.S_IFDIR|0o700, 1000)
	wantStat(t, one, "later", unix.S_IFDIR|0o750, 3)
	wantStat(t, one, "link", unix.S_IFLNK|0o777, 0)
	wantAbsent(t, one.Path, "gone")
	wantStat(t, two, "tmp", unix.S_IFDIR|0o770, 5)
	wantFile(t, two, "tmp/x", "x")
}

func TestLayerCountsAndCompressions(t *testing.T) {
	rootfs := mountLayers(t)
	must(t, os.WriteFile(filepath.Join(rootfs.Path, "new"), nil, 0o600))

	first := layerOf(file("f", "first"))
	wantFile(t, mountLayers(t, first, layerOf(file("f", "second")), first, layerOf(), layerOf(), testLayer{}), "f", "first")

	plain, packed := layerOf(file("plain", "p")), layerOf(file("zstd", "z"))
	encoder, err := zstd.NewWriter(nil)
	must(t, err)
	plain.blob, packed.blob = plain.plain, encoder.EncodeAll(packed.plain, nil)
	rootfs = mountLayers(t, plain, packed)
	wantFile(t, rootfs, "plain", "p")
	wantFile(t, rootfs, "zstd", "z")

	var many []testLayer
	for i := range registry.MaxLayers + 1 {
		many = append(many, layerOf(file(strconv.Itoa(i), "x"), file("top", strconv.Itoa(i))))
	}
	rootfs = mountLayers(t, many[:registry.MaxLayers]...)
	wantFile(t, rootfs, "0", "x")
	wantFile(t, rootfs, "top", strconv.Itoa(registry.MaxLayers-1))
	r := plainRegistry(t)
	r.push("deep", many...)
	newStore(t, Options{}).refuses(r.host+"/deep", "", registry.ReasonPull, "more than 160 layers")
}

func TestNoEntryReachesOutsideItsLayer(t *testing.T) {
	r, s, outside := plainRegistry(t), newStore(t, Options{}), isolatedDir(t)
	victim := filepath.Join(outside, "victim")
	must(t, os.WriteFile(victim, []byte("safe"), 0o600))
	var before, after [2]unix.Stat_t
	must(t, unix.Stat(outside, &before[0]))
	must(t, unix.Stat(victim, &before[1]))

	up := strings.Repeat("../", 12)
	absolute, relative := special(tar.TypeSymlink, "l", outside), special(tar.TypeSymlink, "l", up+outside)
	toVictim := special(tar.TypeSymlink, "l", victim)
	for i, c := range []struct {
		entries []entry
		refusal string
	}{
		{[]entry{file(up+victim, "x")}, "outside the layer"},
		{[]entry{file(victim, "x")}, ""},
		{[]entry{absolute, file("l/victim", "x")}, ""},
		{[]entry{relative, file("l/victim", "x")}, ""},
		{[]entry{absolute, file("l/.wh.victim", ""), file("l/.wh..wh..opq", "")}, ""},
		{[]entry{absolute, folder("l", 0o777, 5)}, ""},
		{[]entry{toVictim, file("l", "x")}, ""},
		{[]entry{toVictim.with(capabilityXattr, "x"), special(tar.TypeLink, "h", "l")}, ""},
		{[]entry{special(tar.TypeLink, "h", up+victim)}, "outside the layer"},
		{[]entry{special(tar.TypeLink, "h", victim)}, "no such file"},
		{[]entry{absolute, special(tar.TypeLink, "h", "l/victim")}, "no such file"},
		{[]entry{file(".wh...", "")}, "names no file"},
		{[]entry{special(tar.TypeFifo, "p", ""), file("p/.wh.x", "")}, "not a folder"},
		{[]entry{special(tar.TypeSymlink, "l", "l"), file("l/x", "")}, "too many levels"},
	} {
		name := fmt.Sprintf("case%d", i)
		r.push(name, layerOf(c.entries...))
		if c.refusal == "" {
			s.mount(name, r.host+"/"+name, "")
		} else {
			s.refuses(r.host+"/"+name, "", registry.ReasonPull, c.refusal)
		}
		must(t, unix.Stat(outside, &after[0]))
		must(t, unix.Stat(victim, &after[1]))
		if before != after {
			t.Fatalf("%s changed files outside: %+v, were %+v", name, after, before)
		}
	}
}
