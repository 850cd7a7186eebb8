package process

import (
	"errors"
	"fmt"
	"io/fs"
	"os"
	"path/filepath"
	"slices"
	"strings"
	"time"

	"golang.org/x/sys/unix"
	v1 "k8s.io/api/core/v1"
	"k8s.io/utils/ptr"

	"github.com/vkubelet/vkubelet/provider/supervisor/volume"
)

// hostPath is a path in one of the allowed folders. Pods can write there, so no symbolic link below
// that folder is followed: one pod's link could redirect the next pod, or a root agent, anywhere.
type hostPath struct {
	// allowed is the folder's real path, and below the rest: "." or a relative path.
	allowed, below string
	kind           v1.HostPathType
	// group is the one that shares what is made here, or zero if all pods have one user.
	group uint32
}

func (h hostPath) path() string { return filepath.Join(h.allowed, h.below) }

// join returns a path inside this one, which may be of any type, and is made as a folder if missing.
func (h hostPath) join(name string) hostPath {
	h.below = filepath.Join(h.below, name)
	h.kind = v1.HostPathUnset
	return h
}

// findHostPath does not touch the path. Any error but errUnresolved is a reason to refuse the pod.
func (r *hostRuntime) findHostPath(spec *v1.HostPathVolumeSource) (hostPath, error) {
	if slices.Contains(strings.Split(spec.Path, "/"), "..") {
		return hostPath{}, errors.New("must not contain '..'")
	}
	asked := filepath.Join("/", spec.Path)
	folders, err := r.allowed.list()
	if err != nil {
		return hostPath{}, err
	}
	var found hostPath
	for _, folder := range folders {
		for _, spelling := range []string{folder.configured, folder.resolved} {
			if below, _ := filepath.Rel(spelling, asked); volume.Within(asked, spelling) {
				found = hostPath{allowed: folder.resolved, below: below, kind: ptr.Deref(spec.Type, v1.HostPathUnset)}
			}
		}
	}
	if found.allowed == "" {
		return hostPath{}, fmt.Errorf("%s is in none of the folders of this node's VKUBELET_ALLOWED_HOST_PATHS", asked)
	}
	if slices.ContainsFunc(r.ownFolders(), func(own string) bool { return volume.Within(found.path(), own) || volume.Within(own, found.path()) }) {
		return hostPath{}, fmt.Errorf("%s overlaps with the agent's own folders, which VKUBELET_ALLOWED_HOST_PATHS cannot open", asked)
	}
	if r.users != nil {
		found.group = r.users.cacheGroup()
	}
	return found, nil
}

func (r *hostRuntime) prepareHostPath(pod *v1.Pod, spec *v1.Volume) error {
	place, err := r.findHostPath(spec.HostPath)
	if err != nil {
		return err
	}
	if err := place.ensure(); err != nil || r.users == nil {
		return err
	}
	return r.recordCache(pod, spec.Name, place.path())
}

// ensure makes what is missing if the type says so, and then checks the type.
func (h hostPath) ensure() error {
	mode, err := h.fileType()
	if h.kind == v1.HostPathUnset || ignore(fs.ErrNotExist, err) != nil {
		return err
	}
	want, name := uint32(unix.S_IFDIR), "directory"
	switch h.kind {
	case v1.HostPathFile, v1.HostPathFileOrCreate:
		want, name = unix.S_IFREG, "file"
	case v1.HostPathSocket:
		want, name = unix.S_IFSOCK, "socket file"
	case v1.HostPathCharDev:
		want, name = unix.S_IFCHR, "character device"
	case v1.HostPathBlockDev:
		want, name = unix.S_IFBLK, "block device"
	}
	if mode != want {
		return fmt.Errorf("hostPath type check failed: %s is not a %s", h.path(), name)
	}
	return nil
}

