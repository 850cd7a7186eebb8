//go:build linux

package image

import (
	"archive/tar"
	"bytes"
	"cmp"
	"context"
	"crypto/sha256"
	"encoding/hex"
	"errors"
	"fmt"
	"io"
	"os"
	"path"
	"slices"
	"strings"

	ggcrv1 "github.com/google/go-containerregistry/pkg/v1"
	"github.com/google/go-containerregistry/pkg/v1/remote"
	"golang.org/x/sys/unix"

	"github.com/vkubelet/vkubelet/provider/supervisor/registry"
)

const (
	// These bound the memory that an archive's list of files takes.
	maxArchiveEntries, maxEntryName = 50_000, 512
	maxLinkDepth                    = 8
	// maxTrailer is how much is read of what follows the last entry.
	maxTrailer = 16 << 20
	// spoolChunk is how much is written between two looks at the disk's free space.
	spoolChunk = 4 << 20
)

var (
	errCutShort = errors.New("the archive is cut short: copy or save it again")
	errLacks    = errors.New("the archive lacks")
)

// spool is an archive's files, kept on the disk because the manifests that explain them
// usually come last. They share one file with no name, which even a killed agent cannot leave behind.
type spool struct {
	file *os.File
	size int64

	files map[string]ggcrv1.Hash
	links map[string]string
	// blobs is keyed by the digests that were measured, so whatever is found in it is intact.
	blobs map[ggcrv1.Hash]extent
}

type extent struct{ offset, size int64 }

func newSpool(dir string) (*spool, error) {
	file, err := os.CreateTemp(dir, "import")
	if err != nil {
		return nil, err
	}
	if err := os.Remove(file.Name()); err != nil {
		return nil, errors.Join(err, file.Close())
	}
	return &spool{file: file, files: map[string]ggcrv1.Hash{}, links: map[string]string{}, blobs: map[ggcrv1.Hash]extent{}}, nil
}

// fill reads a tar archive. It calls admit with the size of each
// file, and reserve with what is left to write of it.
func (a *spool) fill(plain io.Reader, admit func(size int64) error, reserve func(Space) error) error {
	entries := tar.NewReader(plain)
	for count := 0; ; count++ {
		header, err := entries.Next()
		switch {
		case count == 0 && errors.Is(err, io.EOF):
			return errors.New("the archive is empty")
		case count == 0 && (errors.Is(err, tar.ErrHeader) || errors.Is(err, io.ErrUnexpectedEOF)):
			return errors.New("the file is not a tar archive, or is cut short; `docker save` and `skopeo copy` write ones that can be imported")
		case errors.Is(err, io.EOF):
			return checkTrailer(plain)
		case err != nil:
			return explainRead(err)
		case count == maxArchiveEntries:
			return fmt.Errorf("the archive has more than %d files", maxArchiveEntries)
		}
		name := cleanName(header.Name)
		if top, _, _ := strings.Cut(name, "/"); slices.Contains([]string{".dockerenv", "bin", "etc", "usr"}, top) {
			return errors.New("the archive holds a file system, as `docker export` writes, and not an image: use `docker save`")
		}
		if max(len(name), len(header.Linkname)) > maxEntryName {
			return fmt.Errorf("the archive has a file name of more than %d bytes", maxEntryName)
		}
		switch header.Typeflag {
		case tar.TypeSymlink:
			a.links[name] = cleanName(path.Join(path.Dir(name), header.Linkname))
		case tar.TypeLink:
			a.links[name] = cleanName(header.Linkname)
		case tar.TypeReg, tar.TypeGNUSparse:
			if err := admit(header.Size); err != nil {
				return err
			}
			digest, err := a.add(entries, header.Size, reserve)
			if err != nil {
				return err
			}
			if claimed := claimedDigest(name); claimed != "" && claimed != digest.Hex {
				return fmt.Errorf("the archive is damaged: its file %q has the checksum %s", name, digest)
			}
			a.files[name] = digest
		}
	}
}

func cleanName(name string) string { return path.Clean("/" + name)[1:] }

// explainRead passes on the errors of the spool's own file as they are.
func explainRead(err error) error {
	if _, ours := errors.AsType[*os.PathError](err); ours {
		return markNoSpace(err)
	}
	if errors.Is(err, io.ErrUnexpectedEOF) || errors.Is(err, io.EOF) {
		return errCutShort
	}
	return fmt.Errorf("the archive is damaged or unreadable: %w", err)
}

