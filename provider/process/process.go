// Package process runs a pod's containers as plain processes of the host.
package process

import (
	"context"
	"errors"
	"fmt"
	"io/fs"
	"os"
	"path/filepath"

	v1 "k8s.io/api/core/v1"

	"github.com/vkubelet/vkubelet/provider"
	"github.com/vkubelet/vkubelet/provider/process/launch"
	"github.com/vkubelet/vkubelet/provider/supervisor"
	"github.com/vkubelet/vkubelet/provider/supervisor/hostpath"
	"github.com/vkubelet/vkubelet/provider/supervisor/keeper/daemon"
	"github.com/vkubelet/vkubelet/provider/supervisor/keeperruntime"
	"github.com/vkubelet/vkubelet/provider/supervisor/podexec"
)

// Open implements provider.Settings.
func (s *Settings) Open(ctx context.Context, host provider.Host) (provider.Provider, error) {
	r, err := newRuntime(ctx, host, s)
	if err != nil {
		return nil, err
	}
	if err := podexec.KillRecorded(r.execRecords()); err != nil {
		host.Log.Warn("could not end all execs of the last agent", "error", err)
	}
	if r.limits, err = openLimits(r); err != nil {
		return nil, err
	}
	pods, err := supervisor.Open(ctx, host, supervisor.Config{
		Name: "process", Runtime: r, Options: s.Supervisor,
		OnStatus: func(pod *v1.Pod, _ provider.Status) { r.limits.wakeWatchers(pod) },
	})
	if err != nil {
		return nil, err
	}
	adopted := pods.Active()
	r.reportDamagedUsers(adopted)
	r.reportIsolation(adopted)
	for _, pod := range adopted {
		for _, c := range pod.Containers {
			r.limits.reportUnenforced(c, nil)
		}
	}
	return &processProvider{Supervisor: pods, limits: r.limits}, nil
}

// hostRuntime is the supervisor.Runtime of host processes.
type hostRuntime struct {
	*keeperruntime.Runner
	host      provider.Host
	settings  *Settings
	sandboxes string
	layout    layout
	allowed   *hostpath.Allowed
	agent     agentUser
	// account is that of an agent that is not root.
	account launch.Account
	// binary is the path at which the keeper finds this program.
	binary    string
	isolation isolation
	executor  podexec.Executor
	limits    *limits
	// users is nil unless the agent is root.
	users *userPool
}

func newRuntime(ctx context.Context, host provider.Host, settings *Settings) (*hostRuntime, error) {
	r := &hostRuntime{host: host, settings: settings, sandboxes: filepath.Join(host.StateDir, "sandboxes")}
	r.allowed = hostpath.Resolve(settings.AllowedHostPaths)
	var err error
	if r.agent, err = currentUser(); err != nil {
		return nil, err
	}
	if r.binary, err = os.Executable(); err != nil {
		return nil, err
	}
	if settings.isolation != nil {
		r.isolation = *settings.isolation
	} else if r.isolation, err = findIsolation(ctx, r.agent, settings.Unconfined); err != nil {
		return nil, err
	}
	for _, dir := range []string{r.sandboxes, r.logs()} {
		if err := os.MkdirAll(dir, 0o700); err != nil {
			return nil, err
		}
	}
	if r.layout, err = openLayout(host, settings.runtimeDir); err != nil {
		return nil, err
	}
	if r.Runner, err = keeperruntime.Open(host, settings.Supervisor); err != nil {
		return nil, err
	}
	if !r.agent.isRoot() {
		r.account = ownAccount(ctx)
		return r, nil
	}
	if err := checkTraversable(host.StateDir); err != nil {
		return nil, err
	}
	// Pods' users may pass through these folders, but not list them.
	if err := errors.Join(os.Chmod(host.StateDir, 0o711), os.Chmod(r.sandboxes, 0o711)); err != nil {
		return nil, err
	}
	r.users, err = loadUserPool(r.sandboxes, settings.UIDs.First, settings.UIDs.Last)
	return r, err
}

// The supervisor finds these by type assertion, which a changed signature would silently fail.
var _ interface {
	supervisor.Checker
	supervisor.Sandboxer
	supervisor.SandboxChecker
	supervisor.VolumePreparer
	supervisor.LogLocator
	supervisor.ExitReader
	supervisor.Cleaner
	supervisor.EnvRetainer
	supervisor.Resizer
	supervisor.Executor
	supervisor.UsageReader
} = (*hostRuntime)(nil)

func (r *hostRuntime) execRecords() string { return filepath.Join(r.host.StateDir, "execs") }

func (r *hostRuntime) logs() string { return filepath.Join(r.host.StateDir, "logs") }

func (r *hostRuntime) LogDir(pod *v1.Pod) string { return filepath.Join(r.logs(), string(pod.UID)) }

func (r *hostRuntime) RemoveLogs(pod *v1.Pod) error { return os.RemoveAll(r.LogDir(pod)) }

// Kind declares the process provider.
func Kind() provider.Kind {
	return provider.Kind{
		Name:         "process",
		Summary:      "runs each container's command as a process on this host; needs no root on Linux",
		Capabilities: provider.Capabilities{HostLocal: true, HostFiles: true, NoQueue: true, LoadBalancers: true},
		Settings:     func() provider.Settings { return &Settings{Path: defaultPath()} },
		Commands: []provider.Command{
			daemon.Command(),
			{Name: launch.Command, Run: func(args []string, _ func() (string, error)) int { return launch.Main(args) }},
		},
	}
}

// CheckHost says what the host lacks for this provider. It changes nothing on the host, and the
// state directory need not exist yet.
func (s *Settings) CheckHost() error {
	agent, err := currentUser()
	if err != nil {
		return err
	}
	if agent.isRoot() {
		return checkTraversable(s.stateDir)
	}
	found, err := findIsolation(context.Background(), agent, s.Unconfined)
	if err == nil {
		s.isolation = &found
	}
	return err
}

// checkTraversable fails if pods' users cannot pass through a folder above the state directory.
func checkTraversable(stateDir string) error {
	dir, err := filepath.EvalSymlinks(stateDir)
	if err == nil {
		dir = filepath.Dir(dir)
	}
	// The agent will make the missing folders, open to all.
	for above := stateDir; errors.Is(err, fs.ErrNotExist) && above != filepath.Dir(above); {
		above = filepath.Dir(above)
		dir, err = filepath.EvalSymlinks(above)
	}
	if err != nil {
		return err
	}
	for ; ; dir = filepath.Dir(dir) {
		info, err := os.Stat(dir)
		if err != nil {
			return err
		}
		if info.Mode()&0o001 == 0 {
			return fmt.Errorf("pods run under users of their own, who cannot reach the state directory %s: %w", stateDir,
				provider.Fix("set VKUBELET_STATE_DIR to a folder outside "+dir+", or run `chmod o+x` on that"))
		}
		if dir == filepath.Dir(dir) {
			return nil
		}
	}
}
