//go:build linux

package image

import (
	"bytes"
	"context"
	"errors"
	"io"
	"math"
	"os"
	"runtime"
	"slices"
	"strings"
	"testing"

	ggcrv1 "github.com/google/go-containerregistry/pkg/v1"
	"github.com/google/go-containerregistry/pkg/v1/types"
	"github.com/klauspost/compress/zstd"
	v1 "k8s.io/api/core/v1"

	"github.com/vkubelet/vkubelet/provider"
	"github.com/vkubelet/vkubelet/provider/supervisor/registry"
)

func TestImportTakesWhatToolsWrite(t *testing.T) {
	app, other := layerOf(file("f", "app")), layerOf(file("f", "other"))
	docker := dockerArchive(t, runtime.GOARCH, []string{"app:1", "r.example/app:2"}, app, other, app)
	packer, err := zstd.NewWriter(nil)
	must(t, err)
	defer packer.Close()

	l := &layout{t: t}
	own, second, foreign := l.image(runtime.GOARCH, app), l.image(runtime.GOARCH, app, other), l.image(foreignArch, other)
	absent := (&layout{t: t}).image(runtime.GOARCH, other)
	attestation := l.blob(types.OCIManifestSchema1, []byte("{}"))
	attestation.Platform = &ggcrv1.Platform{OS: "unknown", Architecture: "unknown"}
	inner := l.index(attestation, foreign, absent, own)
	outer := l.index(inner)
	both := &layout{t: t}
	unnamed := both.image(runtime.GOARCH, app)
	both.files = append(both.files, file(dockerManifestFile, string(encode(t, []dockerImage{
		{Config: both.files[0].Name, RepoTags: []string{"app:1"}, Layers: []string{both.files[1].Name}},
	}))))

	const app1 = "docker.io/library/app:1"
	for name, c := range map[string]struct {
		archive []byte
		rename  string
		// tags has those of each image. The first image also goes by the digests.
		tags    []string
		digests []ggcrv1.Descriptor
	}{
		"docker":      {archive: docker, tags: []string{app1 + ",r.example/app:2"}},
		"gzip":        {archive: compressed(docker).blob, tags: []string{app1 + ",r.example/app:2"}},
		"zstd":        {archive: packer.EncodeAll(docker, nil), tags: []string{app1 + ",r.example/app:2"}},
		"renamed":     {archive: docker, rename: "app:1", tags: []string{app1}},
		"saved by ID": {archive: dockerArchive(t, runtime.GOARCH, nil, app), rename: "app", tags: []string{"docker.io/library/app:latest"}},
		"nested": {
			archive: l.archive(annotated(outer, containerdNameKey, "app:1"), annotated(l.blob(types.OCIManifestSchema1, nil), containerdSubjectKey, "x")),
			tags:    []string{app1}, digests: []ggcrv1.Descriptor{outer, inner, own},
		},
		"flat platforms": {archive: l.archive(annotated(foreign, refNameKey, "app:1"), annotated(own, refNameKey, "app:1"), attestation), tags: []string{app1}},
		"several": {
			archive: l.archive(annotated(own, containerdNameKey, "app:1@"+own.Digest.String()), annotated(second, refNameKey, "r.example/b")),
			tags:    []string{app1, "r.example/b:latest"}, digests: []ggcrv1.Descriptor{own},
		},
		"bare tags":              {archive: l.archive(annotated(own, refNameKey, "1"), annotated(second, refNameKey, "2")), rename: "app", tags: []string{app1, "docker.io/library/app:2"}},
		"named by Docker's list": {archive: both.archive(unnamed), tags: []string{app1}},
		"empty index":            {archive: both.archive(), tags: []string{app1}},
	} {
		t.Run(name, func(t *testing.T) {
			s := newStore(t, Options{})
			var last provider.ImportProgress
			var read int64
			_, err := s.Import(t.Context(), bytes.NewReader(c.archive), provider.ImportOptions{Name: c.rename, Progress: func(p provider.ImportProgress) {
				if last = p; p.Stage == provider.ImportReading {
					read = p.Bytes
				}
			}})
			must(t, err)
			if read != int64(len(c.archive)) || last.Stage != provider.ImportUnpacking || last.Bytes == 0 || last.Bytes != last.TotalBytes {
				t.Errorf("progress had %d bytes of %d read, and ended with %+v", read, len(c.archive), last)
			}
			s.wantTags(c.tags...)
			names := strings.Split(c.tags[0], ",")
			for _, d := range c.digests {
				names = append(names, "app@"+d.Digest.String())
			}
			for _, name := range names {
				rootfs := s.mount("run", name, v1.PullNever)
				// A restart with no API server asks for the image by this ID.
				wantFile(t, s.mount("run", rootfs.ImageID, v1.PullNever), "f", "app")
			}
		})
	}
}

