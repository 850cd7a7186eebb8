package procio

import (
	"errors"
	"os"
	"path/filepath"

	"golang.org/x/sys/unix"
)

const (
	getTermios, setTermios = unix.TIOCGETA, unix.TIOCSETA
	descriptorDir          = "/dev/fd"
)

func shortAlias(dir string) (alias string, release func(), err error) {
	// The user's own temporary directory has a long path too.
	private, err := os.MkdirTemp("/tmp", "vkubelet")
	if err != nil {
		return "", nil, err
	}
	alias, release = filepath.Join(private, "keeper"), func() { _ = os.RemoveAll(private) }
	if err := os.Symlink(dir, alias); err != nil {
		release()
		return "", nil, err
	}
	return alias, release, nil
}

// openSlave is only needed for an OCI runtime, and macOS has none.
func openSlave(int) (*os.File, error) { return nil, errors.ErrUnsupported }
