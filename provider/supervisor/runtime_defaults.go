package supervisor

import (
	"context"
	"errors"
	"fmt"
	"io"
	"os"
	"path/filepath"

	v1 "k8s.io/api/core/v1"
	"k8s.io/apimachinery/pkg/types"

	"github.com/vkubelet/vkubelet/provider"
	"github.com/vkubelet/vkubelet/provider/podspec"
	"github.com/vkubelet/vkubelet/provider/supervisor/hostinfo"
)

// fullRuntime is a Runtime with a default in place of each optional interface that it lacks.
type fullRuntime struct {
	Runtime
	Checker
	NodeDescriber
	HealthChecker
	Sandboxer
	SandboxChecker
	SandboxRefresher
	VolumePreparer
	LogLocator
	ExitReader
	Cleaner
	Recoverer
	Resizer
	Executor
	Attacher
	Dialer
	UsageReader
	// envRetainer has no default, and may be nil.
	envRetainer EnvRetainer
}

func withDefaults(config Config, host provider.Host) *fullRuntime {
	runtime, defaults := config.Runtime, &runtimeDefaults{name: config.Name, runtime: config.Runtime, host: host}
	full := &fullRuntime{
		Runtime:          runtime,
		Checker:          optional[Checker](runtime, defaultSupport(runtime)),
		NodeDescriber:    optional[NodeDescriber](runtime, defaults),
		HealthChecker:    optional[HealthChecker](runtime, defaults),
		Sandboxer:        optional[Sandboxer](runtime, defaults),
		SandboxChecker:   optional[SandboxChecker](runtime, defaults),
		SandboxRefresher: optional[SandboxRefresher](runtime, defaults),
		VolumePreparer:   optional[VolumePreparer](runtime, defaults),
		LogLocator:       optional[LogLocator](runtime, defaults),
		ExitReader:       optional[ExitReader](runtime, defaults),
		Cleaner:          optional[Cleaner](runtime, defaults),
		Recoverer:        optional[Recoverer](runtime, defaults),
		Resizer:          optional[Resizer](runtime, defaults),
		Executor:         optional[Executor](runtime, defaults),
		Attacher:         optional[Attacher](runtime, defaults),
		Dialer:           optional[Dialer](runtime, defaults),
		UsageReader:      optional[UsageReader](runtime, defaults),
		envRetainer:      optional[EnvRetainer](runtime, nil),
	}
	// Only StopSandbox removes volumes, so without it their Secrets would stay on disk.
	if _, ok := runtime.(Sandboxer); !ok {
		full.VolumePreparer = defaults
	}
	return full
}

// CreateContainer turns a missing Start, which would crash the program, into an error.
func (r *fullRuntime) CreateContainer(ctx context.Context, request Request) (Launch, error) {
	launch, err := r.Runtime.CreateContainer(ctx, request)
	if err == nil && launch.Start == nil {
		err = errors.New("the runtime's CreateContainer returned a Launch with no Start")
	}
	return launch, err
}

// Watch turns an early return, which ends all supervision, into an error.
func (r *fullRuntime) Watch(ctx context.Context, changed func(id string)) error {
	err := r.Runtime.Watch(ctx, changed)
	if err == nil && ctx.Err() == nil {
		err = errors.New("the runtime's Watch returned before its context ended")
	}
	return err
}

// optional returns the runtime as an I if it is one, and otherwise the fallback.
func optional[I any](runtime Runtime, fallback I) I {
	if own, ok := runtime.(I); ok {
		return own
	}
	return fallback
}

// defaultSupport has the fields that the supervisor can honour with the runtime's methods alone.
func defaultSupport(runtime Runtime) podspec.Support {
	support := podspec.Supervised().With("containers.terminationMessagePolicy")
	if _, ok := runtime.(Executor); ok {
		support = support.With("containers.startupProbe.exec", "containers.readinessProbe.exec", "containers.livenessProbe.exec",
			"containers.lifecycle.postStart.exec", "containers.lifecycle.preStop.exec")
	}
	if _, ok := runtime.(Attacher); ok {
		support = support.With("containers.stdin", "containers.stdinOnce", "containers.tty")
	}
	return support
}

// runtimeDefaults suit a runtime that runs plain commands on this host.
type runtimeDefaults struct {
	name    string
	runtime Runtime
	host    provider.Host
}

func (d *runtimeDefaults) Node(ctx context.Context) (provider.NodeInfo, error) {
	info, err := hostinfo.Node(ctx, d.host.StateDir)
	info.System.ContainerRuntimeVersion = d.name + "://1"
	return info, err
}

func (d *runtimeDefaults) StartSandbox(context.Context, *v1.Pod, provider.Inputs) ([]string, error) {
	return d.host.NodeIPs(), nil
}

func (d *runtimeDefaults) Addresses(*v1.Pod) []string { return d.host.NodeIPs() }

func (d *runtimeDefaults) LogDir(pod *v1.Pod) string {
	return filepath.Join(d.host.StateDir, "logs", string(pod.UID))
}

func (d *runtimeDefaults) RemoveLogs(pod *v1.Pod) error { return os.RemoveAll(d.LogDir(pod)) }

func (*runtimeDefaults) Unreachable() error                               { return nil }
func (*runtimeDefaults) HasSandbox(*v1.Pod) bool                          { return true }
func (*runtimeDefaults) StopSandbox(context.Context, types.UID) error     { return nil }
func (*runtimeDefaults) Sandboxes() ([]types.UID, error)                  { return nil, nil }
func (*runtimeDefaults) SandboxProblem(*v1.Pod, []string) string          { return "" }
func (*runtimeDefaults) ResetSandbox(context.Context, *v1.Pod) error      { return nil }
func (*runtimeDefaults) ExitInfo(Container) ExitInfo                      { return ExitInfo{} }
func (*runtimeDefaults) RemoveContainer(context.Context, Container) error { return nil }
func (*runtimeDefaults) Runs() ([]string, error)                          { return nil, nil }

// AwaitStart has nothing to wait for, as no start outlives the program.
func (d *runtimeDefaults) AwaitStart(ctx context.Context, id string) (bool, error) {
	state, err := d.runtime.Inspect(ctx, id)
	return err == nil && state.Phase != Absent, err
}

func (*runtimeDefaults) Usage(context.Context, []Container) (map[string]Usage, error) {
	return nil, nil
}

func (d *runtimeDefaults) PrepareVolume(context.Context, *v1.Pod, *v1.Volume, provider.Inputs) (FileTarget, error) {
	return FileTarget{}, d.unsupported("volumes, which need both a VolumePreparer and a Sandboxer")
}

func (d *runtimeDefaults) Resize(context.Context, Container) error {
	return d.unsupported("resizing")
}

func (d *runtimeDefaults) Exec(context.Context, Container, []string, provider.Streams) error {
	return d.unsupported("exec")
}

func (d *runtimeDefaults) Attach(context.Context, string, provider.Streams) error {
	return d.unsupported("attach")
}

func (d *runtimeDefaults) Dial(context.Context, *v1.Pod, int32) (io.ReadWriteCloser, error) {
	return nil, d.unsupported("port forwarding")
}

func (d *runtimeDefaults) unsupported(feature string) error {
	return fmt.Errorf("the %s runtime lacks %s: %w", d.name, feature, errors.ErrUnsupported)
}

func (*runtimeDefaults) RefreshSandbox(*v1.Pod, provider.Inputs) (bool, error) { return true, nil }
