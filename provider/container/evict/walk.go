//go:build linux

package evict

import (
	"context"
	"os"

	"golang.org/x/sys/unix"
)

// maxDepth bounds the folders that a walk holds open. No path is long enough to name a deeper one.
const maxDepth = unix.PathMax / 2

// footprint is what files take of their file system.
type footprint struct {
	bytes, inodes int64
}

// measureFolders adds up folders that running pods are changing. It follows no link,
// enters no mount, counts a hard-linked file once, and skips what it cannot read.
func measureFolders(ctx context.Context, dirs ...string) footprint {
	w := walker{linked: map[fileID]bool{}}
	for _, dir := range dirs {
		w.visit(ctx, unix.AT_FDCWD, dir, 0)
	}
	return w.total
}

type fileID struct {
	device, inode uint64
}

func idOf(stat *unix.Statx_t) fileID {
	return fileID{unix.Mkdev(stat.Dev_major, stat.Dev_minor), stat.Ino}
}

type walker struct {
	total footprint
	// device is that of the folder where the walk began.
	device uint64
	linked map[fileID]bool
}

func (w *walker) visit(ctx context.Context, parent int, name string, depth int) {
	var stat unix.Statx_t
	if unix.Statx(parent, name, unix.AT_SYMLINK_NOFOLLOW|unix.AT_NO_AUTOMOUNT|unix.AT_STATX_DONT_SYNC, unix.STATX_BASIC_STATS, &stat) != nil {
		return
	}
	id := idOf(&stat)
	isDir := stat.Mode&unix.S_IFMT == unix.S_IFDIR
	if depth == 0 {
		w.device = id.device
	} else if stat.Attributes&unix.STATX_ATTR_MOUNT_ROOT != 0 || isDir && id.device != w.device {
		return
	}
	if !isDir && stat.Nlink > 1 {
		if w.linked[id] {
			return
		}
		w.linked[id] = true
	}
	w.total.bytes += int64(stat.Blocks) * 512
	w.total.inodes++
	if isDir && depth < maxDepth {
		w.enter(ctx, parent, name, depth)
	}
}

func (w *walker) enter(ctx context.Context, parent int, name string, depth int) {
	// The pod may have swapped the folder for a link since it was looked at.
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
