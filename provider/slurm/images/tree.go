package images

import (
	"archive/tar"
	"cmp"
	"errors"
	"fmt"
	"io"
	"io/fs"
	"math"
	"path"
	"path/filepath"
	"strings"

	"github.com/vkubelet/vkubelet/provider/slurm/images/squashfs"
	"github.com/vkubelet/vkubelet/provider/supervisor/registry"
)

const (
	whiteoutPrefix = ".wh."
	opaqueWhiteout = ".wh..wh..opq"

	// maxEntries bounds the memory of a tree. Each entryText bytes of a name or a link's target count as one more.
	maxEntries, entryText = 2_000_000, 128
	// These are Linux's limits.
	maxName, maxPath, maxLinks = 255, 4095, 40
	maxDepth                   = maxPath / 2
)

var errTooManyFiles = fmt.Errorf("the image has more than %d files", maxEntries)

// tree is an image's layers as one file system. It is in memory but for the content of files,
// so no path in a layer ever reaches the host.
type tree struct {
	root    *squashfs.Node
	content *squashfs.Writer
	budget  *registry.SizeBudget
	entries int

	// fresh holds what the current layer has made or passed through. Its own whiteouts leave that alone.
	fresh map[place]bool
	// cleared holds the folders that have nothing left of lower layers.
	cleared map[*squashfs.Node]bool
}

// place is a name in a folder.
type place struct {
	dir  *squashfs.Node
	name string
}

func (p place) node() *squashfs.Node { return p.dir.Children[p.name] }

func newTree(content *squashfs.Writer, maxSize int64) *tree {
	return &tree{root: newFolder(0o755), content: content, budget: &registry.SizeBudget{Limit: maxSize}}
}

func newFolder(mode fs.FileMode) *squashfs.Node {
	return &squashfs.Node{Mode: fs.ModeDir | mode, Children: map[string]*squashfs.Node{}}
}

// addLayer puts a layer's archive on top.
func (t *tree) addLayer(archive io.Reader) error {
	t.fresh = map[place]bool{}
	t.cleared = map[*squashfs.Node]bool{}
	entries := tar.NewReader(archive)
	for {
		header, err := entries.Next()
		if errors.Is(err, io.EOF) {
			return nil
		} else if err != nil {
			return err
		}
		if err := t.addEntry(header, entries); err != nil {
			return fmt.Errorf("entry %.200q: %w", header.Name, err)
		}
	}
}

func (t *tree) addEntry(header *tar.Header, content io.Reader) error {
	// The size in the header includes a sparse file's holes.
	if err := cmp.Or(t.budget.Spend(registry.EntryCost), t.budget.Spend(max(header.Size, 0))); err != nil {
		return err
	}
	if header.Typeflag == tar.TypeXGlobalHeader {
		return nil
	}
	name, err := cleanPath(header.Name)
	if err != nil || name == "." {
		return err
	}
	parent, base := path.Split(name)
	if strings.HasPrefix(base, whiteoutPrefix) {
		return t.addWhiteout(parent, base)
	}
	dir, err := t.walk(parent, true)
	if err != nil {
		return err
	}
	at := place{dir, base}
	node, err := t.newNode(header, content)
	if err != nil {
		return err
	}
	if old := at.node(); old != nil && old.Mode.IsDir() && node.Mode.IsDir() {
		old.Mode = node.Mode
		old.ModTime = node.ModTime
		node = old
	}
	return t.put(at, node)
}

func cleanPath(name string) (string, error) {
	name = path.Clean(strings.TrimLeft(name, "/"))
	switch {
	case len(name) > maxPath:
		return "", fmt.Errorf("the path is longer than %d bytes", maxPath)
	case !filepath.IsLocal(name):
		return "", errors.New("the path leads outside the layer")
	}
	return name, nil
}

// newNode drops the owner and the setuid and setgid bits, since a container has one user. That
// user owns everything and may read it, as root could have done with a mode such as 0000.
func (t *tree) newNode(header *tar.Header, content io.Reader) (*squashfs.Node, error) {
	mode := fs.FileMode(header.Mode).Perm() | 0o400
	node := &squashfs.Node{Mode: mode}
	var err error
	switch header.Typeflag {
	case tar.TypeLink:
		return t.linkTarget(header.Linkname)
	case tar.TypeReg, tar.TypeGNUSparse, tar.TypeCont:
		if mode&0o011 != 0 {
			node.Mode |= 0o100
		}
		err = t.content.WriteContent(node, content, header.Size)
	case tar.TypeDir:
		node = newFolder(mode | 0o100 | header.FileInfo().Mode()&fs.ModeSticky)
	case tar.TypeSymlink:
		if header.Linkname == "" || len(header.Linkname) > maxPath {
			return nil, fmt.Errorf("its target is empty or longer than %d bytes", maxPath)
		}
		node = &squashfs.Node{Mode: fs.ModeSymlink | fs.ModePerm, Target: strings.Clone(header.Linkname)}
	case tar.TypeFifo:
		node.Mode |= fs.ModeNamedPipe
	case tar.TypeChar, tar.TypeBlock:
		// It hides what is below it and may be linked to, but is not written.
		node.Mode |= fs.ModeDevice
	default:
		return nil, fmt.Errorf("its type %q is unknown", header.Typeflag)
	}
	node.ModTime = uint32(min(max(header.ModTime.Unix(), 0), math.MaxUint32))
	return node, err
}

