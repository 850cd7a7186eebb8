// Package storage measures what pods keep on disk, and checks that against their limits.
//
// It walks by descriptor, because a pod could redirect filepath.WalkDir by swapping in a link.
package storage

import (
	"context"
	"os"
	"path/filepath"

	"golang.org/x/sys/unix"
)

// maxDepth bounds the directories that a walk holds open. No path is long enough to name a deeper one.
const maxDepth = unix.PathMax / 2

// listable is what a directory's owner needs to look at its entries.
const listable = unix.S_IRUSR | unix.S_IXUSR

// Footprint is what files take of their file system.
type Footprint struct {
	Bytes, Inodes int64
}

// Measure adds up directories that running pods are changing. It follows no link,
// enters no mount, and counts a hard-linked file once. It skips the directories of other
// users that it cannot read.
func Measure(ctx context.Context, dirs ...string) Footprint {
	w := walker{linked: map[fileID]bool{}}
	for _, dir := range dirs {
		w.visit(ctx, unix.AT_FDCWD, dir, 0)
	}
	return w.total
}

// OwnedBy lists the paths of a user's entries in a directory, if that exists. It leaves out
// mounts, and does not wait for their servers.
func OwnedBy(owner uint32, dir string) (paths []string) {
	entries, _ := os.ReadDir(dir)
	for _, entry := range entries {
		path := filepath.Join(dir, entry.Name())
		if file, err := statAt(unix.AT_FDCWD, path); err == nil && file.owner == owner && !file.mountRoot {
			paths = append(paths, path)
		}
	}
	return paths
}

type fileID struct {
	device, inode uint64
}

// fileStat is what a walk needs to know of a file.
type fileStat struct {
	id                           fileID
	blocks                       int64
	isDir, hardLinked, mountRoot bool
	mode, owner                  uint32
}

type walker struct {
	total Footprint
	// device is that of the directory where the walk began.
	device uint64
	linked map[fileID]bool
}

func (w *walker) visit(ctx context.Context, parent int, name string, depth int) {
	file, err := statAt(parent, name)
	if err != nil {
		return
	}
	if depth == 0 {
		w.device = file.id.device
	} else if file.mountRoot || file.isDir && file.id.device != w.device {
		return
	}
	if !file.isDir && file.hardLinked {
		if w.linked[file.id] {
			return
		}
		w.linked[file.id] = true
	}
	w.total.Bytes += file.blocks * 512
	w.total.Inodes++
	if !file.isDir || depth >= maxDepth {
		return
	}
	if file.mode&listable != listable && file.owner != 0 && int(file.owner) == os.Geteuid() {
		defer makeListable(parent, name)()
	}
	w.enter(ctx, parent, name, depth)
}

func (w *walker) enter(ctx context.Context, parent int, name string, depth int) {
	// The pod may have swapped the directory for a link since it was looked at.
	fd, err := unix.Openat(parent, name, unix.O_RDONLY|unix.O_DIRECTORY|unix.O_NOFOLLOW|unix.O_CLOEXEC, 0)
	if err != nil {
		return
	}
	dir := os.NewFile(uintptr(fd), name)
	defer dir.Close()
	for err == nil && ctx.Err() == nil {
		var names []string
		names, err = dir.Readdirnames(256)
		for _, name := range names {
			w.visit(ctx, fd, name, depth+1)
		}
	}
}
