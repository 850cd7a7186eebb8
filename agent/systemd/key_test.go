package systemd

import (
	"bytes"
	"os"
	"path/filepath"
	"strings"
	"testing"
)

// keyUnder stands in for a systemd too old to encrypt. The VM test has a real one that can.
func keyUnder(t *testing.T, version string) Key {
	t.Helper()
	programs, etc := t.TempDir(), t.TempDir()
	if err := os.WriteFile(filepath.Join(programs, "systemctl"), []byte("#!/bin/sh\necho 'systemd "+version+"'\n"), 0o700); err != nil {
		t.Fatal(err)
	}
	t.Setenv("PATH", programs)
	return Key{Name: "a.key", File: filepath.Join(etc, "key"), DropIn: filepath.Join(etc, "a.service.d", "key.conf")}
}

func TestKeyIsAPrivateFileBeforeSystemdCanEncrypt(t *testing.T) {
	key := keyUnder(t, "249 (249.11-0ubuntu3.12)")
	install := func() (Installed, []byte) {
		t.Helper()
		done, err := key.Install(t.Context(), true)
		if err != nil {
			t.Fatal(err)
		}
		content, protection, err := key.Read(t.Context())
		if err != nil || protection != ByFileMode || len(content) != KeySize {
			t.Fatalf("read %d bytes, %s: %v", len(content), protection, err)
		}
		return done, content
	}

	if err := os.WriteFile(key.File, []byte("short"), 0o644); err != nil {
		t.Fatal(err)
	}
	done, first := install()
	if done.Kept || done.Lost == nil {
		t.Errorf("over a short key, got %+v", done)
	}
	if info, err := os.Stat(key.File); err != nil || info.Mode() != 0o600 {
		t.Errorf("the key's file is %v, %v", info, err)
	}
	if dropIn, _ := os.ReadFile(key.DropIn); string(dropIn) != "[Service]\nLoadCredential=a.key:"+key.File+"\n" {
		t.Errorf("the drop-in is %q", dropIn)
	}
	if done, second := install(); !done.Kept || !bytes.Equal(first, second) {
		t.Errorf("a second install changed the key: %+v", done)
	}

	if err := key.Remove(t.Context()); err != nil {
		t.Fatal(err)
	}
	if left, _ := os.ReadDir(filepath.Dir(key.File)); len(left) > 0 {
		t.Errorf("the removal left %v", left)
	}
	if done, third := install(); done.Kept || done.Lost != nil || bytes.Equal(first, third) {
		t.Errorf("after the removal, got %+v", done)
	}
}

func TestKeyIsRefusedBeforeSystemdHasCredentials(t *testing.T) {
	key := keyUnder(t, "239 (239-82.el8)")
	if _, err := key.Install(t.Context(), true); err == nil || !strings.Contains(err.Error(), "from version 247, and this is 239") {
		t.Errorf("got %v", err)
	}
	if left, _ := os.ReadDir(filepath.Dir(key.File)); len(left) > 0 {
		t.Errorf("it left %v", left)
	}
}