func TestABadArchiveIsRefusedAndLeavesNothing(t *testing.T) {
	good := layerOf(file("f", "the content"), file("noise", noise(64<<10)))
	docker, oci := dockerArchive(t, runtime.GOARCH, []string{"app:1"}, good), ociArchive(t, "app:1", good)
	zipped := compressed(docker).blob
	replace := func(archive []byte, old, with string) []byte {
		return bytes.Replace(archive, []byte(old), []byte(with), 1)
	}
	l := &layout{t: t}
	own, foreign := annotated(l.image(runtime.GOARCH, good), refNameKey, "app:1"), l.image(foreignArch, good)
	lying := annotated(l.image(runtime.GOARCH, testLayer{plain: []byte("other"), blob: good.blob}), refNameKey, "b:1")
	partial := &layout{t: t}
	incomplete := annotated(partial.image(runtime.GOARCH, good), refNameKey, "app:1")
	partial.files = slices.Delete(partial.files, 1, 2)
	unpulled := &layout{t: t}
	unpulledIndex := annotated(unpulled.index(unpulled.image(runtime.GOARCH, good), unpulled.image(foreignArch, good)), refNameKey, "app:1")
	unpulled.files = unpulled.files[2:]

	for name, c := range map[string]struct {
		archive      []byte
		rename, want string
	}{
		"empty":            {want: "is empty"},
		"text":             {archive: []byte(strings.Repeat("<html>", 200)), want: "not a tar archive"},
		"export":           {archive: tarOf(file(".dockerenv", "")), want: "docker export"},
		"other files":      {archive: good.plain, want: "lists no image"},
		"cut":              {archive: docker[:len(docker)/2], want: "cut short"},
		"cut gzip":         {archive: zipped[:len(zipped)-4], want: "cut short"},
		"joined":           {archive: slices.Concat(docker, oci), want: "one archive at a time"},
		"damaged layer":    {archive: replace(docker, "the content", "THE content"), want: "diff ID"},
		"damaged config":   {archive: replace(docker, `"os": `, `"OS": `), want: "is damaged"},
		"damaged blob":     {archive: replace(oci, `"os": `, `"OS": `), want: "is damaged"},
		"damaged list":     {archive: replace(docker, `[{"Config"`, `[["Config"`), want: "manifest.json"},
		"missing layer":    {archive: partial.archive(incomplete), want: "lacks sha256:"},
		"only a manifest":  {archive: unpulled.archive(unpulledIndex), want: "for the node's platform, linux/" + runtime.GOARCH},
		"second is bad":    {archive: l.archive(own, lying), want: `image "docker.io/library/b:1"`},
		"foreign config":   {archive: dockerArchive(t, foreignArch, []string{"app:1"}, good), want: "is for linux/" + foreignArch},
		"foreign index":    {archive: l.archive(annotated(l.index(foreign), refNameKey, "app:1")), want: "is for [linux/" + foreignArch},
		"no name":          {archive: ociArchive(t, "", good), want: "no name"},
		"bare tag":         {archive: ociArchive(t, "v1", good), want: `only the tag "v1"`},
		"bad name":         {archive: oci, rename: "App", want: "couldn't parse"},
		"another's digest": {archive: oci, rename: "app@" + foreign.Digest.String(), want: "whose digest is"},
		"one name for two": {archive: l.archive(own, lying), rename: "c", want: "several images"},
		"large blob":       {archive: ociArchive(t, "app:1", layerOf(file("f", noise(2*mi)))), want: "VKUBELET_IMAGE_MAX_SIZE"},
		"large unpacked":   {archive: ociArchive(t, "app:1", good, filesOf("f", 1, 2*mi)), want: "VKUBELET_IMAGE_MAX_SIZE"},
	} {
		t.Run(name, func(t *testing.T) {
			s := newStore(t, Options{Registry: registry.Options{MaxSize: mi}})
			if err := s.tryImport(c.archive, c.rename); err == nil || !strings.Contains(err.Error(), c.want) {
				t.Errorf("got %v, want %q", err, c.want)
			}
			s.wantEmpty()
		})
	}
}

