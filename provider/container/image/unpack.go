//go:build linux

package image

import (
	"archive/tar"
	"bytes"
	"cmp"
	"errors"
	"fmt"
	"io"
	"io/fs"
	"maps"
	"os"
	"path/filepath"
	"slices"
	"strings"
	"syscall"

	securejoin "github.com/cyphar/filepath-securejoin"
	"github.com/moby/go-archive"
	"golang.org/x/sys/unix"

	"github.com/vkubelet/vkubelet/provider/supervisor/registry"
)

const (
	opaqueXattr     = "trusted.overlay.opaque"
	capabilityXattr = "security.capability"
	paxXattr        = "SCHILY.xattr."
	tarBlock        = 512
	// maxEntryBytes is more than any disk has, and keeps sums of sizes from overflowing.
	maxEntryBytes = 1 << 56
)

// unpack writes a layer's archive to tree in overlayfs's format, and returns
// the folders that the archive implies but lacks. It asks spend and reserve before each write.
func unpack(layer io.Reader, tree string, spend func(bytes int64) error, reserve func(Space) error) (implied []string, err error) {
	entries := &entryFilter{in: tar.NewReader(layer), tree: tree, spend: spend, reserve: reserve, implied: map[string]bool{}}
	err = archive.Unpack(entries, tree, &archive.TarOptions{WhiteoutFormat: archive.OverlayWhiteoutFormat, BestEffortXattrs: true})
	if err != nil {
		return nil, err
	}
	// A folder that the layer both deletes and makes starts empty.
	for _, name := range entries.deleted {
		name, err := entries.resolve(name)
		if err != nil {
			return nil, err
		}
		if info, err := os.Lstat(filepath.Join(tree, name)); err == nil && info.IsDir() {
			delete(entries.implied, name)
			if err := unix.Lsetxattr(filepath.Join(tree, name), opaqueXattr, []byte("y"), 0); err != nil {
				return nil, fmt.Errorf("marking %q opaque: %w", name, err)
			}
		}
	}
	return slices.Sorted(maps.Keys(entries.implied)), nil
}

// entryFilter rewrites an archive on its way to go-archive. That keeps every
// write inside the tree, but would set overlayfs's own xattrs, and would open a
// whiteout's parent even if it is a FIFO or a device. The filter reads no
// entry ahead, so it sees the tree as the earlier entries left it.
type entryFilter struct {
	in    *tar.Reader
	tree  string
	spend func(bytes int64) error
	// reserve is asked again as an entry is written, since others write to the disk too.
	reserve func(Space) error

	header        bytes.Buffer
	left, padding int64

	implied map[string]bool
	deleted []string
}

func (f *entryFilter) Read(p []byte) (int, error) {
	for f.header.Len() == 0 && f.left == 0 {
		if f.padding > 0 {
			f.header.Write(make([]byte, f.padding))
			f.padding = 0
		} else if err := f.next(); err != nil {
			return 0, err
		}
	}
	if f.header.Len() > 0 {
		return f.header.Read(p)
	}
	if err := f.reserve(Space{Bytes: f.left}); err != nil {
		return 0, err
	}
	n, err := f.in.Read(p)
	f.left -= int64(n)
	if f.left == 0 && errors.Is(err, io.EOF) {
		err = nil
	}
	return n, err
}

func (f *entryFilter) next() error {
	in, err := f.in.Next()
	if err != nil {
		return err
	}
	// The size in the header includes a sparse file's holes, which are written out.
	if err := cmp.Or(f.spend(registry.EntryCost), f.spend(max(in.Size, 0))); err != nil {
		return err
	}
	parents := len(f.implied)
	out, err := f.rewrite(in)
	if err == nil && out != nil {
		entries := 1 + int64(max(len(f.implied)-parents, 0))
		if err := f.reserve(Space{min(out.Size, maxEntryBytes) + entries*registry.EntryCost, entries}); err != nil {
			return err
		}
		f.left, f.padding = out.Size, -out.Size&(tarBlock-1)
		err = tar.NewWriter(&f.header).WriteHeader(out)
	}
	if err != nil {
		return fmt.Errorf("entry %q: %w", in.Name, err)
	}
	return nil
}

