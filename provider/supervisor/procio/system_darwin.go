package procio

import (
	"errors"
	"os"

	"golang.org/x/sys/unix"
)

const (
	getTermios, setTermios = unix.TIOCGETA, unix.TIOCSETA
	descriptorDir          = "/dev/fd"
)

// openSlave is only needed for an OCI runtime, and macOS has none.
func openSlave(int) (*os.File, error) { return nil, errors.ErrUnsupported }
