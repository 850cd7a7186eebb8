//go:build linux

package apptainer

import (
	"errors"
	"io/fs"
	"os"
	"path/filepath"

	"golang.org/x/sys/unix"
)

func mountAt(source, target, fsType string, flags uintptr) error {
	if err := unix.Mount(source, target, fsType, flags, ""); err != nil {
		return &fs.PathError{Op: "mount", Path: target, Err: err}
	}
	return nil
}

// bind makes the target, if need be, and shows the source there.
func bind(source, target string, readOnly bool) error {
	if err := makeMountPoint(source, target); err != nil {
		return err
	}
	if err := mountAt(source, target, "", unix.MS_BIND|unix.MS_REC); err != nil || !readOnly {
		return err
	}
	return remountReadOnly(target)
}

// makeMountPoint makes a folder or a file, as the source is, unless the target exists.
func makeMountPoint(source, target string) error {
	info, err := os.Stat(source)
	if err != nil {
		return err
	}
	if _, err := os.Stat(target); !errors.Is(err, fs.ErrNotExist) {
		return err
	}
	if info.IsDir() {
		return os.MkdirAll(target, 0o755)
	}
	if err := os.MkdirAll(filepath.Dir(target), 0o755); err != nil {
		return err
	}
	return os.WriteFile(target, nil, 0o644)
}

// remountReadOnly repeats the mount's other flags, which a user namespace may not clear.
func remountReadOnly(target string) error {
	var stat unix.Statfs_t
	if err := unix.Statfs(target, &stat); err != nil {
		return &fs.PathError{Op: "statfs", Path: target, Err: err}
	}
	// These have the same values for statfs as for mount.
	kept := uintptr(stat.Flags) & (unix.MS_NOSUID | unix.MS_NODEV | unix.MS_NOEXEC)
	return mountAt("", target, "", unix.MS_REMOUNT|unix.MS_BIND|unix.MS_RDONLY|kept)
}

// openReadOnly opens a file through a mount that exists only for that, at an unused path.
func openReadOnly(file, unused string) (*os.File, error) {
	defer os.Remove(unused)
	defer func() { _ = unix.Unmount(unused, unix.MNT_DETACH) }()
	if err := bind(file, unused, true); err != nil {
		return nil, err
	}
	return os.Open(unused)
}