func TestAnInterruptedImportLeavesNothing(t *testing.T) {
	s := newStore(t, Options{})
	archive := ociArchive(t, "app:1", layerOf(file("f", noise(mi))))
	wantCancelled := func(ctx context.Context, stream io.Reader, options provider.ImportOptions) {
		t.Helper()
		if _, err := s.Import(ctx, stream, options); !errors.Is(err, context.Canceled) {
			t.Errorf("got %v", err)
		}
		s.wantEmpty()
	}

	ctx, cancel := context.WithCancel(t.Context())
	stream, silent := io.Pipe()
	defer silent.Close()
	go func() {
		_, _ = silent.Write(archive[:len(archive)/2])
		cancel()
	}()
	wantCancelled(ctx, stream, provider.ImportOptions{})

	ctx, cancel = context.WithCancel(t.Context())
	defer cancel()
	wantCancelled(ctx, bytes.NewReader(archive), provider.ImportOptions{Progress: func(p provider.ImportProgress) {
		if p.Bytes == p.TotalBytes && p.Bytes > 0 {
			cancel()
		}
	}})

	// The names are the last thing that an import saves, and here cannot be.
	must(t, os.Mkdir(s.path(namesFile), 0o700))
	if err := s.tryImport(archive, ""); err == nil {
		t.Error("an import that was not saved succeeded")
	}
	s.wantEmpty()
	// This is what an agent leaves if it is killed at that point.
	must(t, os.Remove(s.path(namesFile)))
	s.load(archive)
	must(t, errors.Join(os.Remove(s.path(namesFile)), os.Remove(s.path(spareNamesFile))))
	openStore(t, s.dir, Options{}).wantEmpty()
}

func TestAnImportKeepsToTheDisksThreshold(t *testing.T) {
	s := smallStore(t)
	watchThreshold(t, s)
	for _, layer := range []testLayer{layerOf(file("f", noise(10*mi))), filesOf("f", 1, 12*mi)} {
		if err := s.tryImport(ociArchive(t, "large:1", layer), ""); !errors.Is(err, errNoSpace) {
			t.Errorf("got %v", err)
		}
		s.wantEmpty()
	}
	// The archive fits, but not with its layer unpacked beside it, and the error counts both.
	if err := s.tryImport(ociArchive(t, "large:1", layerOf(file("f", noise(6*mi)))), ""); err == nil || !strings.Contains(err.Error(), "needs about 12") {
		t.Errorf("got %v", err)
	}
	// These fit only if each image's part of the archive is freed once it is unpacked.
	l := &layout{t: t}
	var images []ggcrv1.Descriptor
	for _, name := range []string{"a.example/a", "a.example/b", "a.example/c"} {
		images = append(images, annotated(l.image(runtime.GOARCH, layerOf(file(name, noise(2*mi)))), refNameKey, name))
	}
	s.load(l.archive(images...))

	r := plainRegistry(t)
	r.push("pulled", filesOf("f", 1, 5*mi))
	s.refuses(r.host+"/pulled", "", registry.ReasonPull, noSpace)
	s.wantTags("a.example/a:latest", "a.example/b:latest", "a.example/c:latest")
}

