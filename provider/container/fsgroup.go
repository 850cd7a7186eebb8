//go:build linux

package container

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"io/fs"
	"os"
	"path/filepath"
	"syscall"

	"golang.org/x/sys/unix"
	v1 "k8s.io/api/core/v1"
	"k8s.io/utils/ptr"

	"github.com/vkubelet/vkubelet/provider/supervisor"
	"github.com/vkubelet/vkubelet/provider/supervisor/mount"
)

// applyFSGroup gives the files of a volume the fsGroup that the pod has.
func (r *ociRuntime) applyFSGroup(ctx context.Context, pod *v1.Pod, volume, dir string, progress func()) error {
	security := supervisor.PodSecurity(pod)
	onMismatch := ptr.Deref(security.FSGroupChangePolicy, v1.FSGroupChangeAlways) == v1.FSGroupChangeOnRootMismatch
	change := fsGroupChange{gid: int(*security.FSGroup), progress: progress}
	err := change.apply(ctx, dir, onMismatch)
	if change.firstError != nil {
		r.host.Log.Warn("some files of a volume do not take the pod's fsGroup", "volume", volume, "error", change.firstError)
	}
	return err
}

const groupDir = fs.ModeSetgid | 0o770

// fsGroupChange applies fsGroup to a volume.
type fsGroupChange struct {
	gid      int
	progress func()
	// firstError is the error of the first file that could not be changed. As under the kubelet, it does
	// not block the pod: a file system such as exFAT has no owners, and a snapshot may be read-only.
	firstError error
}

// apply changes the volume's root last, so that OnRootMismatch never skips a half-done change.
func (c *fsGroupChange) apply(ctx context.Context, dir string, onRootMismatch bool) error {
	info, err := os.Stat(dir)
	if err != nil {
		return err
	}
	if onRootMismatch && info.Sys().(*syscall.Stat_t).Gid == uint32(c.gid) && info.Mode()&groupDir == groupDir {
		return nil
	}
	root, err := os.OpenRoot(dir)
	if err != nil {
		return err
	}
	defer root.Close()
	if err := c.tree(ctx, root, "."); err != nil {
		return fmt.Errorf("applying fsGroup: %w", err)
	}
	return nil
}

// tree changes each file through a descriptor that follows no link, as something
// else may be using the volume. It is not fs.WalkDir, which refuses names that are not UTF-8.
func (c *fsGroupChange) tree(ctx context.Context, root *os.Root, name string) error {
	if err := ctx.Err(); err != nil {
		return err
	}
	c.progress()
	file, err := root.OpenFile(name, unix.O_PATH, 0)
	if err != nil {
		return err
	}
	defer file.Close()
	info, err := file.Stat()
	if err != nil {
		return err
	}
	self, mode := mount.DescriptorPath(file.Fd()), info.Mode()|0o660
	if info.IsDir() {
		mode |= groupDir
		entries, err := os.ReadDir(self)
		if err != nil {
			return err
		}
		for _, entry := range entries {
			if err := c.tree(ctx, root, filepath.Join(name, entry.Name())); err != nil && !errors.Is(err, fs.ErrNotExist) {
				return err
			}
		}
	}
	if err := ctx.Err(); err != nil {
		return err
	}
	err = unix.Fchownat(int(file.Fd()), "", -1, c.gid, unix.AT_EMPTY_PATH)
	if mode.Type() != fs.ModeSymlink {
		err = cmp.Or(err, os.Chmod(self, mode))
	}
	if err != nil && c.firstError == nil {
		c.firstError = fmt.Errorf("%s: %w", name, err)
	}
	return nil
}
