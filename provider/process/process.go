// Package process runs a pod's containers as plain processes of the host.
package process

import (
	"context"
	"os"
	"path/filepath"

	v1 "k8s.io/api/core/v1"

	"github.com/vkubelet/vkubelet/provider"
	"github.com/vkubelet/vkubelet/provider/process/launch"
	"github.com/vkubelet/vkubelet/provider/supervisor"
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
		OnStatus: func(pod *v1.Pod, _ provider.Status) { r.limits.notice(pod) },
	})
	if err != nil {
		return nil, err
	}
	r.reportDamagedUsers(pods.Active())
	r.reportIsolation(pods.Active())
	return r.limits.watch(pods), nil
}

// hostRuntime is the supervisor.Runtime of host processes.
type hostRuntime struct {
	*keeperruntime.Runner
	host      provider.Host
	settings  *Settings
	sandboxes string
	layout    layout
	allowed   *allowedFolders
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
	r.allowed = resolveAllowed(settings.AllowedHostPaths)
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
	if err := openWayTo(host.StateDir, r.sandboxes); err != nil {
		return nil, err
	}
	r.users, err = loadUserPool(r.sandboxes, settings.UIDs.First, settings.UIDs.Last)
	return r, err
}

// openWayTo lets pods' users pass through the state directory, but not list it.
func openWayTo(stateDir, sandboxes string) error {
	if err := checkWayTo(stateDir); err != nil {
		return err
	}
	if err := os.Chmod(stateDir, 0o711); err != nil {
		return err
	}
	return os.Chmod(sandboxes, 0o711)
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
