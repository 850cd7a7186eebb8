//go:build linux

package mount

import (
	"fmt"
	"path/filepath"
	"strings"

	"github.com/moby/sys/mountinfo"

	"github.com/vkubelet/vkubelet/provider/supervisor/volume"
)

// Table holds the topmost mount at each mount point.
type Table map[string]*mountinfo.Info

// ReadTable touches none of the file systems that it lists.
func ReadTable() (Table, error) {
	mounts, err := mountinfo.GetMounts(nil)
	table := make(Table, len(mounts))
	for _, mount := range mounts {
		table[mount.Mountpoint] = mount
	}
	return table, err
}

// mountOf returns the mount that contains a path. It follows no link.
func (t Table) mountOf(path string) *mountinfo.Info {
	for path = filepath.Join("/", path); t[path] == nil; path = filepath.Dir(path) {
		if path == "/" {
			return &mountinfo.Info{Mountpoint: path}
		}
	}
	return t[path]
}

// Aliases returns the other paths at which a real path, or a part of what it holds, is mounted.
func (t Table) Aliases(path string) []string {
	own := t.mountOf(path)
	inFileSystem := filepath.Join(rootOf(own), strings.TrimPrefix(path, own.Mountpoint))
	var aliases []string
	for _, other := range t {
		if other == own || other.Major != own.Major || other.Minor != own.Minor {
			continue
		}
		alias := other.Mountpoint
		if root := rootOf(other); volume.Within(inFileSystem, root) {
			alias = filepath.Join(alias, strings.TrimPrefix(inFileSystem, root))
		} else if !volume.Within(root, inFileSystem) {
			continue
		}
		// A third mount may hide it.
		if t.mountOf(alias) == other {
			aliases = append(aliases, alias)
		}
	}
	return aliases
}

// rootOf is the path of a mount's top in its file system. NFS gives that as part of the source, and "/" as the root.
func rootOf(mount *mountinfo.Info) string {
	if _, export, ok := strings.Cut(mount.Source, ":/"); ok && strings.HasPrefix(mount.FSType, "nfs") {
		return filepath.Join("/", export)
	}
	return mount.Root
}

// CheckShared makes sure that mounts can propagate through the host's path as asked.
func (t Table) CheckShared(path string, slaveWillDo bool) error {
	holder := t.mountOf(path)
	if strings.Contains(holder.Optional, "shared:") || slaveWillDo && strings.Contains(holder.Optional, "master:") {
		return nil
	}
	return fmt.Errorf("mountPropagation needs %s on a shared mount: run `mount --make-rshared %s` on the host", path, holder.Mountpoint)
}
