// Package statedir guards the folder in which an agent and its provider keep
// what must outlast a restart. Only Erase deletes anything.
package statedir

import (
	"errors"
	"fmt"
	"io/fs"
	"os"
	"path/filepath"
	"syscall"

	"github.com/gofrs/flock"
	"github.com/google/renameio/v2"
)

const (
	lockFile     = "lock"
	formatFile   = "format"
	identityFile = "agent.json"

	privateMode fs.FileMode = 0o700
	// traverseBits let pods that run as other users reach folders of their own.
	traverseBits fs.FileMode = 0o011
)

// ErrInUse says that another process has locked the directory.
var ErrInUse = errors.New("it is in use by another vkubelet agent; stop that one, or give this one its own VKUBELET_STATE_DIR")

// Dir is a state directory that this process has locked.
type Dir struct {
	path     string
	lock     *flock.Flock
	format   int
	identity identity
	tenant   Tenant
}

// Open creates or checks the directory, and locks it until Close. A directory
// that is refused keeps its content and its mode.
func Open(path string, tenant Tenant) (*Dir, error) {
	d := &Dir{path: path, tenant: tenant, lock: flock.New(filepath.Join(path, lockFile), flock.SetPermissions(0o600))}
	if err := d.open(); err != nil {
		return nil, errors.Join(fmt.Errorf("state directory %s: %w", path, err), d.Close())
	}
	return d, nil
}

func (d *Dir) open() error {
	mode, err := ensureOwned(d.path)
	if err != nil {
		return err
	}
	// Checked before locking, so that no lock file is left in a folder that is not ours.
	if _, err := readFormat(d.path); err != nil {
		return err
	}
	if locked, err := d.lock.TryLock(); err != nil {
		return fmt.Errorf("cannot lock it: %w", err)
	} else if !locked {
		return ErrInUse
	}
	if d.format, err = readFormat(d.path); err != nil {
		return err
	}
	if err := d.readIdentity(); err != nil {
		return err
	}

	if private := privateMode | mode&traverseBits; mode != private {
		if err := os.Chmod(d.path, private); err != nil {
			return err
		}
	}
	if d.format == unformatted {
		if err := d.writeFormat(currentFormat); err != nil {
			return err
		}
	}
	return d.ensureID()
}

// Path returns the directory's path.
func (d *Dir) Path() string { return d.path }

// Close releases the lock.
func (d *Dir) Close() error { return d.lock.Close() }

// ensureOwned creates the directory if need be, and returns its permissions.
func ensureOwned(path string) (fs.FileMode, error) {
	if err := os.MkdirAll(filepath.Dir(path), 0o755); err != nil {
		return 0, err
	}
	if err := os.Mkdir(path, privateMode); err != nil && !errors.Is(err, fs.ErrExist) {
		return 0, err
	}
	info, err := os.Stat(path)
	if err != nil {
		return 0, err
	}
	if !info.IsDir() {
		return 0, errors.New("it is not a directory")
	}
	if stat, ok := info.Sys().(*syscall.Stat_t); ok && int(stat.Uid) != os.Geteuid() {
		return 0, fmt.Errorf("it is owned by user %d and the agent runs as user %d; run the agent as the owner, or choose another VKUBELET_STATE_DIR",
			stat.Uid, os.Geteuid())
	}
	return info.Mode().Perm(), nil
}

func (d *Dir) write(name string, data []byte) error {
	return renameio.WriteFile(filepath.Join(d.path, name), data, 0o600, renameio.WithTempDir(d.path))
}
