//go:build linux

package image

import (
	"archive/tar"
	"bytes"
	"fmt"
	"runtime"
	"slices"
	"strings"
	"testing"

	ggcrv1 "github.com/google/go-containerregistry/pkg/v1"
	"github.com/google/go-containerregistry/pkg/v1/types"

	"github.com/vkubelet/vkubelet/provider"
)

// foreignArch is one that no machine which runs these tests has.
const foreignArch = "mips64"

func tarOf(entries ...entry) []byte { return layerOf(entries...).plain }

func configOf(t testing.TB, arch string, layers ...testLayer) []byte {
	var rootfs ggcrv1.RootFS
	for _, l := range layers {
		rootfs.DiffIDs = append(rootfs.DiffIDs, digestOf(l.plain))
	}
	return fmt.Appendf(nil, `{"os": "linux", "architecture": %q, "rootfs": %s}`, arch, encode(t, rootfs))
}

// layout builds an OCI archive.
type layout struct {
	t     testing.TB
	files []entry
}

func (l *layout) blob(kind types.MediaType, data []byte) ggcrv1.Descriptor {
	l.files = append(l.files, file("blobs/sha256/"+digestOf(data).Hex, string(data)))
	return ggcrv1.Descriptor{MediaType: kind, Size: int64(len(data)), Digest: digestOf(data)}
}

func (l *layout) image(arch string, layers ...testLayer) ggcrv1.Descriptor {
	manifest := ggcrv1.Manifest{SchemaVersion: 2, Config: l.blob(types.OCIConfigJSON, configOf(l.t, arch, layers...))}
	for _, layer := range layers {
		manifest.Layers = append(manifest.Layers, l.blob(types.OCILayer, layer.blob))
	}
	d := l.blob(types.OCIManifestSchema1, encode(l.t, manifest))
	d.Platform = &ggcrv1.Platform{OS: "linux", Architecture: arch}
	return d
}

func (l *layout) index(manifests ...ggcrv1.Descriptor) ggcrv1.Descriptor {
	return l.blob(types.OCIImageIndex, encode(l.t, ggcrv1.IndexManifest{SchemaVersion: 2, Manifests: manifests}))
}

func (l *layout) archive(manifests ...ggcrv1.Descriptor) []byte {
	index := file(ociIndexFile, string(encode(l.t, ggcrv1.IndexManifest{SchemaVersion: 2, Manifests: manifests})))
	return tarOf(append(slices.Clone(l.files), index)...)
}

func annotated(d ggcrv1.Descriptor, key, value string) ggcrv1.Descriptor {
	d.Annotations = map[string]string{key: value}
	return d
}

// ociArchive holds one image for this machine.
func ociArchive(t testing.TB, label string, layers ...testLayer) []byte {
	l := &layout{t: t}
	return l.archive(annotated(l.image(runtime.GOARCH, layers...), refNameKey, label))
}

// dockerArchive is as Docker wrote it before version 25, with a link for a repeated layer.
func dockerArchive(t testing.TB, arch string, names []string, layers ...testLayer) []byte {
	config := configOf(t, arch, layers...)
	img := dockerImage{Config: digestOf(config).Hex + ".json", RepoTags: names}
	files := []entry{file(img.Config, string(config))}
	for i, l := range layers {
		name := fmt.Sprintf("%d/layer.tar", i)
		if first := slices.IndexFunc(layers, func(other testLayer) bool { return bytes.Equal(other.plain, l.plain) }); first < i {
			files = append(files, special(tar.TypeSymlink, name, "../"+img.Layers[first]))
		} else {
			files = append(files, file(name, string(l.plain)))
		}
		img.Layers = append(img.Layers, name)
	}
	return tarOf(append(files, file(dockerManifestFile, string(encode(t, []dockerImage{img}))))...)
}

func (s *testStore) tryImport(archive []byte, name string) error {
	_, err := s.Import(s.t.Context(), bytes.NewReader(archive), provider.ImportOptions{Name: name})
	return err
}

func (s *testStore) load(archive []byte) {
	s.t.Helper()
	must(s.t, s.tryImport(archive, ""))
}

func (s *testStore) wantTags(want ...string) {
	s.t.Helper()
	var got []string
	for _, img := range s.Images(nil) {
		got = append(got, strings.Join(img.RepoTags, ","))
	}
	if !slices.Equal(got, want) {
		s.t.Errorf("the images' tags are %q, want %q", got, want)
	}
}

func (s *testStore) wantEmpty() {
	s.t.Helper()
	if left := s.count(layersDir) + s.count(imagesDir) + s.count(tmpDir); left > 0 || s.Pulling() != (Space{}) || len(s.holds) > 0 {
		s.t.Errorf("%d folders are left, %v counts as being pulled, and %v are held", left, s.Pulling(), s.holds)
	}
}
