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
	"syscall"

	"github.com/vkubelet/vkubelet/provider"
)

// fileSet is one version of a volume. Its paths are clean and relative.
type fileSet struct {
	files          map[string]fileContent
	dirs           map[string]bool
	dirPermissions permissions
}

type fileContent struct {
	data        []byte
	permissions permissions
}

func newFileSet(files []provider.File, owner Owner) (*fileSet, error) {
	set := &fileSet{
		files:          make(map[string]fileContent, len(files)),
		dirs:           map[string]bool{".": true},
		dirPermissions: owner.dirPermissions(),
	}
	for _, f := range files {
		name, err := cleanPath(f.Path)
		if err != nil {
			return nil, err
		}
		if _, taken := set.files[name]; taken {
			return nil, fmt.Errorf("invalid path %q: given twice", f.Path)
		}
		set.files[name] = fileContent{data: f.Data, permissions: owner.filePermissions(f)}
		for dir := path.Dir(name); dir != "."; dir = path.Dir(dir) {
			set.dirs[dir] = true
		}
	}
	for name := range set.files {
		if set.dirs[name] {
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

// writeTo fills the private directory dir, and makes it readable last.
func (s *fileSet) writeTo(root *os.Root, dir string) error {
	for name, f := range s.files {
		name = path.Join(dir, name)
		if err := root.MkdirAll(path.Dir(name), privateDirMode); err != nil {
			return err
		}
		if err := root.WriteFile(name, f.data, privateFileMode); err != nil {
			return err
		}
		if err := f.permissions.apply(root, name); err != nil {
			return err
		}
	}
	for name := range s.dirs {
		if name == "." {
			continue
		}
		if err := s.dirPermissions.apply(root, path.Join(dir, name)); err != nil {
			return err
		}
	}
	return s.dirPermissions.apply(root, dir)
}

// matches reports whether dir holds these files and no other. What cannot be read
// counts as different. Empty directories and links do not count: they are mount
// points that an older agent left to the runtime, which a needless new version would detach.
func (s *fileSet) matches(root *os.Root, dir string) bool {
	for name := range s.dirs {
		info, err := root.Lstat(path.Join(dir, name))
		if err != nil || permissionsOf(info) != s.dirPermissions {
			return false
		}
	}
	// The smallest first, so that a change is often found without reading much.
	bySize := func(a, b string) int { return cmp.Compare(len(s.files[a].data), len(s.files[b].data)) }
	for _, name := range slices.SortedFunc(maps.Keys(s.files), bySize) {
		if !s.files[name].matches(root, path.Join(dir, name)) {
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

func (f fileContent) matches(root *os.Root, name string) bool {
	info, err := root.Lstat(name)
	if err != nil || permissionsOf(info) != f.permissions || info.Size() != int64(len(f.data)) {
		return false
	}
	data, err := root.ReadFile(name)
	return err == nil && bytes.Equal(data, f.data)
}

const (
	dirMode         fs.FileMode = 0o755
	privateDirMode  fs.FileMode = 0o700
	privateFileMode fs.FileMode = 0o600
	groupReadable   fs.FileMode = 0o440
)

// Owner sets the ownership of a volume's files. With the zero value they belong to the agent's user.
type Owner struct {
	// UID owns the files instead of the writer. Directories stay the writer's, so that the pod can
	// neither add nor remove a file.
	UID *int64
	// FSGroup is the group of every file and directory, and may read them all.
	FSGroup *int64
	// TokenUID owns the service-account tokens, whatever UID says. With it or with
	// FSGroup, others cannot read them.
	TokenUID *int64
}

// permissions is the ownership and mode of a file or a directory.
type permissions struct {
	uid, gid int
	mode     fs.FileMode
}

func (o Owner) dirPermissions() permissions {
	a := permissions{uid: os.Geteuid(), gid: os.Getegid(), mode: fs.ModeDir | dirMode}
	if o.FSGroup != nil {
		a.gid = int(*o.FSGroup)
		a.mode |= fs.ModeSetgid
	}
	return a
}

func (o Owner) filePermissions(file provider.File) permissions {
	a := permissions{uid: os.Geteuid(), gid: os.Getegid(), mode: file.Mode.Perm()}
	if o.UID != nil {
		a.uid = int(*o.UID)
	}
	if file.Token && o.TokenUID != nil {
		a.uid = int(*o.TokenUID)
	}
	if file.Token && (o.TokenUID != nil || o.FSGroup != nil) {
		a.mode = privateFileMode
	}
	if o.FSGroup != nil {
		a.gid = int(*o.FSGroup)
		a.mode |= groupReadable
	}
	return a
}

func permissionsOf(info fs.FileInfo) permissions {
	stat := info.Sys().(*syscall.Stat_t)
	return permissions{uid: int(stat.Uid), gid: int(stat.Gid), mode: info.Mode()}
}

// apply changes only what differs, because every change triggers the pod's inotify watches.
func (a permissions) apply(root *os.Root, name string) error {
	info, err := root.Lstat(name)
	if err != nil {
		return err
	}
	has := permissionsOf(info)
	if has == a {
		return nil
	}
	if has.uid != a.uid || has.gid != a.gid {
		if err := root.Lchown(name, a.uid, a.gid); err != nil {
			return err
		}
	}
	return root.Chmod(name, a.mode)
}
