package volume

import (
	"errors"
	"fmt"
	"io/fs"
	"os"
	"path"
	"strings"
	"syscall"

	"k8s.io/apimachinery/pkg/api/resource"
)

// Within reports whether a clean path is dir or lies in it.
func Within(path, dir string) bool {
	return path == dir || strings.HasPrefix(path, strings.TrimSuffix(dir, "/")+"/")
}

// MakeFolders makes the missing folders of a path with the mode, whatever the umask.
// They keep a setgid bit that they inherit.
func MakeFolders(root *os.Root, name string, mode fs.FileMode) error {
	if name == "." {
		return nil
	}
	if err := MakeFolders(root, path.Dir(name), mode); err != nil {
		return err
	}
	if err := root.Mkdir(name, mode.Perm()); errors.Is(err, fs.ErrExist) {
		return nil
	} else if err != nil {
		return err
	}
	// Through the descriptor, so that a name swapped meanwhile leads nowhere else.
	dir, err := root.OpenFile(name, os.O_RDONLY|syscall.O_DIRECTORY, 0)
	if err != nil {
		return err
	}
	defer dir.Close()
	info, err := dir.Stat()
	if err != nil {
		return err
	}
	return dir.Chmod(info.Mode()&fs.ModeSetgid | mode)
}

// ExplainFull adds its limits to an error that says that the tmpfs at dir is full,
// as a user would else look for a full disk. It returns other errors as they are.
func ExplainFull(dir string, err error) error {
	const tmpfsMagic = 0x01021994
	var system syscall.Statfs_t
	if !errors.Is(err, syscall.ENOSPC) || syscall.Statfs(dir, &system) != nil || system.Type != tmpfsMagic {
		return err
	}
	size := resource.NewQuantity(int64(system.Blocks*uint64(system.Bsize)), resource.BinarySI)
	return fmt.Errorf("the pod's Secrets, projected files and variables do not fit in its tmpfs of %s and %d files: %w", size, system.Files, err)
}
