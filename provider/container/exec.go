//go:build linux

package container

import (
	"context"
	"encoding/json"
	"errors"
	"fmt"
	"io/fs"
	"os"
	"path/filepath"

	"github.com/opencontainers/runtime-spec/specs-go"

	"github.com/vkubelet/vkubelet/provider"
	"github.com/vkubelet/vkubelet/provider/supervisor"
	"github.com/vkubelet/vkubelet/provider/supervisor/keeper"
	"github.com/vkubelet/vkubelet/provider/supervisor/podexec"
	"github.com/vkubelet/vkubelet/provider/supervisor/proc"
)

// execPrefix begins the name of an exec's folder in its container's bundle.
const execPrefix = "exec-"

// Exec runs the command with all the settings of the container's main process.
func (r *ociRuntime) Exec(ctx context.Context, c supervisor.Container, command []string, streams provider.Streams) error {
	bundle := r.podDirs(c.Pod.UID).bundle(c.ID)
	engine, err := r.engineOf(bundle)
	if err != nil {
		return err
	}
	dir, err := os.MkdirTemp(bundle, execPrefix)
	if err != nil {
		return err
	}
	defer os.RemoveAll(dir)
	processFile, pidFile, logFile := filepath.Join(dir, "process.json"), filepath.Join(dir, podexec.PIDFile), filepath.Join(dir, "log")
	process, err := readProcess(filepath.Join(bundle, specFile))
	if err != nil {
		return err
	}
	if err := writeExecProcess(processFile, process, command, streams.TTY); err != nil {
		return err
	}
	task := podexec.Spec{
		Command: proc.Command{
			Args: engine.argv("--log", logFile, "--log-format", "json", "exec", "--process", processFile, "--pid-file", pidFile),
			Env:  engine.environ(bundle),
			Dir:  dir,
		},
		OCIRuntime:  true,
		OOMScoreAdj: r.cgroups.OOMScoreAdj(c.Pod, c.Spec),
	}
	if task.StdioOwner, err = r.userOnHost(c.Pod, process.User); err != nil {
		return err
	}
	// crun's own relay can drop a terminal's last output; runc takes no socket here.
	if streams.TTY && engine.isCrun() {
		task.ConsoleSocket = "console.sock"
		task.Command.Args = append(task.Command.Args, "--console-socket", task.ConsoleSocket)
	}
	// Without --detach, crun would wait for the daemons that the command starts.
	if c.Pod.Spec.HostPID && engine.isCrun() {
		task.Command.Args = append(task.Command.Args, "--detach")
		task.Detached = true
	}
	task.Command.Args = append(task.Command.Args, c.ID)
	err = new(podexec.Executor).Exec(ctx, task, streams)
	if err != nil && ctx.Err() == nil {
		// Even after it wrote the PID file, the runtime may fail to execute the command.
		if complaint := keeper.RuntimeError(logFile); complaint != "" {
			return fmt.Errorf("OCI runtime exec failed: %s", complaint)
		}
	}
	return err
}

// endAbandonedExecs ends the execs of an agent that was killed, and removes their folders
// and those of its other calls to the runtime.
func (r *ociRuntime) endAbandonedExecs() {
	err := errors.Join(podexec.KillRuntimeExecs(r.runDir), r.engine.removeScratch())
	pods, listErr := r.Sandboxes()
	for _, uid := range pods {
		bundles := r.podDirs(uid).bundles()
		dirs, _ := fs.Glob(os.DirFS(bundles), "*/"+execPrefix+"*")
		for _, dir := range dirs {
			err = errors.Join(err, os.RemoveAll(filepath.Join(bundles, dir)))
		}
	}
	if err := errors.Join(err, listErr); err != nil {
		r.host.Log.Warn("could not end all execs of the last agent", "error", err)
	}
}

func writeExecProcess(path string, process specs.Process, command []string, tty bool) error {
	process.Args, process.Terminal = command, tty
	if tty {
		process.Env = provider.WithDefaults(process.Env, provider.DefaultTerminal)
	}
	data, err := json.Marshal(process)
	if err != nil {
		return err
	}
	return os.WriteFile(path, data, 0o600)
}
