package config

import (
	"context"
	"errors"
	"fmt"
	"io/fs"
	"os"
	"path/filepath"

	"github.com/vkubelet/vkubelet/agent/systemd"
	"github.com/vkubelet/vkubelet/provider"
)

// OfflinePods says which pods start again with no API server.
type OfflinePods string

// The values of VKUBELET_OFFLINE_PODS.
const (
	OfflineTolerating OfflinePods = "tolerating"
	OfflineAll        OfflinePods = "all"
	OfflineNone       OfflinePods = "none"
)

// OfflineKeyName is the systemd credential under which Secrets are encrypted.
const OfflineKeyName = "vkubelet.offline-key"

// credentialsVariable names the folder in which systemd puts a service's credentials.
const credentialsVariable = "CREDENTIALS_DIRECTORY"

// checkEdge refuses the edge settings where no pod lives on this host.
func (c *Config) checkEdge() {
	if c.Provider == "" || c.Kind.Capabilities.HostLocal {
		return
	}
	given := map[string]bool{
		"VKUBELET_STATIC_POD_PATH": c.StaticPodPath != "",
		"VKUBELET_OFFLINE_PODS":    c.OfflinePods == OfflineAll,
		"VKUBELET_OFFLINE_SECRETS": c.OfflineSecrets,
	}
	for name, isGiven := range given {
		if isGiven {
			c.Loader.Refuse(name, "it is for %s, and the %s provider's pods do not run on this host",
				c.providersThat(func(can provider.Capabilities) bool { return can.HostLocal }), c.Provider)
		}
	}
}

// OfflineKey says where the program's systemd unit gets the key for Secrets on disk.
func (p Program) OfflineKey() systemd.Key {
	return systemd.Key{
		Name:   OfflineKeyName,
		File:   filepath.Join("/etc", p.DirName, "offline-key"),
		DropIn: filepath.Join("/etc/systemd/system", p.Name+".service.d", "offline-key.conf"),
	}
}

// OfflineKey returns the key for Secrets on disk, or nil if none are to be kept. Load does
// not read it, because systemd gives it only to the service, and not to a command run by hand.
// Its error is an *Error.
func (c *Config) OfflineKey() ([]byte, error) {
	if !c.OfflineSecrets {
		return nil, nil
	}
	key, err := readOfflineKey(c.Loader.Getenv(credentialsVariable))
	if err != nil {
		return nil, &Error{[]string{fmt.Sprintf("VKUBELET_OFFLINE_SECRETS=true: %v: %s", err, c.installOfflineKey())}}
	}
	return key, nil
}

// CheckOfflineKey tells a command that is run by hand whether the service will get its key,
// and how that is kept, in words that follow "the key is". It changes nothing, and needs root.
// With VKUBELET_OFFLINE_SECRETS off it returns "", and an error if the unit still loads a key.
// Each error but fs.ErrPermission ends in a provider.Fix.
func (c *Config) CheckOfflineKey(ctx context.Context) (string, error) {
	installed := c.Program.OfflineKey()
	_, err := os.Stat(installed.DropIn)
	hasDropIn := err == nil
	if !c.OfflineSecrets {
		if hasDropIn {
			return "", fmt.Errorf("VKUBELET_OFFLINE_SECRETS is off, but systemd would still not start the service if it could not load %s: %w",
				OfflineKeyName, provider.Fix("run `sudo "+c.Program.Name+" offline-key --remove`"))
		}
		return "", nil
	}

	var kept string
	switch dir := c.Loader.Getenv(credentialsVariable); {
	case dir != "":
		kept = "in " + dir
		_, err = readOfflineKey(dir)
	case hasDropIn:
		kept, err = checkInstalledKey(ctx, installed)
	default:
		// The operator may supply the credential in another way, which shows only while the service runs.
		kept = "supplied by the unit's own settings"
		_, err = readOfflineKey(filepath.Join(systemd.CredentialsRoot, c.Program.Name+".service"))
	}
	switch {
	case err == nil:
		return kept, nil
	case errors.Is(err, fs.ErrPermission):
		return "", err
	}
	return "", fmt.Errorf("%w: %w", err, c.installOfflineKey())
}

func (c *Config) installOfflineKey() provider.Fix {
	return provider.Fix(fmt.Sprintf("run `sudo %[1]s offline-key && sudo systemctl restart %[1]s`", c.Program.Name))
}

func checkInstalledKey(ctx context.Context, installed systemd.Key) (string, error) {
	key, protection, err := installed.Read(ctx)
	if err != nil {
		return "", err
	}
	return string(protection), checkKeySize(key)
}

// readOfflineKey reads the key from a folder of credentials. An empty path stands for none.
func readOfflineKey(dir string) ([]byte, error) {
	missing := errors.New("the service lacks the systemd credential " + OfflineKeyName)
	if dir == "" {
		return nil, missing
	}
	key, err := os.ReadFile(filepath.Join(dir, OfflineKeyName))
	if errors.Is(err, fs.ErrNotExist) {
		return nil, missing
	} else if err != nil {
		return nil, err
	}
	return key, checkKeySize(key)
}

func checkKeySize(key []byte) error {
	if len(key) < systemd.KeySize {
		return fmt.Errorf("the systemd credential %s has %d bytes, and needs %d", OfflineKeyName, len(key), systemd.KeySize)
	}
	return nil
}