func (t *tree) linkTarget(name string) (*squashfs.Node, error) {
	name, err := cleanPath(name)
	if err != nil {
		return nil, fmt.Errorf("its target: %w", err)
	}
	parent, base := path.Split(name)
	dir, err := t.walk(parent, false)
	if err != nil {
		return nil, fmt.Errorf("its target: %w", err)
	}
	if dir == nil || dir.Children[base] == nil || dir.Children[base].Mode.IsDir() {
		return nil, fmt.Errorf("its target %.200q is missing, or a folder", name)
	}
	return dir.Children[base], nil
}

func (t *tree) put(at place, node *squashfs.Node) error {
	if len(at.name) > maxName {
		return fmt.Errorf("a name is longer than %d bytes", maxName)
	}
	if t.entries += 1 + (len(at.name)+len(node.Target))/entryText; t.entries > maxEntries {
		return errTooManyFiles
	}
	// The name is cut from a longer string, which must not stay in memory.
	at.name = strings.Clone(at.name)
	at.dir.Children[at.name] = node
	t.fresh[at] = true
	return nil
}

func (t *tree) addWhiteout(parent, base string) error {
	name := strings.TrimPrefix(base, whiteoutPrefix)
	if name == "" || name == "." || name == ".." {
		return errors.New("the whiteout names no file")
	}
	dir, err := t.walk(parent, false)
	switch {
	case dir == nil || !dir.Mode.IsDir():
	case base == opaqueWhiteout:
		t.clear(dir)
	default:
		t.hide(place{dir, name})
	}
	return err
}

// hide removes what lower layers have at a place. A whiteout may follow its own layer's entries.
func (t *tree) hide(at place) {
	if !t.fresh[at] {
		delete(at.dir.Children, at.name)
	} else if node := at.node(); node.Mode.IsDir() {
		t.clear(node)
	}
}

func (t *tree) clear(dir *squashfs.Node) {
	if t.cleared[dir] {
		return
	}
	t.cleared[dir] = true
	for name := range dir.Children {
		t.hide(place{dir, name})
	}
}

// walk follows a path and all its symbolic links, as if the tree were the root. With create it
// makes the folders that are missing, and so returns a folder. Without, it returns nil for a missing path.
func (t *tree) walk(name string, create bool) (*squashfs.Node, error) {
	trail := []*squashfs.Node{t.root}
	for links := 0; name != ""; {
		at := place{dir: trail[len(trail)-1]}
		at.name, name, _ = strings.Cut(name, "/")
		switch at.name {
		case "", ".":
			continue
		case "..":
			trail = trail[:max(len(trail)-1, 1)]
			continue
		}
		node := at.node()
		switch {
		case node != nil && node.Target != "":
			if links++; links > maxLinks {
				return nil, errors.New("the path has too many symbolic links")
			}
			if path.IsAbs(node.Target) {
				trail = trail[:1]
			}
			name = node.Target + "/" + name
			continue
		case create:
			if err := t.enterFolder(at); err != nil {
				return nil, err
			}
		case node == nil:
			return nil, nil
		}
		if trail = append(trail, at.node()); len(trail) > maxDepth {
			return nil, fmt.Errorf("the path is more than %d folders deep", maxDepth)
		}
	}
	return trail[len(trail)-1], nil
}

// enterFolder makes sure of a folder that the current layer implies.
func (t *tree) enterFolder(at place) error {
	node := at.node()
	isFolder := node != nil && node.Mode.IsDir()
	switch {
	case t.fresh[at] && isFolder:
		return nil
	case t.fresh[at]:
		return fmt.Errorf("its parent %q is not a folder", at.name)
	case isFolder:
		t.fresh[place{at.dir, strings.Clone(at.name)}] = true
		return nil
	}
	if err := t.budget.Spend(registry.EntryCost); err != nil {
		return err
	}
	return t.put(at, newFolder(0o755))
}
