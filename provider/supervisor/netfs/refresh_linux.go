package netfs

import (
	"os"

	"golang.org/x/sys/unix"
)

// Refresh has the server asked for a file's size, or whether a folder's names have changed. NFS
// does that when the file is opened, but not with nocto, and FUSE never does.
func Refresh(file *os.File) {
	if raw, err := file.SyscallConn(); err == nil {
		// If this fails, changes show when the cache runs out.
		_ = raw.Control(func(fd uintptr) {
			_ = unix.Statx(int(fd), "", unix.AT_EMPTY_PATH|unix.AT_STATX_FORCE_SYNC, unix.STATX_BASIC_STATS, new(unix.Statx_t))
		})
	}
}
