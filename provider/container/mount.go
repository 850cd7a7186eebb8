//go:build linux

package container

import (
	"context"
	"errors"
	"fmt"
	"io"
	"io/fs"
	"os"
	"path/filepath"
	"strings"
	"sync"
	"time"

	"github.com/moby/sys/mountinfo"
	"golang.org/x/sys/unix"
)

// ensureTmpfs mounts a tmpfs unless dir is one. It stays out of swap where the kernel
// can do that, as it may hold Secrets.
func ensureTmpfs(dir string, flags uintptr, options string) error {
	if err := os.MkdirAll(dir, 0o700); err != nil || isTmpfsRoot(dir) {
		return err
	}
	if hasNoSwap() {
		options = strings.TrimPrefix(options+",noswap", ",")
	}
	if err := unix.Mount("tmpfs", dir, "tmpfs", flags, options); err != nil {
		return fmt.Errorf("mounting a tmpfs at %s: %w", dir, err)
	}
	return nil
}

// isTmpfsRoot avoids reading the mount table, which grows with every container.
func isTmpfsRoot(dir string) bool {
	var own, parent unix.Stat_t
	var system unix.Statfs_t
	return unix.Stat(dir, &own) == nil && unix.Stat(filepath.Dir(dir), &parent) == nil && own.Dev != parent.Dev &&
		unix.Statfs(dir, &system) == nil && system.Type == unix.TMPFS_MAGIC
}

// hasNoSwap reports whether tmpfs has the noswap option. It mounts nothing, as the kernel logs each refused mount.
func hasNoSwap() bool {
	fd, err := unix.Fsopen("tmpfs", unix.FSOPEN_CLOEXEC)
	if err != nil {
		return false
	}
	defer unix.Close(fd)
	return unix.FsconfigSetFlag(fd, "noswap") == nil
}

// removeMounted deletes folders, and unmounts whatever is mounted in them. It never
// reaches through a mount into the host's files.
func removeMounted(dirs ...string) error {
	for _, dir := range dirs {
		parent, err := os.Open(filepath.Dir(dir))
		if errors.Is(err, fs.ErrNotExist) {
			continue
		} else if err != nil {
			return err
		}
		if err := errors.Join(prefixErrorPath(parent.Name(), removeEntry(parent, filepath.Base(dir))), parent.Close()); err != nil {
			return err
		}
	}
	return nil
}

// Mounts can be stacked, and a container with shared propagation can add more.
const maxStackedMounts = 32

// removeEntry descends into a folder only after ENOTEMPTY. A mount point gives EBUSY instead,
// so it is never entered, and the mount table, which grows with every pod, need not be read.
// An error's path is relative to parent, as full paths would fill memory in a very deep tree.
func removeEntry(parent *os.File, name string) error {
	fd := int(parent.Fd())
	var err error
	for range maxStackedMounts {
		if err = unix.Unlinkat(fd, name, 0); errors.Is(err, unix.EISDIR) {
			err = unix.Unlinkat(fd, name, unix.AT_REMOVEDIR)
		}
		switch {
		case err == nil, errors.Is(err, unix.ENOENT):
			return nil
		case errors.Is(err, unix.EBUSY):
			if err := unmount(descriptorPath(parent.Fd()) + "/" + name); err != nil {
				return &fs.PathError{Op: "unmount", Path: name, Err: err}
			}
		case errors.Is(err, unix.ENOTEMPTY), errors.Is(err, unix.EEXIST):
			if err := emptyFolder(fd, name); err != nil {
				return err
			}
		case !errors.Is(err, unix.EINTR):
			return &fs.PathError{Op: "remove", Path: name, Err: err}
		}
	}
	return &fs.PathError{Op: "remove", Path: name, Err: err}
}

func emptyFolder(parent int, name string) error {
	fd, err := unix.Openat(parent, name, unix.O_RDONLY|unix.O_DIRECTORY|unix.O_NOFOLLOW|unix.O_CLOEXEC, 0)
	if err != nil {
		return &fs.PathError{Op: "open", Path: name, Err: err}
	}
	dir := os.NewFile(uintptr(fd), name)
	defer dir.Close()
	// In batches, as a pod may have left millions of files. Deleting can make a
	// listing skip entries, so each batch is read from the start.
	const batch = 1024
	for {
		names, err := dir.Readdirnames(batch)
		if err != nil && !errors.Is(err, io.EOF) {
			return err
		}
		for _, entry := range names {
			if err := removeEntry(dir, entry); err != nil {
				return prefixErrorPath(name, err)
			}
		}
		if len(names) < batch {
			return nil
		}
		if _, err := dir.Seek(0, io.SeekStart); err != nil {
			return err
		}
	}
}

// prefixErrorPath puts a folder in front of an error's path.
func prefixErrorPath(folder string, err error) error {
	if failure, ok := errors.AsType[*fs.PathError](err); ok {
		failure.Path = folder + "/" + failure.Path
	}
	return err
}

