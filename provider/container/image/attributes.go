//go:build linux

package image

import (
	"errors"
	"strings"

	"golang.org/x/sys/unix"
)

// CopyAttributes gives target the owner, mode, times and extended attributes of source. It follows no link.
func CopyAttributes(source, target string) error {
	var stat unix.Stat_t
	if err := unix.Lstat(source, &stat); err != nil {
		return err
	}
	// The owner comes first, since changing it drops setuid bits and capabilities.
	if err := unix.Lchown(target, int(stat.Uid), int(stat.Gid)); err != nil {
		return err
	}
	if stat.Mode&unix.S_IFMT != unix.S_IFLNK {
		if err := unix.Chmod(target, stat.Mode&^unix.S_IFMT); err != nil {
			return err
		}
	}
	if err := copyXattrs(source, target); err != nil && !errors.Is(err, unix.ENOTSUP) {
		return err
	}
	return unix.UtimesNanoAt(unix.AT_FDCWD, target, []unix.Timespec{stat.Atim, stat.Mtim}, unix.AT_SYMLINK_NOFOLLOW)
}

func copyXattrs(source, target string) error {
	names, err := readSized(func(buffer []byte) (int, error) { return unix.Llistxattr(source, buffer) })
	if err != nil {
		return err
	}
	for name := range strings.SplitSeq(string(names), "\x00") {
		if !imageMaySet(name) {
			continue
		}
		value, err := getXattr(source, name)
		if err == nil {
			err = unix.Lsetxattr(target, name, value, 0)
		}
		if err != nil && !errors.Is(err, unix.ENOTSUP) {
			return err
		}
	}
	return nil
}

// imageMaySet leaves out the xattrs that affect the host (overlayfs's, SELinux
// labels) and those of other systems.
func imageMaySet(xattr string) bool {
	switch space, rest, _ := strings.Cut(xattr, "."); space {
	case "user", "trusted":
		return !strings.HasPrefix(rest, "overlay.")
	case "security":
		return rest != "selinux"
	default:
		return strings.HasPrefix(xattr, "system.posix_acl_")
	}
}

func isOpaque(dir string) bool {
	value, err := getXattr(dir, opaqueXattr)
	return err == nil && string(value) == "y"
}

func getXattr(path, name string) ([]byte, error) {
	return readSized(func(buffer []byte) (int, error) { return unix.Lgetxattr(path, name, buffer) })
}

// readSized calls read twice: with no buffer to learn the size, and then to get the data.
func readSized(read func([]byte) (int, error)) ([]byte, error) {
	size, err := read(nil)
	if err != nil || size == 0 {
		return nil, err
	}
	buffer := make([]byte, size)
	if size, err = read(buffer); err != nil {
		return nil, err
	}
	return buffer[:size], nil
}
