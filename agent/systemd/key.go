package systemd

import (
	"bytes"
	"context"
	"crypto/rand"
	"errors"
	"fmt"
	"io/fs"
	"os"
	"os/exec"
	"path/filepath"
	"slices"
	"strings"
	"time"

	"github.com/google/renameio/v2"

	"github.com/vkubelet/vkubelet/provider/records"
)

const (
	// KeySize is the least number of bytes in a key.
	KeySize = 32
	// CredentialsRoot has a folder of decrypted credentials for each running system service.
	CredentialsRoot = "/run/credentials"

	// The first versions of systemd with credentials, and with encrypted ones.
	credentialsSince, encryptionSince = 247, 250
	// commandTimeout allows for a slow TPM.
	commandTimeout = 2 * time.Minute
	tpmDevice      = "/dev/tpmrm0"
	// hostKeyPrefix starts every credential that systemd-creds encrypted with no TPM.
	hostKeyPrefix = "Whxqht+dQJax1aZeCGLx"
)

// Protection says, for people, what guards a key on disk.
type Protection string

// The kinds of protection, the best first.
const (
	ByTPM      Protection = "encrypted under this machine's TPM and systemd's host key"
	ByHostKey  Protection = "encrypted under systemd's host key, which is on the same disk"
	ByFileMode Protection = "in clear, in a file that only root can read"
)

// ErrUnusableTPM marks a TPM that is there, but that systemd cannot use.
var ErrUnusableTPM = errors.New("systemd cannot use this machine's TPM")

// Key is a random key that systemd gives to a service as a credential.
//
// A drop-in names the credential, and the unit itself does not. systemd refuses to start
// a unit whose credentials it cannot set up, as in many system containers, and that must
// not happen to a service that needs none.
type Key struct {
	// Name is the credential's.
	Name string
	// File holds the key in clear. With the suffix .cred it holds it encrypted. Only one of the two exists.
	File string
	// DropIn is the path of the service's drop-in.
	DropIn string
}

func (k Key) encryptedFile() string { return k.File + ".cred" }

// Read returns the stored key. The error is fs.ErrNotExist if there is none.
func (k Key) Read(ctx context.Context) ([]byte, Protection, error) {
	encrypted, err := os.ReadFile(k.encryptedFile())
	if errors.Is(err, fs.ErrNotExist) {
		key, err := os.ReadFile(k.File)
		return key, ByFileMode, err
	} else if err != nil {
		return nil, "", err
	}
	key, err := k.decrypt(ctx, encrypted)
	if err != nil {
		return nil, "", fmt.Errorf("cannot decrypt %s: %w", k.encryptedFile(), err)
	}
	if bytes.HasPrefix(encrypted, []byte(hostKeyPrefix)) {
		return key, ByHostKey, nil
	}
	return key, ByTPM, nil
}

// Installed is what Install did.
type Installed struct {
	Path       string
	Protection Protection
	// Kept says that the key is the earlier one. If an earlier one was of no use, Lost says why.
	Kept bool
	Lost error
}

// Install stores the key with the best protection that the machine has, and has systemd give
// it to the service from its next start. It makes a new key unless the earlier one can be read.
func (k Key) Install(ctx context.Context, useTPM bool) (Installed, error) {
	version, err := installedVersion(ctx)
	if err != nil {
		return Installed{}, err
	}
	if version < credentialsSince {
		return Installed{}, fmt.Errorf("systemd has credentials from version %d, and this is %d", credentialsSince, version)
	}

	key, _, err := k.Read(ctx)
	if err == nil && len(key) < KeySize {
		err = fmt.Errorf("it has only %d bytes", len(key))
	}
	done := Installed{Path: k.File, Protection: ByFileMode, Kept: err == nil}
	if !done.Kept {
		if !errors.Is(err, fs.ErrNotExist) {
			done.Lost = err
		}
		key = make([]byte, KeySize)
		_, _ = rand.Read(key) // It never fails.
	}

	content, directive, superseded := key, "LoadCredential", k.encryptedFile()
	if version >= encryptionSince {
		if content, done.Protection, err = k.encrypt(ctx, key, useTPM); err != nil {
			return Installed{}, err
		}
		done.Path = k.encryptedFile()
		directive, superseded = "LoadCredentialEncrypted", k.File
	}
	// In this order, the drop-in never names a file that is missing.
	if err := write(done.Path, content, 0o600); err != nil {
		return Installed{}, err
	}
	if err := write(k.DropIn, fmt.Appendf(nil, "[Service]\n%s=%s:%s\n", directive, k.Name, done.Path), 0o644); err != nil {
		return Installed{}, err
	}
	if err := reload(ctx); err != nil {
		return Installed{}, err
	}
	return done, remove(superseded)
}

