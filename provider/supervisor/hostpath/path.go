// Package hostpath keeps hostPath volumes inside the folders of VKUBELET_ALLOWED_HOST_PATHS.
package hostpath

import (
	"errors"
	"fmt"
	"io/fs"
	"os"
	"path/filepath"
	"strings"

	"golang.org/x/sys/unix"
	v1 "k8s.io/api/core/v1"
)

// Path is a path in one of the allowed folders. Pods can write there, so no symbolic link below
// that folder is followed: one pod's link could redirect the next pod, or a root agent, anywhere.
type Path struct {
	// allowed is the folder's real path, and below the rest: "." or a relative path.
	allowed, below string
	kind           v1.HostPathType
	// Created, if set, is given each file and folder that Ensure makes.
	Created func(*os.File) error
}

func (h Path) String() string { return filepath.Join(h.allowed, h.below) }

// Join returns a path inside this one, which may be of any type, and is made as a folder if missing.
func (h Path) Join(name string) Path {
	h.below = filepath.Join(h.below, name)
	h.kind = v1.HostPathUnset
	return h
}

// Ensure makes what is missing if the type says so, and then checks the type.
func (h Path) Ensure() error {
	mode, err := h.fileType()
	if h.kind == v1.HostPathUnset || err != nil && !errors.Is(err, fs.ErrNotExist) {
		return err
	}
	want, name := uint32(unix.S_IFDIR), "directory"
	switch h.kind {
	case v1.HostPathFile, v1.HostPathFileOrCreate:
		want, name = unix.S_IFREG, "file"
	case v1.HostPathSocket:
		want, name = unix.S_IFSOCK, "socket file"
	case v1.HostPathCharDev:
		want, name = unix.S_IFCHR, "character device"
	case v1.HostPathBlockDev:
		want, name = unix.S_IFBLK, "block device"
	}
	if mode != want {
		return fmt.Errorf("hostPath type check failed: %s is not a %s", h.String(), name)
	}
	return nil
}

// fileType walks down from descriptor to descriptor, so that a name swapped meanwhile leads nowhere else.
func (h Path) fileType() (uint32, error) {
	makeFolders := h.kind == v1.HostPathUnset || h.kind == v1.HostPathDirectoryOrCreate
	// The allowed folder is the first step, as it too may be missing.
	walked := filepath.Dir(h.allowed)
	if makeFolders {
		if err := os.MkdirAll(walked, 0o755); err != nil {
			return 0, err
		}
	}
	dir, err := os.OpenFile(walked, searchOnly|unix.O_DIRECTORY, 0)
	if err != nil {
		return 0, err
	}
	defer func() { dir.Close() }()
	for name := range strings.SplitSeq(filepath.Join(filepath.Base(h.allowed), h.below), "/") {
		if name == "" {
			continue // The root is allowed.
		}
		walked = filepath.Join(walked, name)
		last := walked == h.String()
		var stat unix.Stat_t
		err := unix.Fstatat(int(dir.Fd()), name, &stat, unix.AT_SYMLINK_NOFOLLOW)
		if errors.Is(err, fs.ErrNotExist) && (makeFolders || last && h.kind == v1.HostPathFileOrCreate) {
			if err = h.create(dir, name, makeFolders); err == nil || errors.Is(err, fs.ErrExist) {
				err = unix.Fstatat(int(dir.Fd()), name, &stat, unix.AT_SYMLINK_NOFOLLOW)
			}
		}
		switch mode := uint32(stat.Mode) & unix.S_IFMT; { //nolint:unconvert // It has 16 bits on macOS.
		case err != nil:
			return 0, fmt.Errorf("%s: %w", walked, err)
		case mode == unix.S_IFLNK:
			return 0, fmt.Errorf("%s is a symbolic link, and none is followed in a folder that pods can write to", walked)
		case last:
			return mode, nil
		}
		next, err := OpenAt(dir, name, searchOnly|unix.O_DIRECTORY)
		if err != nil {
			return 0, fmt.Errorf("%s: %w", walked, err)
		}
		dir.Close()
		dir = next
	}
	return unix.S_IFDIR, nil
}

// create makes a folder or an empty file, with the kubelet's mode.
func (h Path) create(dir *os.File, name string, folder bool) error {
	flags := unix.O_CREAT | unix.O_EXCL
	if folder {
		if err := unix.Mkdirat(int(dir.Fd()), name, 0o755); err != nil {
			return err
		}
		flags = unix.O_DIRECTORY
	}
	made, err := OpenAt(dir, name, flags)
	if err != nil {
		return err
	}
	defer made.Close()
	if h.Created == nil {
		return nil
	}
	return h.Created(made)
}

// OpenAt follows no link, and does not wait for a FIFO's writer.
func OpenAt(dir *os.File, name string, flags int) (*os.File, error) {
	fd, err := unix.Openat(int(dir.Fd()), name, flags|unix.O_NOFOLLOW|unix.O_NONBLOCK|unix.O_CLOEXEC, 0o644)
	if err != nil {
		return nil, err
	}
	return os.NewFile(uintptr(fd), name), nil
}
