package statedir

import (
	"errors"
	"fmt"
	"io/fs"
	"os"
	"path/filepath"
	"slices"

	"github.com/moby/sys/mountinfo"
)

// OpenExisting is Open for whichever tenant the directory has. If it is absent
// or empty, nothing is made and the error is fs.ErrNotExist.
func OpenExisting(path string) (*Dir, error) {
	format, err := readFormat(path)
	if err == nil && format == unformatted {
		err = fs.ErrNotExist
	}
	if err != nil {
		return nil, fmt.Errorf("state directory %s: %w", path, err)
	}
	return Open(path, Tenant{})
}

// Tenant returns the one that Bind recorded; it is zero if none has been.
func (d *Dir) Tenant() Tenant { return d.identity.Tenant }

// Erase empties the directory, unless something is mounted in it. What marks the
// directory as vkubelet's goes last, so that an interrupted Erase can be repeated.
func (d *Dir) Erase() error {
	if err := d.erase(); err != nil {
		return fmt.Errorf("cannot empty the state directory %s: %w", d.path, err)
	}
	return nil
}

func (d *Dir) erase() error {
	path, err := filepath.EvalSymlinks(d.path)
	if err != nil {
		return err
	}
	mounts, err := mountinfo.GetMounts(mountinfo.PrefixFilter(path))
	if err != nil {
		return err
	}
	for _, mount := range mounts {
		if mount.Mountpoint != path {
			return fmt.Errorf("%s is a mount point: unmount it, and try again", mount.Mountpoint)
		}
	}
	entries, err := os.ReadDir(path)
	if err != nil {
		return err
	}
	marks := []string{identityFile, formatFile, lockFile}
	for _, entry := range entries {
		if name := entry.Name(); name != "lost+found" && !slices.Contains(marks, name) {
			if err := os.RemoveAll(filepath.Join(path, name)); err != nil {
				return err
			}
		}
	}
	for _, name := range marks {
		if err := os.Remove(filepath.Join(path, name)); err != nil && !errors.Is(err, fs.ErrNotExist) {
			return err
		}
	}
	return nil
}
