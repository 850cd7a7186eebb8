// Package keeperruntime runs a supervisor's containers under the keeper, so that they
// outlive the agent. The keeper also writes their logs and serves `kubectl attach`.
//
// A runtime embeds a [Runner], and adds only CreateContainer, which says what to launch.
// The keeper is this same program, so the provider's Kind must list the keeper's command.
package keeperruntime

import (
	"cmp"
	"context"
	"errors"
	"log/slog"
	"math"
	"sync"
	"syscall"
	"time"

	"k8s.io/apimachinery/pkg/util/sets"
	"k8s.io/apimachinery/pkg/util/wait"

	"github.com/vkubelet/vkubelet/provider"
	"github.com/vkubelet/vkubelet/provider/supervisor"
	"github.com/vkubelet/vkubelet/provider/supervisor/keeper"
)

// Runner is all of a supervisor.Runtime but CreateContainer. It is also a
// supervisor.Attacher, a supervisor.HealthChecker and a supervisor.Recoverer.
type Runner struct {
	client *keeper.Client
	// changed is the callback of Watch, the only call in which the client uses it.
	changed func(id string)

	mu sync.Mutex
	// inLauncher holds the runs whose launchers have yet to start the command.
	inLauncher sets.Set[string]
}

// Open prepares the keeper's folder in the host's state directory. The keeper is started
// when it is needed, unless the options say that it is external.
func Open(host provider.Host, options supervisor.Options) (*Runner, error) {
	r := &Runner{inLauncher: sets.New[string]()}
	client, err := keeper.Open(keeper.Config{
		StateDir: host.StateDir,
		Log:      cmp.Or(host.Log, slog.New(slog.DiscardHandler)),
		Changed:  func(id string) { r.changed(id) },
		External: options.ExternalKeeper(),
	})
	if err != nil {
		return nil, err
	}
	r.client = client
	return r, nil
}

// Launch returns what CreateContainer must, for a run of the task. It takes the task's
// ID, log, stdin and terminal from the request.
func (r *Runner) Launch(request supervisor.Request, task keeper.Spec) supervisor.Launch {
	task.ID = request.ID
	task.LogPath, task.LogLimits = request.LogPath, request.LogLimits
	task.Stdin, task.StdinOnce, task.TTY = request.Spec.Stdin, request.Spec.StdinOnce, request.Spec.TTY
	return supervisor.Launch{Start: func(ctx context.Context) error { return r.client.Start(ctx, task) }}
}

// LaunchIndirectly is Launch for a task that is a launcher, which prepares the process and
// then starts the container's command. Until commandRuns reports that, the launcher may
// yet fail, so the run does not count as started.
func (r *Runner) LaunchIndirectly(request supervisor.Request, task keeper.Spec, commandRuns func() bool) supervisor.Launch {
	startLauncher := r.Launch(request, task).Start
	return supervisor.Launch{Start: func(ctx context.Context) error {
		r.setInLauncher(request.ID, true)
		defer r.setInLauncher(request.ID, false)
		// The task may run even though its start returned an error.
		return cmp.Or(startLauncher(ctx), r.awaitCommand(ctx, request.ID, commandRuns))
	}}
}

// awaitCommand polls, as a launcher sends no notice. It kills one that takes too long.
func (r *Runner) awaitCommand(ctx context.Context, id string, commandRuns func() bool) error {
	backoff := wait.Backoff{Duration: 2 * time.Millisecond, Factor: 1.25, Cap: 100 * time.Millisecond, Steps: math.MaxInt}
	err := backoff.DelayFunc().Until(ctx, true, true, func(context.Context) (bool, error) {
		if commandRuns() {
			return true, nil
		}
		state, err := r.client.State(id)
		return state.Phase != keeper.Running, err
	})
	if errors.Is(err, context.DeadlineExceeded) {
		ctx, cause := context.WithoutCancel(ctx), context.Cause(ctx)
		return errors.Join(cause, r.client.Kill(ctx, id))
	}
	return err
}

func (r *Runner) setInLauncher(id string, in bool) {
	r.mu.Lock()
	defer r.mu.Unlock()
	if in {
		r.inLauncher.Insert(id)
	} else {
		r.inLauncher.Delete(id)
	}
}

func (r *Runner) isInLauncher(id string) bool {
	r.mu.Lock()
	defer r.mu.Unlock()
	return r.inLauncher.Has(id)
}

// Inspect implements supervisor.Runtime. It reads the keeper's records, and needs no keeper.
func (r *Runner) Inspect(_ context.Context, id string) (supervisor.State, error) {
	// A launcher may begin or end during the read, so it is looked for before and after.
	wasInLauncher := r.isInLauncher(id)
	task, err := r.client.State(id)
	if err != nil {
		return supervisor.State{}, err
	}
	state := supervisor.State{
		PID: task.PID, StartedAt: task.StartedAt, FinishedAt: task.FinishedAt,
		ExitCode: task.ExitCode, Lost: task.Lost, StartError: task.StartError, DamagedRecord: task.Damage,
	}
	switch {
	case task.Phase == keeper.Exited:
		state.Phase = supervisor.Exited
	case task.Phase == keeper.Running && !wasInLauncher && !r.isInLauncher(id):
		state.Phase = supervisor.Running
	}
	return state, nil
}

// Signal implements supervisor.Runtime. With SIGKILL it waits for the run's end, so that a
// process which cannot be killed is reported.
func (r *Runner) Signal(ctx context.Context, id string, signal syscall.Signal) error {
	if signal == syscall.SIGKILL {
		return r.client.Kill(ctx, id)
	}
	return r.client.Signal(ctx, id, signal)
}

// Watch implements supervisor.Runtime. It starts a new keeper whenever one dies.
func (r *Runner) Watch(ctx context.Context, changed func(id string)) error {
	r.changed = changed
	return r.client.Run(ctx)
}

// Forget implements supervisor.Runtime.
func (r *Runner) Forget(ctx context.Context, id string) error { return r.client.Remove(ctx, id) }

// Attach implements supervisor.Attacher.
func (r *Runner) Attach(ctx context.Context, id string, streams provider.Streams) error {
	return r.client.Attach(ctx, id, streams)
}

// Unreachable implements supervisor.HealthChecker.
func (r *Runner) Unreachable() error { return r.client.Unreachable() }

// Runs implements supervisor.Recoverer.
func (r *Runner) Runs() ([]string, error) { return r.client.List() }

// AwaitStart implements supervisor.Recoverer.
func (r *Runner) AwaitStart(ctx context.Context, id string) (bool, error) {
	state, err := r.client.Settle(ctx, id)
	return err == nil && state.Phase != keeper.Absent, err
}