// rewrite returns nil for an entry to leave out.
func (f *entryFilter) rewrite(in *tar.Header) (*tar.Header, error) {
	if in.Typeflag == tar.TypeXGlobalHeader {
		return nil, nil
	}
	name, err := f.resolve(in.Name)
	if err != nil || name == "." {
		return nil, err
	}
	if err := f.checkParents(name); err != nil {
		return nil, err
	}
	delete(f.implied, name)
	if base, ok := strings.CutPrefix(filepath.Base(name), archive.WhiteoutPrefix); ok && filepath.Base(name) != archive.WhiteoutOpaqueDir {
		if base == "" || base == "." || base == ".." {
			return nil, errors.New("the whiteout names no file")
		}
		deleted := filepath.Join(filepath.Dir(name), base)
		f.deleted = append(f.deleted, deleted)
		// A whiteout hides only what lower layers hold.
		if _, err := os.Lstat(filepath.Join(f.tree, deleted)); err == nil {
			return nil, nil
		}
	}

	out := &tar.Header{
		Format: tar.FormatPAX, Typeflag: in.Typeflag, Name: name, Linkname: in.Linkname,
		Mode: in.Mode & 0o7777, Uid: in.Uid, Gid: in.Gid, ModTime: in.ModTime,
		Devmajor: in.Devmajor, Devminor: in.Devminor, PAXRecords: map[string]string{},
	}
	switch in.Typeflag {
	case tar.TypeSymlink:
		return out, nil // its xattrs would land on its target
	case tar.TypeReg, tar.TypeGNUSparse, tar.TypeCont:
		out.Typeflag, out.Size = tar.TypeReg, in.Size
	case tar.TypeLink:
		if out.Linkname, err = f.resolve(in.Linkname); err != nil {
			return nil, fmt.Errorf("its target: %w", err)
		}
		// Setting the link's owner clears the file's capabilities.
		if value, err := getXattr(filepath.Join(f.tree, out.Linkname), capabilityXattr); err == nil {
			out.PAXRecords[paxXattr+capabilityXattr] = string(value)
		}
	}
	for key, value := range in.PAXRecords {
		if xattr, ok := strings.CutPrefix(key, paxXattr); ok && imageMaySet(xattr) {
			out.PAXRecords[key] = value
		}
	}
	return out, nil
}

// resolve follows the links among name's parents as if the tree were the root.
func (f *entryFilter) resolve(name string) (string, error) {
	name = filepath.Clean(strings.TrimLeft(name, "/"))
	if !filepath.IsLocal(name) {
		return "", errors.New("the path leads outside the layer")
	}
	parent, err := securejoin.SecureJoin(f.tree, filepath.Dir(name))
	if err != nil {
		return "", err
	}
	return filepath.Rel(f.tree, filepath.Join(parent, filepath.Base(name)))
}

// checkParents notes the parents that are missing, and refuses one that is no folder.
func (f *entryFilter) checkParents(name string) error {
	for dir := filepath.Dir(name); dir != "."; dir = filepath.Dir(dir) {
		path := filepath.Join(f.tree, dir)
		info, err := os.Lstat(path)
		switch {
		case errors.Is(err, fs.ErrNotExist) || errors.Is(err, unix.ENOTDIR):
			f.implied[dir] = true
			if err := f.spend(registry.EntryCost); err != nil {
				return err
			}
		case err != nil:
			return err
		case info.IsDir():
			return nil
		case info.Mode()&fs.ModeCharDevice != 0 && info.Sys().(*syscall.Stat_t).Rdev == 0:
			return os.Remove(path) // this layer's whiteout
		default:
			return fmt.Errorf("its parent %q is not a folder", dir)
		}
	}
	return nil
}
