//go:build linux

package csi

import (
	"context"
	"errors"
	"fmt"
	"io/fs"
	"net"
	"os"
	"path/filepath"
	"strings"

	"github.com/moby/sys/mountinfo"
	"golang.org/x/sys/unix"

	"github.com/vkubelet/vkubelet/provider/supervisor/mount"
	"github.com/vkubelet/vkubelet/provider/unixsocket"
)

// checkArrived keeps a pod from writing to the node's own disk in place of its volume. A driver need not
// mount anything, so a plain folder is refused only if the driver has a mount there that the node lacks.
func (m *Manager) checkArrived(ctx context.Context, c *client, driver, path string) error {
	mounted, err := mountinfo.Mounted(path)
	if errors.Is(err, fs.ErrNotExist) || err == nil && !mounted && serverHasMount(ctx, c.endpoint, path) {
		return fmt.Errorf("driver %s has published the volume, but the node cannot see it: "+
			"the driver's pod must mount %s at that path, with mountPropagation: Bidirectional", driver, m.opts.Dir.Path("pods"))
	}
	return err
}

// serverHasMount looks in the mount table of the process that listens on a socket. It is false if that cannot be read.
func serverHasMount(ctx context.Context, socket, path string) bool {
	dir, name := filepath.Split(strings.TrimPrefix(socket, "unix://"))
	conn, err := unixsocket.Dial(ctx, dir, name)
	if err != nil {
		return false
	}
	defer conn.Close()
	raw, err := conn.(*net.UnixConn).SyscallConn()
	if err != nil {
		return false
	}
	var server *unix.Ucred
	if raw.Control(func(fd uintptr) { server, err = unix.GetsockoptUcred(int(fd), unix.SOL_SOCKET, unix.SO_PEERCRED) }) != nil || err != nil {
		return false
	}
	table, err := os.Open(fmt.Sprintf("/proc/%d/mountinfo", server.Pid))
	if err != nil {
		return false
	}
	defer table.Close()
	mounts, _ := mountinfo.GetMountsFromReader(table, mountinfo.SingleEntryFilter(path))
	return len(mounts) > 0
}

// isStillStaged is false unless the node sees a live mount. A driver's restart can end that, and the next
// pod would be given the empty folder below it. Staging is idempotent, so a needless doubt costs one call.
func (m *Manager) isStillStaged(ctx context.Context, path string) bool {
	return m.opts.Calls.Run(ctx, path, mount.VolumeTimeout, func(context.Context, func()) error {
		// Unlike a look-up, this is not answered from a cache once a FUSE server has died.
		if err := unix.Statfs(path, new(unix.Statfs_t)); err != nil {
			return err
		}
		if mounted, err := mountinfo.Mounted(path); err != nil || mounted {
			return err
		}
		return fs.ErrNotExist
	}) == nil
}