// checkTrailer reads on to the compression's checksum, and refuses archives that were joined with cat.
func checkTrailer(plain io.Reader) error {
	buffer := make([]byte, 32<<10)
	for total := 0; total < maxTrailer; {
		n, err := plain.Read(buffer)
		total += n
		switch {
		case len(bytes.TrimLeft(buffer[:n], "\x00")) > 0:
			return errors.New("more data follows the end of the archive: import one archive at a time")
		case errors.Is(err, io.EOF):
			return nil
		case err != nil:
			return explainRead(err)
		}
	}
	return nil
}

func (a *spool) add(content io.Reader, size int64, reserve func(Space) error) (ggcrv1.Hash, error) {
	sum := sha256.New()
	out := io.MultiWriter(io.NewOffsetWriter(a.file, a.size), sum)
	for left := size; left > 0; left -= spoolChunk {
		if err := reserve(Space{Bytes: left}); err != nil {
			return ggcrv1.Hash{}, err
		}
		if _, err := io.CopyN(out, content, min(left, spoolChunk)); err != nil {
			return ggcrv1.Hash{}, explainRead(err)
		}
	}
	digest := ggcrv1.Hash{Algorithm: "sha256", Hex: hex.EncodeToString(sum.Sum(nil))}
	if _, repeated := a.blobs[digest]; !repeated {
		a.blobs[digest] = extent{a.size, size}
		a.size += size
	}
	return digest, nil
}

// claimedDigest returns the SHA-256 in the name of an OCI layout's blob or of a Docker archive's config, if it is one.
func claimedDigest(name string) string {
	for _, form := range []struct{ prefix, suffix string }{{"blobs/sha256/", ""}, {"sha256:", ""}, {"", ".json"}} {
		digits := strings.TrimSuffix(strings.TrimPrefix(name, form.prefix), form.suffix)
		if form.prefix+digits+form.suffix == name && len(digits) == 2*sha256.Size && isHex(digits) {
			return digits
		}
	}
	return ""
}

func isHex(text string) bool { return strings.Trim(text, "0123456789abcdef") == "" }

// stat describes a file. It follows links, which old versions of Docker use for a repeated layer.
func (a *spool) stat(name string) (d ggcrv1.Descriptor, found bool) {
	name = cleanName(name)
	for range maxLinkDepth {
		if digest, found := a.files[name]; found {
			return ggcrv1.Descriptor{Digest: digest, Size: a.blobs[digest].size}, true
		}
		name = cmp.Or(a.links[name], name)
	}
	return ggcrv1.Descriptor{}, false
}

func lacking(what string) error {
	return fmt.Errorf("%w %s: it is cut short, or was saved without it", errLacks, what)
}

func (a *spool) Has(d ggcrv1.Descriptor) bool {
	_, found := a.blobs[d.Digest]
	return found
}

func (a *spool) Open(_ context.Context, d ggcrv1.Descriptor) (io.Reader, error) {
	at, found := a.blobs[d.Digest]
	if !found {
		return nil, lacking(d.Digest.String())
	}
	if at.size > d.Size {
		return nil, fmt.Errorf("the blob %s is larger than the manifest says", d.Digest)
	}
	return io.NewSectionReader(a.file, at.offset, at.size), nil
}

func (a *spool) Manifest(ctx context.Context, d ggcrv1.Descriptor) (*remote.Descriptor, error) {
	data, err := registry.ReadSmall(ctx, a, d)
	return &remote.Descriptor{Descriptor: d, Manifest: data}, err
}

// release gives the space of unpacked layers back to the disk, and returns how much.
func (a *spool) release(blobs []registry.Blob) (freed int64) {
	for _, b := range blobs {
		at, found := a.blobs[b.Digest]
		// A file system that cannot make holes gives the space back when the import ends.
		if found && unix.Fallocate(int(a.file.Fd()), unix.FALLOC_FL_PUNCH_HOLE|unix.FALLOC_FL_KEEP_SIZE, at.offset, at.size) == nil {
			freed += at.size
			delete(a.blobs, b.Digest)
		}
	}
	return freed
}