// fileType walks down from descriptor to descriptor, so that a name swapped meanwhile leads nowhere else.
func (h hostPath) fileType() (uint32, error) {
	makeFolders := h.kind == v1.HostPathUnset || h.kind == v1.HostPathDirectoryOrCreate
	// The allowed folder is the first step, as it too may be missing.
	walked := filepath.Dir(h.allowed)
	if makeFolders {
		if err := os.MkdirAll(walked, 0o755); err != nil {
			return 0, err
		}
	}
	dir, err := os.OpenFile(walked, searchOnly|unix.O_DIRECTORY, 0)
	if err != nil {
		return 0, err
	}
	defer func() { dir.Close() }()
	for name := range strings.SplitSeq(filepath.Join(filepath.Base(h.allowed), h.below), "/") {
		if name == "" {
			continue // The root is allowed.
		}
		walked = filepath.Join(walked, name)
		last := walked == h.path()
		var stat unix.Stat_t
		err := unix.Fstatat(int(dir.Fd()), name, &stat, unix.AT_SYMLINK_NOFOLLOW)
		if errors.Is(err, fs.ErrNotExist) && (makeFolders || last && h.kind == v1.HostPathFileOrCreate) {
			if err = ignore(fs.ErrExist, h.create(dir, name, makeFolders)); err == nil {
				err = unix.Fstatat(int(dir.Fd()), name, &stat, unix.AT_SYMLINK_NOFOLLOW)
			}
		}
		switch mode := uint32(stat.Mode) & unix.S_IFMT; { //nolint:unconvert // It has 16 bits on macOS.
		case err != nil:
			return 0, fmt.Errorf("%s: %w", walked, err)
		case mode == unix.S_IFLNK:
			return 0, fmt.Errorf("%s is a symbolic link, and none is followed in a folder that pods can write to", walked)
		case last:
			return mode, nil
		}
		next, err := openAt(dir, name, searchOnly|unix.O_DIRECTORY)
		if err != nil {
			return 0, fmt.Errorf("%s: %w", walked, err)
		}
		dir.Close()
		dir = next
	}
	return unix.S_IFDIR, nil
}

// create makes a folder or an empty file, with the kubelet's mode unless a group is to share it.
func (h hostPath) create(dir *os.File, name string, folder bool) error {
	flags := unix.O_CREAT | unix.O_EXCL
	if folder {
		if err := unix.Mkdirat(int(dir.Fd()), name, 0o755); err != nil {
			return err
		}
		flags = unix.O_DIRECTORY
	}
	made, err := openAt(dir, name, flags)
	if err != nil {
		return err
	}
	defer made.Close()
	if h.group == 0 {
		return nil
	}
	return share(made, h.group)
}

// openAt follows no link, and does not wait for a FIFO's writer.
func openAt(dir *os.File, name string, flags int) (*os.File, error) {
	fd, err := unix.Openat(int(dir.Fd()), name, flags|unix.O_NOFOLLOW|unix.O_NONBLOCK|unix.O_CLOEXEC, 0o644)
	if err != nil {
		return nil, err
	}
	return os.NewFile(uintptr(fd), name), nil
}

const (
	// resolveTimeout is how long after the agent's start a caller waits for the allowed folders.
	resolveTimeout = 2 * time.Second
	// maxLinks is the most that Linux follows in one path.
	maxLinks = 40
)

var errUnresolved = errors.New("the file system of a folder in VKUBELET_ALLOWED_HOST_PATHS does not answer")

// allowedFolder is one in which a hostPath may lie. A pod may spell it either way.
type allowedFolder struct{ configured, resolved string }

// allowedFolders are resolved once, and in the background. So a file server that hangs
// holds up neither the agent's start nor the admission of pods.
type allowedFolders struct {
	deadline time.Time
	done     chan struct{}
	folders  []allowedFolder
}

func resolveAllowed(paths []string) *allowedFolders {
	a := &allowedFolders{deadline: time.Now().Add(resolveTimeout), done: make(chan struct{})}
	go func() {
		defer close(a.done)
		resolved := make([]string, len(paths))
		for i, path := range paths {
			resolved[i] = realPath(path)
		}
		for i, path := range paths {
			// Of two folders, the outer one counts, as a pod may replace the inner one by a link.
			if !leadsThrough(path, resolved, maxLinks) {
				a.folders = append(a.folders, allowedFolder{filepath.Clean(path), resolved[i]})
			}
		}
	}()
	return a
}

func (a *allowedFolders) list() ([]allowedFolder, error) {
	select {
	case <-a.done:
	case <-time.After(time.Until(a.deadline)):
	}
	select {
	case <-a.done:
		return a.folders, nil
	default:
		return nil, errUnresolved
	}
}

// leadsThrough reports whether the way to a path passes through one of these real folders.
// It follows so many links at most, as they may form a loop.
func leadsThrough(path string, folders []string, links int) bool {
	for path = filepath.Clean(path); path != "/"; path = filepath.Dir(path) {
		above := realPath(filepath.Dir(path))
		if slices.Contains(folders, above) {
			return true
		}
		target, err := os.Readlink(path)
		if !filepath.IsAbs(target) {
			target = filepath.Join(above, target)
		}
		if err == nil && links > 0 && leadsThrough(target, folders, links-1) {
			return true
		}
	}
	return false
}

// realPath resolves the links in as much of an absolute path as exists.
func realPath(path string) string {
	path = filepath.Clean(path)
	if resolved, err := filepath.EvalSymlinks(path); err == nil {
		return resolved
	}
	return filepath.Join(realPath(filepath.Dir(path)), filepath.Base(path))
}
