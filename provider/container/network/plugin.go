//go:build linux

package network

import (
	"bytes"
	"context"
	"encoding/json"
	"errors"
	"fmt"
	"os"
	"os/exec"
	"slices"
	"strings"
	"syscall"
	"time"

	"github.com/containernetworking/cni/pkg/invoke"
	cnitypes "github.com/containernetworking/cni/pkg/types"
	"github.com/containernetworking/cni/pkg/version"
)

// maxStderr keeps a talkative plugin's error fit for an event.
const maxStderr = 1024

// pluginRunner is the invoke.Exec for one attachment.
type pluginRunner struct {
	version.PluginDecoder
	// lock is inherited by plugins and their children, so it lasts as long as any of them.
	lock *os.File
}

func (*pluginRunner) FindInPath(plugin string, dirs []string) (string, error) {
	return invoke.FindInPath(plugin, dirs)
}

func (r *pluginRunner) ExecPlugin(ctx context.Context, path string, stdin []byte, environ []string) ([]byte, error) {
	var stdout, stderr bytes.Buffer
	cmd := exec.CommandContext(ctx, path)
	// libcni passes on the agent's environment, which may hold a token.
	cmd.Env = slices.DeleteFunc(environ, func(variable string) bool {
		return !strings.HasPrefix(variable, "CNI_") && !strings.HasPrefix(variable, "PATH=")
	})
	cmd.Stdin, cmd.Stdout, cmd.Stderr = bytes.NewReader(stdin), &stdout, &stderr
	cmd.ExtraFiles = []*os.File{r.lock}
	cmd.SysProcAttr = &syscall.SysProcAttr{Setpgid: true}
	cmd.Cancel = func() error { return syscall.Kill(-cmd.Process.Pid, syscall.SIGKILL) }
	cmd.WaitDelay = time.Second
	err := cmd.Run()
	if err == nil || errors.Is(err, exec.ErrWaitDelay) {
		return stdout.Bytes(), nil
	}
	var reported cnitypes.Error
	switch {
	case ctx.Err() != nil:
		err = context.Cause(ctx)
	case json.Unmarshal(stdout.Bytes(), &reported) == nil && reported.Msg != "":
		err = &reported
	}
	if said := strings.TrimSpace(stderr.String()); said != "" {
		err = fmt.Errorf("%w; stderr: %q", err, said[max(0, len(said)-maxStderr):])
	}
	return nil, err
}
