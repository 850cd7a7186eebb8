//go:build linux

package container

import (
	"context"
	"errors"
	"io"
	"os"
	"os/exec"
	"path/filepath"
	"strings"
	"syscall"
	"testing"
	"time"

	"github.com/vkubelet/vkubelet/provider/providertest/isolate"
	"github.com/vkubelet/vkubelet/provider/supervisor/volume"
)

func TestCrunKeepsOutOfTmp(t *testing.T) {
	isolate.Need(t)
	program, err := exec.LookPath("crun")
	if err != nil || volume.Within(program, "/tmp") {
		t.Skip("crun is not on PATH, or is in the folder that this test covers")
	}
	// A file that comes and goes shows in its folder's time.
	cmd := exec.Command("sh", "-ec", `mount -t tmpfs tmpfs /tmp; touch -d @0 /tmp; "$0" --version >/dev/null; stat -c %Y /tmp`, program)
	cmd.Env, cmd.SysProcAttr = engine{program: program}.environ("/run"), &syscall.SysProcAttr{Unshareflags: syscall.CLONE_NEWNS}
	if out, err := cmd.CombinedOutput(); string(out) != "0\n" {
		t.Errorf("got %q and %v, want /tmp untouched", out, err)
	}
}

func TestOnlyTheRuntimesOwnExitIsARefusal(t *testing.T) {
	for script, want := range map[string]bool{"exit 1": true, "kill -9 $$": false, "kill -STOP $$": false} {
		program := filepath.Join(t.TempDir(), "runtime")
		must(t, os.WriteFile(program, []byte("#!/bin/sh\n"+script), 0o755))
		timeout := time.Minute
		if strings.Contains(script, "STOP") {
			timeout = 100 * time.Millisecond
		}
		ctx, cancel := context.WithTimeout(t.Context(), timeout)
		_, err := engine{program: program}.run(ctx, "state", "id")
		cancel()
		if _, refused := errors.AsType[*exec.ExitError](err); err == nil || refused != want {
			t.Errorf("%s: got %v", script, err)
		}
	}
}

func TestAHungWrappersChildEndsWithIt(t *testing.T) {
	dir := t.TempDir()
	program, pipe := filepath.Join(dir, "wrapper"), filepath.Join(dir, "pipe")
	must(t, errors.Join(syscall.Mkfifo(pipe, 0o600), os.WriteFile(program, []byte("#!/bin/sh\nsleep 60 >"+pipe+"; exit"), 0o755)))
	ctx, cancel := context.WithCancel(t.Context())
	defer cancel()
	go func() { _, _ = engine{program: program}.run(ctx, "--version") }()
	// The pipe opens once the child is there, and ends when it does.
	child, err := os.Open(pipe)
	must(t, err)
	defer child.Close()
	cancel()
	must(t, child.SetReadDeadline(time.Now().Add(30*time.Second)))
	_, err = io.ReadAll(child)
	must(t, err)
}