// unmount first makes the mount a slave. Otherwise unmounting a bind of a host's
// folder would propagate, and remove the host's own mounts below that folder.
func unmount(path string) error {
	fd, err := unix.Open(path, unix.O_PATH|unix.O_NOFOLLOW|unix.O_CLOEXEC, 0)
	if err != nil {
		return err
	}
	err = unix.Mount("", descriptorPath(uintptr(fd)), "", unix.MS_REC|unix.MS_SLAVE, "")
	if err := errors.Join(err, unix.Close(fd)); err != nil {
		return err
	}
	return unix.Unmount(path, unix.MNT_DETACH|unix.UMOUNT_NOFOLLOW)
}

// descriptorPath names exactly the file that is open, whatever has happened to its path since.
func descriptorPath(fd uintptr) string { return fmt.Sprintf("/proc/self/fd/%d", fd) }

// mountTable holds the topmost mount at each mount point.
type mountTable map[string]*mountinfo.Info

// readMountTable touches none of the file systems that it lists.
func readMountTable() (mountTable, error) {
	mounts, err := mountinfo.GetMounts(nil)
	table := make(mountTable, len(mounts))
	for _, mount := range mounts {
		table[mount.Mountpoint] = mount
	}
	return table, err
}

// mountOf returns the mount that contains a path. It follows no link.
func (t mountTable) mountOf(path string) *mountinfo.Info {
	for path = filepath.Join("/", path); t[path] == nil; path = filepath.Dir(path) {
		if path == "/" {
			return &mountinfo.Info{Mountpoint: path}
		}
	}
	return t[path]
}

// checkShared makes sure that mounts can propagate through the host's path as asked.
func (t mountTable) checkShared(path string, slaveWillDo bool) error {
	holder := t.mountOf(path)
	if strings.Contains(holder.Optional, "shared:") || slaveWillDo && strings.Contains(holder.Optional, "master:") {
		return nil
	}
	return fmt.Errorf("mountPropagation needs %s on a shared mount: run `mount --make-rshared %s` on the host", path, holder.Mountpoint)
}

const (
	// volumeTimeout is short, as a timeout costs only an event: the retry waits for the same call.
	volumeTimeout = 10 * time.Second
	// removalTimeout leaves time to delete a large emptyDir.
	removalTimeout = 2 * time.Minute
)

// mountCalls runs the calls that a hung file system, such as NFS or FUSE, can block
// for ever. A path has one call at a time, so retries and other pods add no blocked threads.
type mountCalls struct {
	mu      sync.Mutex
	pending map[string]*mountCall
}

type mountCall struct {
	done chan struct{}
	// mountID is the mount that held the path when the call was first overdue.
	mountID int
}

// mountWork may be unblocked long after run has returned, so it must check ctx before each change.
// Calling progress restarts the timeout.
type mountWork func(ctx context.Context, progress func()) error

// run returns when the work does, when ctx ends, or after a timeout without progress.
// What the work assigns may be read only if run returns nil.
func (m *mountCalls) run(ctx context.Context, path string, timeout time.Duration, work mountWork) error {
	ctx, cancel := context.WithCancel(ctx)
	defer cancel()
	deadline := time.NewTimer(timeout)
	defer deadline.Stop()
	for ctx.Err() == nil {
		call, own := m.claim(path)
		var err error
		if own {
			go func() {
				defer close(call.done)
				defer m.forget(path, call)
				err = work(ctx, func() { deadline.Reset(timeout) })
			}()
		}
		select {
		case <-call.done:
			if own {
				return err
			}
			deadline.Reset(timeout)
		case <-deadline.C:
			m.forgetIfRemounted(path, call)
			if !own {
				return fmt.Errorf("an earlier call on %s has not returned: its file system is hung or busy", path)
			}
			return fmt.Errorf("%s has not answered for %s: its file system is hung or busy", path, timeout)
		case <-ctx.Done():
		}
	}
	return ctx.Err()
}

// claim returns the path's call, and whether it is a new one for the caller to make.
func (m *mountCalls) claim(path string) (*mountCall, bool) {
	m.mu.Lock()
	defer m.mu.Unlock()
	if call := m.pending[path]; call != nil {
		return call, false
	}
	if m.pending == nil {
		m.pending = map[string]*mountCall{}
	}
	call := &mountCall{done: make(chan struct{})}
	m.pending[path] = call
	return call, true
}

func (m *mountCalls) forget(path string, call *mountCall) {
	m.mu.Lock()
	defer m.mu.Unlock()
	if m.pending[path] == call {
		delete(m.pending, path)
	}
}

// forgetIfRemounted frees the path once the operator has detached the hung mount,
// which does not wake the calls that wait on it.
func (m *mountCalls) forgetIfRemounted(path string, call *mountCall) {
	table, err := readMountTable()
	if err != nil {
		return
	}
	id := table.mountOf(path).ID
	m.mu.Lock()
	if call.mountID == 0 {
		call.mountID = id
	}
	remounted := call.mountID != id
	m.mu.Unlock()
	if remounted {
		m.forget(path, call)
	}
}