func TestImportedImagesStayUntilTheyAreRemoved(t *testing.T) {
	r, s := plainRegistry(t), newStore(t, Options{})
	base, first, second := layerOf(file("base", "")), layerOf(file("f", "1")), layerOf(file("f", "2"))
	name := r.host + "/app:latest"
	s.load(dockerArchive(t, runtime.GOARCH, []string{name}, base, first))
	oldID := s.Images(nil)[0].ID
	// The same image is pulled, and another that is not imported.
	r.pushConfig("app", `"os": "linux", "architecture": "`+runtime.GOARCH+`"`, base, first)
	r.push("pulled", base)
	s.mount("run", r.host+"/pulled", "")
	running := s.mount("run", name, v1.PullAlways)
	for range 2 {
		s.load(dockerArchive(t, runtime.GOARCH, []string{name, "a.example/b:1"}, base, second))
	}
	wantFile(t, s.mount("other", name, v1.PullNever), "f", "2")

	wantInUse := func(nameOrID string, user User) {
		t.Helper()
		if _, err := s.Remove(nameOrID, []User{user}); !errors.Is(err, provider.ErrImageInUse) || !strings.Contains(err.Error(), user.Pod) {
			t.Errorf("removing %s: %v", nameOrID, err)
		}
	}
	wantInUse(oldID, User{Pod: "ns/runs", Images: []string{name, running.ImageID}})
	wantInUse(name, User{Pod: "ns/waits", Images: []string{r.host + "/app"}})
	must(t, s.UnmountAll(""))

	for _, damaged := range []bool{false, true} {
		if damaged {
			must(t, os.Truncate(s.path(namesFile), 10))
		}
		s = openStore(t, s.dir, Options{})
		_, err := s.Collect(t.Context(), math.MaxInt64)
		must(t, err)
		s.wantTags(name+",a.example/b:1", "")
	}
	if len(s.List()) != 2 {
		t.Errorf("the Node lists %v", s.List())
	}

	for _, unknown := range []string{"", oldID[7:9], "a.example/b"} {
		if _, err := s.Remove(unknown, nil); !errors.Is(err, provider.ErrImageNotFound) {
			t.Errorf("removing %q: %v", unknown, err)
		}
	}
	for _, step := range []struct {
		nameOrID string
		layers   int
	}{{name, 3}, {oldID[7:19], 2}, {"a.example/b:1", 0}} {
		before := s.count(layersDir)
		removed, err := s.Remove(step.nameOrID, nil)
		must(t, err)
		if left := s.count(layersDir); left != step.layers || (left < before) != (removed.ID != "") || (left < before) != (removed.FreedBytes > 0) {
			t.Errorf("removing %s left %d layers, and gave %+v", step.nameOrID, left, removed)
		}
		s = openStore(t, s.dir, Options{})
		s.refuses(name, v1.PullNever, registry.ReasonNeverPull, "not present")
	}
	s.wantEmpty()
}

func TestAnImportReportsOnlyItsOwnNamesAndAFailedPullMentionsIt(t *testing.T) {
	r, s := plainRegistry(t), newStore(t, Options{})
	archive, name := ociArchive(t, "app:1", layerOf(file("f", "app"))), r.host+"/app:latest"
	s.load(archive)
	got, err := s.Import(t.Context(), bytes.NewReader(archive), provider.ImportOptions{Name: name})
	must(t, err)
	if len(got) != 1 || !slices.Equal(got[0].RepoTags, []string{name}) {
		t.Errorf("the import gave %+v", got)
	}
	s.refuses(name, v1.PullAlways, registry.ReasonPull, "to use the imported image of this name, set imagePullPolicy: IfNotPresent")
}

func TestAnImportEndsAPullThatHangs(t *testing.T) {
	r, s := plainRegistry(t), newStore(t, Options{})
	layer := layerOf(file("f", "app"))
	r.push("app", layer)
	holdBack(r, layer)
	started := s.start(t.Context(), "run", r.host+"/app")
	waitFor(t, "the download", func() bool { return len(r.seen(digestOf(layer.blob).Hex)) > 0 })
	s.load(ociArchive(t, r.host+"/app", layer))
	waitFor(t, "the mount", func() bool { return len(started) > 0 })
	must(t, <-started)
}

// FuzzArchive checks that whatever is found in an archive is whole and has a name.
func FuzzArchive(f *testing.F) {
	layer := layerOf(file("f", ""))
	f.Add(ociArchive(f, "1", layer), "app")
	f.Add(dockerArchive(f, runtime.GOARCH, []string{"app:1"}, layer, layer), "")
	dir := f.TempDir()
	f.Fuzz(func(t *testing.T, data []byte, rename string) {
		archive, err := newSpool(dir)
		must(t, err)
		defer archive.file.Close()
		if archive.fill(bytes.NewReader(data), (&registry.SizeBudget{Limit: mi}).Spend, func(Space) error { return nil }) != nil {
			return
		}
		images, err := archive.images(t.Context(), rename, registry.HostPlatforms())
		if err != nil {
			return
		}
		for _, img := range images {
			name, err := registry.ParseName(img.name.String())
			if err != nil || name != img.name || slices.ContainsFunc(img.Distinct, func(b registry.Blob) bool { return !archive.Has(b.Descriptor) }) {
				t.Errorf("found %+v, %v", img, err)
			}
		}
	})
}
