//go:build linux

package job

import (
	"errors"
	"os"
	"os/exec"
	"path/filepath"
	"strings"
	"testing"
)

func TestScriptRunsAProgramOnlyFromTheUsersPrivateFolder(t *testing.T) {
	node := filepath.Join(t.TempDir(), "bin", "a node")
	program := filepath.Join(node, "bin", "vkubelet-1")
	must(t, errors.Join(os.MkdirAll(filepath.Dir(program), 0o700), os.WriteFile(program, []byte("#!/bin/sh\necho it ran"), 0o755)))
	expect := func(mode os.FileMode, want string) {
		t.Helper()
		must(t, os.Chmod(node, mode))
		if output, _ := exec.Command(shell, "-c", Script, "script", program).CombinedOutput(); !strings.Contains(string(output), want) {
			t.Errorf("with the mode %v: got %q, want %q", mode, output, want)
		}
	}
	expect(0o700, "it ran")
	expect(0o700|os.ModeSetgid, "it ran")
	expect(0o770, "not a private folder")
	// Only root can give a folder away.
	if os.Chown(node, 61002, -1) == nil {
		expect(0o700, "not a private folder")
	}
}
