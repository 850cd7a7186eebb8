//go:build linux

package container

import (
	"context"
	"fmt"
	"os/exec"
	"path/filepath"
	"slices"
	"strings"

	"github.com/vkubelet/vkubelet/provider"
)

// engine is the OCI runtime's program.
type engine struct {
	program string
	// root is where it keeps its state, apart from every other user of it.
	root string
}

func isCrun(program string) bool { return filepath.Base(program) == "crun" }

// argv is the start of each of its command lines.
func (e engine) argv(args ...string) []string {
	return slices.Concat([]string{e.program, "--root", e.root}, args)
}

// environ keeps the agent's own variables, such as NOTIFY_SOCKET, from the runtime.
// crun mounts itself in scratch for an instant, and leaves that behind if it is
// killed: so scratch is a folder that is cleared of mounts, where the default is /tmp.
func (e engine) environ(scratch string) []string {
	if !isCrun(e.program) {
		return []string{defaultPath}
	}
	return []string{defaultPath, "_LIBCONTAINER_STATEDIR=" + scratch}
}

func (e engine) command(ctx context.Context, args ...string) *exec.Cmd {
	cmd := exec.CommandContext(ctx, e.program, e.argv(args...)[1:]...)
	cmd.Env = e.environ(filepath.Dir(e.root))
	return cmd
}

func (e engine) run(ctx context.Context, args ...string) ([]byte, error) {
	cmd := e.command(ctx, args...)
	var stderr strings.Builder
	cmd.Stderr = &stderr
	out, err := cmd.Output()
	if err != nil {
		return nil, fmt.Errorf("%s %s: %w: %s", filepath.Base(e.program), args[0], err, strings.TrimSpace(stderr.String()))
	}
	return out, nil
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

func (e engine) problem() *provider.Problem {
	if _, err := exec.LookPath(e.program); err != nil {
		return &provider.Problem{Reason: "KubeletNotReady", Message: "the OCI runtime is gone; install it again: " + err.Error()}
	}
	return nil
}
