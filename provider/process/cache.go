package process

import (
	"context"
	"errors"
	"io/fs"
	"os"
	"path/filepath"
	"slices"
	"strings"
	"syscall"

	"golang.org/x/sys/unix"
	v1 "k8s.io/api/core/v1"
	"k8s.io/apimachinery/pkg/types"
)

// Under a root agent each pod has another UID, so those with a hostPath also have a group in
// common. A cache is a hostPath that belongs to that group, as those do that the agent makes.

func hasHostPath(pod *v1.Pod) bool {
	return slices.ContainsFunc(pod.Spec.Volumes, func(volume v1.Volume) bool { return volume.HostPath != nil })
}

// share gives the group the rights that the owner has, and others none. What is made in a
// folder inherits the group, and where there are ACLs, its rights too, whatever the umask.
func share(file *os.File, group uint32) error {
	info, err := file.Stat()
	if err != nil {
		return err
	}
	mode := info.Mode() & 0o700
	mode |= mode >> 3
	if info.IsDir() {
		mode |= fs.ModeSetgid
		if err := shareByDefault(file); err != nil {
			return err
		}
	}
	if info.Mode()&^fs.ModeDir == mode && info.Sys().(*syscall.Stat_t).Gid == group {
		return nil
	}
	return errors.Join(file.Chown(-1, int(group)), file.Chmod(mode))
}

// noteCache tells StopSandbox of a hostPath, as that knows only the pod's UID.
func (r *hostRuntime) noteCache(pod *v1.Pod, volume, path string) error {
	notes := r.layout.sandbox(pod.UID).path(cachesDir)
	return errors.Join(os.MkdirAll(notes, 0o700), ignore(fs.ErrExist, os.Symlink(path, filepath.Join(notes, volume))))
}

// handOverCaches shares what an ended pod made with a mode of its own choice, as tar and mktemp do.
// A failure must not keep the pod from ending.
func (r *hostRuntime) handOverCaches(ctx context.Context, pod types.UID) {
	owner, assigned := r.users.idOf(pod)
	notes := r.layout.sandbox(pod).path(cachesDir)
	entries, _ := os.ReadDir(notes)
	for _, entry := range entries {
		path, err := os.Readlink(filepath.Join(notes, entry.Name()))
		if err == nil && assigned {
			err = handOver{owner, r.users.cacheGroup()}.cache(ctx, path)
		}
		if err != nil {
			r.host.Log.Warn("other pods may be unable to use what a pod left in a hostPath", "uid", pod, "path", path, "error", err)
		}
	}
}

// handOver gives a group the files of one owner. It changes no others, wherever it is led.
type handOver struct{ owner, group uint32 }

func (h handOver) cache(ctx context.Context, path string) error {
	dir, err := os.Open("/")
	for name := range strings.SplitSeq(path[1:], "/") {
		if err == nil {
			above := dir
			dir, err = openAt(above, name, unix.O_DIRECTORY)
			above.Close()
		}
	}
	if err != nil {
		return ignore(unix.ENOTDIR, ignore(fs.ErrNotExist, err))
	}
	defer dir.Close()
	info, err := dir.Stat()
	if err != nil || info.Sys().(*syscall.Stat_t).Gid != h.group {
		return err
	}
	return h.folder(ctx, dir)
}

// folder goes on after an error, and returns the last.
func (h handOver) folder(ctx context.Context, dir *os.File) error {
	names, failure := dir.Readdirnames(-1)
	for _, name := range names {
		if err := ctx.Err(); err != nil {
			return err
		}
		// Other pods go on working here.
		if err := ignore(fs.ErrNotExist, h.entry(ctx, dir, name)); err != nil {
			failure = err
		}
	}
	return failure
}

func (h handOver) entry(ctx context.Context, dir *os.File, name string) error {
	var stat unix.Stat_t
	if err := unix.Fstatat(int(dir.Fd()), name, &stat, unix.AT_SYMLINK_NOFOLLOW); err != nil {
		return err
	}
	isDir := stat.Mode&unix.S_IFMT == unix.S_IFDIR
	if !isDir && (stat.Mode&unix.S_IFMT != unix.S_IFREG || stat.Uid != h.owner) {
		return nil
	}
	file, err := openAt(dir, name, unix.O_RDONLY)
	if err != nil {
		return err
	}
	defer file.Close()
	if err = unix.Fstat(int(file.Fd()), &stat); err == nil && stat.Uid == h.owner {
		err = share(file, h.group)
	}
	if err != nil || !isDir {
		return err
	}
	return h.folder(ctx, file)
}
