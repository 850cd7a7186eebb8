package unixsocket

import (
	"os"
	"path/filepath"

	"golang.org/x/sys/unix"
)

func shortAlias(dir string) (alias string, release func(), err error) {
	// The user's own temporary directory has a long path too.
	private, err := os.MkdirTemp("/tmp", "vkubelet")
	if err != nil {
		return "", nil, err
	}
	alias, release = filepath.Join(private, "dir"), func() { _ = os.RemoveAll(private) }
	if err := os.Symlink(dir, alias); err != nil {
		release()
		return "", nil, err
	}
	return alias, release, nil
}

func peerUser(fd int) (int, error) {
	peer, err := unix.GetsockoptXucred(fd, unix.SOL_LOCAL, unix.LOCAL_PEERCRED)
	if err != nil {
		return 0, err
	}
	return int(peer.Uid), nil
}
