// Package statedir guards the folder in which an agent and its provider keep
// what must outlast a restart. Only Erase deletes anything.
package statedir

import (
	"crypto/rand"
	"encoding/json"
	"errors"
	"fmt"
	"io/fs"
	"os"
	"path/filepath"
	"strconv"
	"strings"
	"syscall"

	"github.com/gofrs/flock"
	"github.com/google/renameio/v2"

	"github.com/vkubelet/vkubelet/provider"
)

const (
	lockFile     = "lock"
	formatFile   = "format"
	identityFile = "agent.json"

	privateMode fs.FileMode = 0o700
	// traverseBits let pods that run as other users reach folders of their own.
	traverseBits fs.FileMode = 0o011

	chooseAnother provider.Fix = "choose another VKUBELET_STATE_DIR"
)

// ErrInUse says that another process has locked the directory.
var ErrInUse = errors.New("it is in use by another vkubelet agent; stop that one, or give this one its own VKUBELET_STATE_DIR")

// Dir is a state directory that this process has locked.
type Dir struct {
	path     string
	lock     *flock.Flock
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
	format, err := readFormat(d.path)
	if err != nil {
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
	if format == unformatted {
		if err := d.write(formatFile, fmt.Appendln(nil, currentFormat)); err != nil {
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
	return info.Mode().Perm(), checkOwned(info)
}

// checkOwned requires a directory that belongs to this process's user.
func checkOwned(info fs.FileInfo) error {
	if !info.IsDir() {
		return fmt.Errorf("it is not a directory; %w", chooseAnother)
	}
	if stat, ok := info.Sys().(*syscall.Stat_t); ok && int(stat.Uid) != os.Geteuid() {
		return fmt.Errorf("it is owned by user %d and this is user %d; %w", stat.Uid, os.Geteuid(), "run this program as the owner, or "+chooseAnother)
	}
	return nil
}

func (d *Dir) write(name string, data []byte) error {
	return renameio.WriteFile(filepath.Join(d.path, name), data, 0o600, renameio.WithTempDir(d.path))
}

const (
	unformatted = 0
	// currentFormat covers everything in the directory, the providers' files included.
	currentFormat = 1
)

func readFormat(path string) (int, error) {
	data, err := os.ReadFile(filepath.Join(path, formatFile))
	if errors.Is(err, fs.ErrNotExist) {
		name, err := firstContent(path)
		if err == nil && name != "" {
			err = fmt.Errorf("it holds %q but no %q file, so it is damaged or not vkubelet's; nothing was changed: %w",
				name, formatFile, provider.Fix("set VKUBELET_STATE_DIR to an empty folder"))
		}
		return unformatted, err
	}
	if err != nil {
		return 0, err
	}
	format, err := strconv.Atoi(strings.TrimSpace(string(data)))
	if err != nil || format <= unformatted {
		return 0, damaged(formatFile, "holds no version number")
	}
	if format > currentFormat {
		return 0, fmt.Errorf("its format is %d, newer than the format %d that this vkubelet reads; nothing was changed: %w",
			format, currentFormat, provider.Fix("run the newer release again"))
	}
	return format, nil
}

// firstContent returns the name of an entry that shows the directory to have been in use, or "".
// It skips the entries that can be there before the first Open has finished.
func firstContent(path string) (string, error) {
	entries, err := os.ReadDir(path)
	for _, entry := range entries {
		switch name := entry.Name(); {
		case name == "keeper", name == "lost+found", name == lockFile, name == formatFile:
		case strings.HasPrefix(name, "."+formatFile), strings.HasPrefix(name, "."+identityFile): // interrupted writes
		default:
			return name, nil
		}
	}
	return "", err
}

func damaged(file, how string) error {
	return fmt.Errorf("it is damaged: its %q file %s; nothing was changed: %w", file, how,
		provider.Fix("restore that file, or end its pods and move the folder away"))
}

// Tenant says whose pods a directory holds. An agent for another node would
// find none of them in the cluster and remove them; another provider would lose them.
type Tenant struct {
	Node     string `json:"node,omitempty"`
	Provider string `json:"provider,omitempty"`
}

// TenantError says that the directory is bound to another tenant.
type TenantError struct{ bound, wanted Tenant }

func (e *TenantError) Error() string {
	return fmt.Sprintf("it holds the pods of node %q with provider %q, and this agent is node %q with provider %q; %v",
		e.bound.Node, e.bound.Provider, e.wanted.Node, e.wanted.Provider, e.Unwrap())
}

// Unwrap returns the fix.
func (e *TenantError) Unwrap() error {
	return provider.Fix(fmt.Sprintf("set VKUBELET_NODE_NAME=%s and VKUBELET_PROVIDER=%s, or end those pods and start afresh with this program's reset command",
		e.bound.Node, e.bound.Provider))
}

// identity is the content of agent.json.
type identity struct {
	ID string `json:"id"`
	Tenant
}

// AgentID identifies the agents that use this directory.
func (d *Dir) AgentID() string { return d.identity.ID }

// Bind reserves the directory for the tenant given to Open. Call it before the
// provider writes there, and no sooner, so that a mistyped name can be corrected.
func (d *Dir) Bind() error {
	if d.identity.Tenant == d.tenant {
		return nil
	}
	d.identity.Tenant = d.tenant
	return d.writeIdentity()
}

func (d *Dir) readIdentity() error {
	data, err := os.ReadFile(filepath.Join(d.path, identityFile))
	if errors.Is(err, fs.ErrNotExist) {
		name, err := firstContent(d.path)
		if name != "" {
			return damaged(identityFile, "is missing")
		}
		return err
	}
	if err != nil {
		return err
	}
	if json.Unmarshal(data, &d.identity) != nil || d.identity.ID == "" {
		return damaged(identityFile, "cannot be understood")
	}
	if was := d.identity.Tenant; was != (Tenant{}) && d.tenant != (Tenant{}) && was != d.tenant {
		return &TenantError{was, d.tenant}
	}
	return nil
}

func (d *Dir) ensureID() error {
	if d.identity.ID != "" {
		return nil
	}
	d.identity.ID = rand.Text()
	return d.writeIdentity()
}

func (d *Dir) writeIdentity() error {
	data, err := json.Marshal(d.identity)
	if err != nil {
		return err
	}
	return d.write(identityFile, append(data, '\n'))
}
