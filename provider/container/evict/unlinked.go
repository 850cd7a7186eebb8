//go:build linux

package evict

import (
	"context"
	"os"
	"path/filepath"
	"strings"

	"golang.org/x/sys/unix"

	"github.com/vkubelet/vkubelet/provider/supervisor"
	"github.com/vkubelet/vkubelet/provider/supervisor/storage"
)

// measureUnlinked adds up the deleted files on the disk that a pod holds open. No
// walk finds them, but the pod's going frees them.
func (o Options) measureUnlinked(ctx context.Context, p supervisor.ActivePod) (total storage.Footprint) {
	disk, ok := statx(o.Folders.Disk)
	if !ok {
		return total
	}
	seen := map[fileID]bool{}
	for _, c := range p.Containers {
		pids, _ := o.Meter.PIDs(c.Pod, c.ContainerID) // the container may have just ended
		rootOnDisk := sameDisk(o.Folders.Writable(c.ID), o.Folders.Disk)
		for _, pid := range pids {
			// The files of the container's overlay have a device number of their own.
			root, _ := statx(filepath.Join("/proc", pid, "root"))
			for _, file := range unlinkedFiles(ctx, pid) {
				id := idOf(&file)
				inRoot := rootOnDisk && file.Mnt_id != 0 && file.Mnt_id == root.Mnt_id
				if !seen[id] && (inRoot || id.device == idOf(&disk).device) {
					seen[id] = true
					total.Bytes += int64(file.Blocks) * 512
					total.Inodes++
				}
			}
		}
	}
	return total
}

func unlinkedFiles(ctx context.Context, pid string) (files []unix.Statx_t) {
	dir := filepath.Join("/proc", pid, "fd")
	descriptors, _ := os.ReadDir(dir) // the process may have just ended
	for _, fd := range descriptors {
		if ctx.Err() != nil {
			break
		}
		link := filepath.Join(dir, fd.Name())
		if target, _ := os.Readlink(link); !strings.HasSuffix(target, " (deleted)") {
			continue
		}
		if file, ok := statx(link); ok && file.Nlink == 0 {
			files = append(files, file)
		}
	}
	return files
}

// statx follows links, and asks no file server.
func statx(path string) (stat unix.Statx_t, ok bool) {
	err := unix.Statx(unix.AT_FDCWD, path, unix.AT_STATX_DONT_SYNC, unix.STATX_BASIC_STATS|unix.STATX_MNT_ID, &stat)
	return stat, err == nil
}

type fileID struct {
	device, inode uint64
}

func idOf(stat *unix.Statx_t) fileID {
	return fileID{unix.Mkdev(stat.Dev_major, stat.Dev_minor), stat.Ino}
}
