package registry

import (
	"archive/tar"
	"bytes"
	"cmp"
	"debug/elf"
	"fmt"
	"io"
	"maps"
	"os"
	"os/exec"
	"runtime"
	"slices"
	"strings"

	"github.com/google/go-containerregistry/pkg/compression"
	oci "github.com/google/go-containerregistry/pkg/v1"
	"github.com/google/go-containerregistry/pkg/v1/empty"
	"github.com/google/go-containerregistry/pkg/v1/mutate"
	"github.com/google/go-containerregistry/pkg/v1/static"
	"github.com/google/go-containerregistry/pkg/v1/tarball"
	"github.com/google/go-containerregistry/pkg/v1/types"
)

// Config is what an image says about how to run it.
type Config = oci.Config

// Files are a layer's entries by path. A path that ends in a slash is a folder.
type Files map[string]File

// File is a regular file, or a symbolic link if it has a Link.
type File struct {
	Data []byte
	Link string
	// Mode is 0755 unless set.
	Mode     int64
	UID, GID int
}

// Text is a file that all can read.
func Text(content string) File { return File{Data: []byte(content), Mode: 0o644} }

// Gzip packs the files as a layer.
func (f Files) Gzip() (oci.Layer, error) { return f.layer(compression.GZip, types.OCILayer) }

// Zstd packs the files as a layer.
func (f Files) Zstd() (oci.Layer, error) { return f.layer(compression.ZStd, types.OCILayerZStd) }

// Tar packs the files as a layer with no compression, which for large programs is much quicker.
func (f Files) Tar() (oci.Layer, error) {
	archive, err := f.archive()
	return static.NewLayer(archive, types.OCIUncompressedLayer), err
}

func (f Files) layer(method compression.Compression, kind types.MediaType) (oci.Layer, error) {
	archive, err := f.archive()
	if err != nil {
		return nil, err
	}
	open := func() (io.ReadCloser, error) { return io.NopCloser(bytes.NewReader(archive)), nil }
	return tarball.LayerFromOpener(open, tarball.WithCompression(method), tarball.WithMediaType(kind), tarball.WithCompressedCaching)
}

func (f Files) archive() ([]byte, error) {
	var archive bytes.Buffer
	writer := tar.NewWriter(&archive)
	for _, path := range slices.Sorted(maps.Keys(f)) {
		file := f[path]
		header := &tar.Header{
			Name: strings.TrimPrefix(path, "/"), Size: int64(len(file.Data)), Linkname: file.Link,
			Mode: cmp.Or(file.Mode, 0o755), Uid: file.UID, Gid: file.GID,
		}
		if file.Link != "" {
			header.Typeflag = tar.TypeSymlink
		}
		if err := writer.WriteHeader(header); err != nil {
			return nil, err
		}
		if _, err := writer.Write(file.Data); err != nil {
			return nil, err
		}
	}
	err := writer.Close()
	return archive.Bytes(), err
}

// Image stacks the layers, for this machine's architecture.
func Image(config Config, layers ...oci.Layer) (oci.Image, error) {
	base := mutate.ConfigMediaType(mutate.MediaType(empty.Image, types.OCIManifestSchema1), types.OCIConfigJSON)
	base, err := mutate.ConfigFile(base, &oci.ConfigFile{
		OS: "linux", Architecture: runtime.GOARCH, Config: config, RootFS: oci.RootFS{Type: "layers"},
	})
	if err != nil {
		return nil, err
	}
	return mutate.AppendLayers(base, layers...)
}

// Programs holds this machine's programs in /bin, and the libraries that they load.
func Programs(names ...string) (Files, error) {
	files := Files{}
	for _, name := range names {
		program, err := exec.LookPath(name)
		if err != nil {
			return nil, err
		}
		sources, err := libraries(program)
		if err != nil {
			return nil, fmt.Errorf("the libraries of %s: %w", program, err)
		}
		sources["/bin/"+name] = program
		for path, source := range sources {
			data, err := os.ReadFile(source)
			if err != nil {
				return nil, err
			}
			files[path] = File{Data: data}
		}
	}
	return files, nil
}

// libraries maps the path of each in an image to its path here.
func libraries(program string) (map[string]string, error) {
	binary, err := elf.Open(program)
	if err != nil {
		return nil, err
	}
	defer binary.Close()
	paths := map[string]string{}
	section := binary.Section(".interp")
	if section == nil {
		return paths, nil
	}
	// ldd leaves out the loader of a program that needs no library.
	data, err := section.Data()
	if err != nil {
		return nil, err
	}
	loader, _, _ := strings.Cut(string(data), "\x00")
	paths[loader] = loader
	listing, err := exec.Command("ldd", program).Output()
	for word := range strings.FieldsSeq(string(listing)) {
		if strings.HasPrefix(word, "/") {
			paths[word] = word
		}
	}
	return paths, err
}

// Busybox is a small system: this machine's busybox, /tmp, and the users root and nobody.
func Busybox() (oci.Layer, error) {
	files, err := Programs("busybox")
	if err != nil {
		return nil, err
	}
	applets, err := exec.Command("busybox", "--list").Output()
	if err != nil {
		return nil, fmt.Errorf("busybox --list: %w", err)
	}
	for applet := range strings.FieldsSeq(string(applets)) {
		if applet != "busybox" {
			files["/bin/"+applet] = File{Link: "busybox"}
		}
	}
	files["/tmp/"] = File{Mode: 0o1777}
	files["/etc/passwd"] = Text("root:x:0:0::/root:/bin/sh\nnobody:x:65534:65534::/:/bin/false\n")
	files["/etc/group"] = Text("root:x:0:\nnobody:x:65534:\n")
	return files.Gzip()
}
