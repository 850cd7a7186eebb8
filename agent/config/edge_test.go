package config

import (
	"bytes"
	"errors"
	"os"
	"path/filepath"
	"slices"
	"strings"
	"testing"

	"github.com/vkubelet/vkubelet/provider"
)

// loadWithKey loads a program whose unit no machine has, with a folder of credentials unless that is empty.
func loadWithKey(t *testing.T, secrets, credentials string) *Config {
	t.Helper()
	program := stock()
	program.Name = "edge"
	config, err := Load(program, environ(t, "VKUBELET_PROVIDER=process", "VKUBELET_NODE_NAME=edge",
		"VKUBELET_OFFLINE_SECRETS="+secrets, "CREDENTIALS_DIRECTORY="+credentials))
	if err != nil {
		t.Fatal(err)
	}
	return config
}

func credentialsWith(t *testing.T, key []byte) string {
	t.Helper()
	dir := t.TempDir()
	if err := os.WriteFile(filepath.Join(dir, OfflineKeyName), key, 0o400); err != nil {
		t.Fatal(err)
	}
	return dir
}

func TestOfflineKeyIsReadWholeAndOnlyIfWanted(t *testing.T) {
	t.Parallel()
	// A key is random bytes, so those that look like white space belong to it.
	want := []byte(" " + strings.Repeat("k", 30) + "\n")
	config := loadWithKey(t, "true", credentialsWith(t, want))
	if key, err := config.OfflineKey(); err != nil || !bytes.Equal(key, want) {
		t.Errorf("got %q, %v", key, err)
	}
	if kept, err := config.CheckOfflineKey(t.Context()); kept == "" || err != nil {
		t.Errorf("the check gave %q, %v", kept, err)
	}
	if key, err := loadWithKey(t, "false", credentialsWith(t, []byte("short"))).OfflineKey(); key != nil || err != nil {
		t.Errorf("with the setting off, got %q, %v", key, err)
	}
}

func TestUnusableOfflineKeyNamesTheCommand(t *testing.T) {
	t.Parallel()
	const command = "sudo edge offline-key && sudo systemctl restart edge"
	for credentials, want := range map[string]string{
		"":                                    "lacks the systemd credential vkubelet.offline-key",
		t.TempDir():                           "lacks the systemd credential vkubelet.offline-key",
		credentialsWith(t, nil):               "has 0 bytes, and needs 32",
		credentialsWith(t, []byte("hunter2")): "has 7 bytes, and needs 32",
	} {
		config := loadWithKey(t, "true", credentials)
		_, err := config.OfflineKey()
		if _, ok := errors.AsType[*Error](err); !ok {
			t.Fatalf("%q: got %v, want an Error", credentials, err)
		}
		if text := err.Error(); !strings.Contains(text, want) || !strings.Contains(text, command) || strings.Contains(text, "hunter2") {
			t.Errorf("got %q, want %q and the command", text, want)
		}
		_, err = config.CheckOfflineKey(t.Context())
		if fix, _ := errors.AsType[provider.Fix](err); !strings.Contains(string(fix), command) || !strings.Contains(err.Error(), want) {
			t.Errorf("the check gave %v, want %q and the command as its fix", err, want)
		}
	}
}

func TestSystemdCredentialsAreHiddenFromPods(t *testing.T) {
	t.Parallel()
	dir := t.TempDir()
	if files := loadWithKey(t, "true", dir).credentialFiles(); !slices.Contains(files, dir) {
		t.Errorf("%s is not among %q", dir, files)
	}
	// A pod outlives the restart at which the agent first gets a credential.
	if files := loadWithKey(t, "false", "").credentialFiles(); !slices.Contains(files, "/run/credentials") {
		t.Errorf("/run/credentials is not among %q", files)
	}
}