// encrypt names the kind of key itself. Left to choose, systemd-creds silently passes over
// a TPM if it lacks the libraries, or if the firmware is not UEFI.
func (k Key) encrypt(ctx context.Context, key []byte, useTPM bool) ([]byte, Protection, error) {
	if _, err := os.Stat(tpmDevice); err != nil || !useTPM {
		encrypted, err := k.encryptWith(ctx, key, "--with-key=host")
		return encrypted, ByHostKey, err
	}
	// The default, PCR 7, changes with updates of the firmware, the boot loader and Secure Boot's
	// lists, after which the service would not start. With no PCR at all, systemd 252 writes what
	// it cannot read. PCR 22 changes only in a dynamic launch, such as Intel TXT's.
	encrypted, err := k.encryptWith(ctx, key, "--with-key=host+tpm2", "--tpm2-pcrs=22")
	if err != nil {
		return nil, "", fmt.Errorf("%w: %w", ErrUnusableTPM, err)
	}
	return encrypted, ByTPM, nil
}

// encryptWith also tries to decrypt, since a failure at the service's start would keep it down.
func (k Key) encryptWith(ctx context.Context, key []byte, flags ...string) ([]byte, error) {
	encrypted, err := run(ctx, key, "systemd-creds", slices.Concat([]string{"encrypt", "--name=" + k.Name}, flags, []string{"-", "-"})...)
	if err != nil {
		return nil, err
	}
	_, err = k.decrypt(ctx, encrypted)
	return encrypted, err
}

func (k Key) decrypt(ctx context.Context, encrypted []byte) ([]byte, error) {
	return run(ctx, encrypted, "systemd-creds", "decrypt", "--name="+k.Name, "-", "-")
}

// Remove undoes Install.
func (k Key) Remove(ctx context.Context) error {
	if err := remove(k.DropIn); err != nil {
		return err
	}
	_ = os.Remove(filepath.Dir(k.DropIn)) // It stays if it has other drop-ins.
	if err := reload(ctx); err != nil {
		return err
	}
	return errors.Join(remove(k.encryptedFile()), remove(k.File))
}

func installedVersion(ctx context.Context) (version int, err error) {
	out, err := run(ctx, nil, "systemctl", "--version")
	if err != nil {
		return 0, err
	}
	if _, err := fmt.Sscanf(string(out), "systemd %d", &version); err != nil {
		return 0, fmt.Errorf("cannot read systemd's version: %w", err)
	}
	return version, nil
}

func reload(ctx context.Context) error {
	_, err := run(ctx, nil, "systemctl", "daemon-reload")
	return err
}

// run returns a program's output. Its error quotes only what the program wrote to standard error.
func run(ctx context.Context, stdin []byte, program string, args ...string) ([]byte, error) {
	ctx, cancel := context.WithTimeout(ctx, commandTimeout)
	defer cancel()
	cmd := exec.CommandContext(ctx, program, args...)
	cmd.Stdin = bytes.NewReader(stdin)
	// Routine warnings would bury the cause of a failure.
	cmd.Env = append(cmd.Environ(), "SYSTEMD_LOG_LEVEL=err")
	out, err := cmd.Output()
	if failed, ok := errors.AsType[*exec.ExitError](err); ok {
		return nil, fmt.Errorf("%s %s: %w: %s", program, args[0], err, strings.Join(strings.Fields(string(failed.Stderr)), " "))
	}
	return out, err
}

// write syncs the folder too, so that a power cut cannot keep a later file and lose this one.
func write(path string, content []byte, mode fs.FileMode) error {
	dir := filepath.Dir(path)
	if err := os.MkdirAll(dir, 0o755); err != nil {
		return err
	}
	if err := renameio.WriteFile(path, content, mode, renameio.WithTempDir(dir)); err != nil {
		return err
	}
	// renameio keeps the mode of a file that it replaces.
	return errors.Join(os.Chmod(path, mode), records.SyncFolder(dir))
}

func remove(path string) error {
	if err := os.Remove(path); !errors.Is(err, fs.ErrNotExist) {
		return err
	}
	return nil
}
