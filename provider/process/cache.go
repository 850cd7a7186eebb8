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

	"github.com/vkubelet/vkubelet/provider/supervisor/hostpath"
)

// Under a root agent each pod has its own UID, so pods with a hostPath also get one common
// group. A cache is a hostPath that belongs to that group. Those that the agent creates do.

func hasHostPath(pod *v1.Pod) bool {
	return slices.ContainsFunc(pod.Spec.Volumes, func(volume v1.Volume) bool { return volume.HostPath != nil })
}

// share gives the group the owner's permissions, and others none. New files in a folder inherit
// the group and, where there are ACLs, its permissions too, whatever the umask.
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

// recordCache links to a hostPath from the sandbox, as StopSandbox knows only the pod's UID.
func (r *hostRuntime) recordCache(pod *v1.Pod, volume, path string) error {
	links := r.layout.sandbox(pod.UID).path(cachesDir)
	return errors.Join(os.MkdirAll(links, 0o700), ignore(fs.ErrExist, os.Symlink(path, filepath.Join(links, volume))))
}

// shareCaches gives the cache group the files that an ended pod made with a restrictive mode,
// as tar and mktemp do. A failure must not keep the pod from ending.
func (r *hostRuntime) shareCaches(ctx context.Context, pod types.UID, owner uint32) {
	links := r.layout.sandbox(pod).path(cachesDir)
	entries, _ := os.ReadDir(links)
	for _, entry := range entries {
		path, err := os.Readlink(filepath.Join(links, entry.Name()))
		if err == nil {
			err = cacheSharer{owner, r.users.cacheGroup()}.cache(ctx, path)
		}
		if err != nil {
			r.host.Log.Warn("other pods may be unable to use what a pod left in a hostPath", "uid", pod, "path", path, "error", err)
		}
	}
}

// cacheSharer gives a group access to the files of one owner. It changes no other file, even if
// a pod moves folders during the walk.
type cacheSharer struct{ owner, group uint32 }

func (s cacheSharer) cache(ctx context.Context, path string) error {
	dir, err := os.Open("/")
	for name := range strings.SplitSeq(path[1:], "/") {
		if err == nil {
			above := dir
			dir, err = hostpath.OpenAt(above, name, unix.O_DIRECTORY)
			above.Close()
		}
	}
	if err != nil {
		return ignore(unix.ENOTDIR, ignore(fs.ErrNotExist, err))
	}
	defer dir.Close()
	info, err := dir.Stat()
	if err != nil || info.Sys().(*syscall.Stat_t).Gid != s.group {
		return err
	}
	return s.folder(ctx, dir)
}

// folder goes on after an error, and returns the last.
func (s cacheSharer) folder(ctx context.Context, dir *os.File) error {
	names, failure := dir.Readdirnames(-1)
	for _, name := range names {
		if err := ctx.Err(); err != nil {
			return err
		}
		// Other pods may remove files meanwhile.
		if err := ignore(fs.ErrNotExist, s.entry(ctx, dir, name)); err != nil {
			failure = err
		}
	}
	return failure
}

func (s cacheSharer) entry(ctx context.Context, dir *os.File, name string) error {
	var stat unix.Stat_t
	if err := unix.Fstatat(int(dir.Fd()), name, &stat, unix.AT_SYMLINK_NOFOLLOW); err != nil {
		return err
	}
	isDir := stat.Mode&unix.S_IFMT == unix.S_IFDIR
	if !isDir && (stat.Mode&unix.S_IFMT != unix.S_IFREG || stat.Uid != s.owner) {
		return nil
	}
	file, err := hostpath.OpenAt(dir, name, unix.O_RDONLY)
	if err != nil {
		return err
	}
	defer file.Close()
	if err = unix.Fstat(int(file.Fd()), &stat); err == nil && stat.Uid == s.owner {
		err = share(file, s.group)
	}
	if err != nil || !isDir {
		return err
	}
	return s.folder(ctx, file)
}
