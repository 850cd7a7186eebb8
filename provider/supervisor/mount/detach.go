//go:build linux

package mount

import (
	"errors"
	"io/fs"

	"golang.org/x/sys/unix"
)

// Detach unmounts whatever is mounted at a path, and removes the folder if it is empty. It deletes no file.
func Detach(path string) error {
	for range maxStackedMounts {
		if !errors.Is(unix.Rmdir(path), unix.EBUSY) {
			return nil
		}
		if err := unmount(path); err != nil {
			return &fs.PathError{Op: "unmount", Path: path, Err: err}
		}
	}
	return &fs.PathError{Op: "unmount", Path: path, Err: unix.EBUSY}
}
