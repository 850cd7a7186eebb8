//go:build linux

package mount

import (
	"fmt"
	"path/filepath"
	"strings"

	"github.com/moby/sys/mountinfo"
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

// CheckShared makes sure that mounts can propagate through the host's path as asked.
func (t Table) CheckShared(path string, slaveWillDo bool) error {
	holder := t.mountOf(path)
	if strings.Contains(holder.Optional, "shared:") || slaveWillDo && strings.Contains(holder.Optional, "master:") {
		return nil
	}
	return fmt.Errorf("mountPropagation needs %s on a shared mount: run `mount --make-rshared %s` on the host", path, holder.Mountpoint)
}
