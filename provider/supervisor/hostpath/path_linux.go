package hostpath

import (
	"errors"
	"fmt"
	"os"

	"golang.org/x/sys/unix"
)

// searchOnly opens a folder that the agent may pass through, but perhaps not list.
const searchOnly = unix.O_PATH

// Open returns an O_PATH descriptor of what Ensure has found, unless a link has taken the place of any part of it since.
func (h Path) Open() (*os.File, error) {
	if err := h.Ensure(); err != nil {
		return nil, err
	}
	// Without O_DIRECTORY, a folder that an automounter has yet to mount would stay empty.
	file, err := os.OpenFile(h.String(), unix.O_PATH|unix.O_DIRECTORY, 0)
	if errors.Is(err, unix.ENOTDIR) {
		file, err = os.OpenFile(h.String(), unix.O_PATH, 0)
	}
	if err != nil {
		return nil, err
	}
	if opened, err := os.Readlink(fmt.Sprintf("/proc/self/fd/%d", file.Fd())); opened != h.String() {
		return nil, errors.Join(fmt.Errorf("%s was replaced while it was being opened", h), err, file.Close())
	}
	return file, nil
}
