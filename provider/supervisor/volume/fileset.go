package volume

import (
	"bytes"
	"cmp"
	"fmt"
	"io/fs"
	"maps"
	"os"
	"path"
	"slices"
	"strings"

	"github.com/vkubelet/vkubelet/provider"
)

// fileSet is one version of a volume. Its paths are clean and relative.
type fileSet struct {
	files        map[string]file
	folders      map[string]bool
	folderAccess access
}

type file struct {
	data   []byte
	access access
}

func newFileSet(files []provider.File, owner Owner) (*fileSet, error) {
	set := &fileSet{
		files:        make(map[string]file, len(files)),
		folders:      map[string]bool{".": true},
		folderAccess: owner.folderAccess(),
	}
	for _, f := range files {
		name, err := cleanPath(f.Path)
		if err != nil {
			return nil, err
		}
		if _, taken := set.files[name]; taken {
			return nil, fmt.Errorf("invalid path %q: given twice", f.Path)
		}
		set.files[name] = file{data: f.Data, access: owner.fileAccess(f)}
		for folder := path.Dir(name); folder != "."; folder = path.Dir(folder) {
			set.folders[folder] = true
		}
	}
	for name := range set.files {
		if set.folders[name] {
			return nil, fmt.Errorf("invalid path %q: both a file and a folder", name)
		}
	}
	return set, nil
}

func cleanPath(name string) (string, error) {
	clean := path.Clean(name)
	switch {
	case clean == ".":
		return "", fmt.Errorf("invalid path %q: must name a file", name)
	case path.IsAbs(name):
		return "", fmt.Errorf("invalid path %q: must be relative", name)
	case slices.Contains(strings.Split(name, "/"), ".."):
		return "", fmt.Errorf("invalid path %q: must not contain '..'", name)
	case strings.HasPrefix(clean, ".."):
		return "", fmt.Errorf("invalid path %q: must not start with '..'", name)
	}
	return clean, nil
}

// writeTo fills the private folder dir, and opens it to readers last.
func (s *fileSet) writeTo(root *os.Root, dir string) error {
	for name, f := range s.files {
		name = path.Join(dir, name)
		if err := root.MkdirAll(path.Dir(name), privateFolderMode); err != nil {
			return err
		}
		if err := root.WriteFile(name, f.data, privateFileMode); err != nil {
			return err
		}
		if err := f.access.apply(root, name); err != nil {
			return err
		}
	}
	for name := range s.folders {
		if name == "." {
			continue
		}
		if err := s.folderAccess.apply(root, path.Join(dir, name)); err != nil {
			return err
		}
	}
	return s.folderAccess.apply(root, dir)
}

// isIn reports whether dir holds these files and no other. What cannot be read
// counts as different. Empty folders and links do not count: they are mount
// points that an older agent left to the runtime, which a needless new version would detach.
func (s *fileSet) isIn(root *os.Root, dir string) bool {
	for name := range s.folders {
		info, err := root.Lstat(path.Join(dir, name))
		if err != nil || accessOf(info) != s.folderAccess {
			return false
		}
	}
	// The smallest first, so that a change is often found without reading much.
	bySize := func(a, b string) int { return cmp.Compare(len(s.files[a].data), len(s.files[b].data)) }
	for _, name := range slices.SortedFunc(maps.Keys(s.files), bySize) {
		if !s.files[name].isAt(root, path.Join(dir, name)) {
			return false
		}
	}
	found := 0
	err := fs.WalkDir(root.FS(), dir, func(_ string, entry fs.DirEntry, err error) error {
		if err == nil && entry.Type().IsRegular() {
			found++
		}
		return err
	})
	return err == nil && found == len(s.files)
}

func (f file) isAt(root *os.Root, name string) bool {
	info, err := root.Lstat(name)
	if err != nil || accessOf(info) != f.access || info.Size() != int64(len(f.data)) {
		return false
	}
	data, err := root.ReadFile(name)
	return err == nil && bytes.Equal(data, f.data)
}
