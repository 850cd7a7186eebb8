//go:build linux

package container

import (
	"bytes"
	"cmp"
	"context"
	"crypto/rand"
	"errors"
	"fmt"
	"io"
	"io/fs"
	"os"
	"os/exec"
	"path/filepath"
	"runtime"
	"slices"
	"strings"
	"syscall"
	"time"

	"github.com/vkubelet/vkubelet/provider"
	"github.com/vkubelet/vkubelet/provider/supervisor/containerspec"
	"github.com/vkubelet/vkubelet/provider/supervisor/mount"
)

const (
	// engineTimeout bounds one call of the runtime, as the kubelet's runtimeRequestTimeout does.
	engineTimeout = 2 * time.Minute
	// killTimeout is how long a call that was killed has to end.
	killTimeout = 2 * time.Second
	// scratchPrefix begins the name of each call's scratch folder, and of crun's own temporary files.
	scratchPrefix = "crun."
)

// engine runs crun or runc, or a runtime handler's program that has their command line.
type engine struct {
	program string
	// flags, path and kind are a handler's. path is the variable PATH.
	flags []string
	path  string
	kind  runtimeKind
	// root is its state directory, which is not shared with other container managers.
	root string
}

func isCrun(program string) bool { return filepath.Base(program) == "crun" }

func (e engine) isCrun() bool { return e.kind == crunKind || isCrun(e.program) }

// argv returns a full command line.
func (e engine) argv(args ...string) []string {
	return slices.Concat([]string{e.program}, e.flags, []string{"--root", e.root}, args)
}

// environ hides the agent's own variables, such as NOTIFY_SOCKET, from the runtime.
// crun briefly bind-mounts its own binary, by default in /tmp, and leaks the mount if it
// is killed. It is therefore pointed at scratch, a folder whose mounts we remove.
func (e engine) environ(scratch string) []string {
	path := cmp.Or(e.path, containerspec.DefaultPath)
	if !e.isCrun() {
		return []string{path}
	}
	return []string{path, "_LIBCONTAINER_STATEDIR=" + scratch}
}

// removeScratch removes what the calls of a killed agent left. No call may be under way.
func (e engine) removeScratch() error {
	dir := filepath.Dir(e.root)
	names, err := fs.Glob(os.DirFS(dir), scratchPrefix+"*")
	for _, name := range names {
		err = errors.Join(err, mount.Remove(filepath.Join(dir, name)))
	}
	return err
}

// run returns what the runtime prints.
func (e engine) run(ctx context.Context, args ...string) ([]byte, error) {
	var stdout, stderr bytes.Buffer
	err := e.call(ctx, &stdout, &stderr, args...)
	if _, refused := errors.AsType[*exec.ExitError](err); refused {
		return nil, fmt.Errorf("%s %s: %w: %s", filepath.Base(e.program), args[0], err, bytes.TrimSpace(stderr.Bytes()))
	} else if err != nil {
		return nil, fmt.Errorf("%s %s: %w", filepath.Base(e.program), args[0], err)
	}
	return stdout.Bytes(), nil
}

// call returns an *exec.ExitError only if the runtime exited without being killed. After
// any other error, the writers may still be in use.
func (e engine) call(ctx context.Context, stdout, stderr io.Writer, args ...string) error {
	ctx, cancel := context.WithTimeoutCause(ctx, engineTimeout, fmt.Errorf("the OCI runtime did not finish in %s", engineTimeout))
	defer cancel()
	cmd := exec.CommandContext(ctx, e.program, e.argv(args...)[1:]...)
	scratch := filepath.Join(filepath.Dir(e.root), scratchPrefix+rand.Text())
	if e.isCrun() && e.root != "" {
		// Without the folder, crun copies itself into memory. The next agent removes one that stays.
		_ = os.Mkdir(scratch, 0o700)
		defer func() { _ = mount.Remove(scratch) }()
	}
	cmd.Env = e.environ(scratch)
	cmd.Stdout, cmd.Stderr, cmd.WaitDelay = stdout, stderr, killTimeout
	// A call that hangs must not outlive the agent: nobody would end it, and it might act much later.
	cmd.SysProcAttr = &syscall.SysProcAttr{Pdeathsig: syscall.SIGKILL, Setpgid: true}
	// A handler may be a script, and what hangs its child.
	cmd.Cancel = func() error { return syscall.Kill(-cmd.Process.Pid, syscall.SIGKILL) }
	ended := make(chan error, 1)
	go func() {
		// Pdeathsig fires when the forking thread exits, so no other goroutine may use that thread.
		runtime.LockOSThread()
		defer runtime.UnlockOSThread()
		ended <- cmd.Run()
	}()
	select {
	case err := <-ended:
		if err != nil && ctx.Err() != nil {
			break
		}
		if exit, ok := errors.AsType[*exec.ExitError](err); ok && !exit.Exited() {
			return errors.New(exit.String())
		}
		return err
	case <-ctx.Done():
		// A runtime in uninterruptible sleep survives SIGKILL.
		select {
		case <-ended:
		case <-time.After(killTimeout):
		}
	}
	return context.Cause(ctx)
}

// version reads like a Node's containerRuntimeVersion: crun://1.27.
func (e engine) version(ctx context.Context) (string, error) {
	out, err := e.run(ctx, "--version")
	if err != nil {
		return "", err
	}
	first, _, _ := strings.Cut(string(out), "\n")
	return strings.Replace(first, " version ", "://", 1), nil
}

// remove kills whatever is left of a container, and has the runtime forget it.
func (e engine) remove(ctx context.Context, id string) error {
	state := filepath.Join(e.root, id)
	if !exists(state) {
		return nil
	}
	if _, err := e.run(ctx, "delete", "--force", id); err != nil && exists(state) {
		return err
	}
	return nil
}

// removeAnyLayout is remove for a runtime that may keep its state under other names, as runsc does.
func (e engine) removeAnyLayout(ctx context.Context, id string) error {
	_, err := e.run(ctx, "delete", "--force", id)
	if err != nil && len(e.statePaths(id)) == 0 {
		return nil
	}
	return err
}

// removeState deletes a container's state without the runtime.
func (e engine) removeState(id string) error { return mount.Remove(e.statePaths(id)...) }

// statePaths are the entries of the root that are named after a container.
func (e engine) statePaths(id string) (paths []string) {
	entries, _ := os.ReadDir(e.root) // The runtime makes it for its first container.
	for _, entry := range entries {
		if rest, ok := strings.CutPrefix(entry.Name(), id); ok && (rest == "" || rest[0] == '_' || rest[0] == '.') {
			paths = append(paths, filepath.Join(e.root, entry.Name()))
		}
	}
	return paths
}

func (e engine) problem() *provider.Problem {
	if _, err := exec.LookPath(e.program); err != nil {
		return &provider.Problem{Reason: "KubeletNotReady", Message: "the OCI runtime is gone; install it again: " + err.Error()}
	}
	return nil
}
