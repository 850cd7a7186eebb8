package agent

import (
	"context"
	"errors"
	"fmt"
	"io"
	"io/fs"
	"log/slog"
	"slices"
	"time"

	v1 "k8s.io/api/core/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/types"

	"github.com/vkubelet/vkubelet/agent/statedir"
	"github.com/vkubelet/vkubelet/provider"
)

const (
	// resetTimeout is how long a reset waits when no pod makes way.
	resetTimeout = time.Minute
	resetRetry   = time.Second
)

// ResetOptions is what Reset needs.
type ResetOptions struct {
	Environ map[string]string
	Opener  func(*Config) provider.Open
	// StopKeeper ends the keeper of a state directory, if one runs.
	StopKeeper func(ctx context.Context, stateDir string) error
	// Out is told of each step that is done.
	Out io.Writer
	Log *slog.Logger
}

// Reset ends the pods of a state directory, and removes all that its agent made
// on the host. It asks nothing of the API server. After an error it can be run
// again, as the directory's records go last.
func Reset(ctx context.Context, opts ResetOptions) (err error) {
	path, err := StateDir(opts.Environ)
	if err != nil {
		return err
	}
	state, err := statedir.OpenExisting(path)
	switch {
	case errors.Is(err, fs.ErrNotExist):
		fmt.Fprintf(opts.Out, "Nothing to reset: no agent has state in %s.\n", path)
		return nil
	case errors.Is(err, statedir.ErrInUse):
		return fmt.Errorf("an agent is running on %s: stop it first", path)
	case err != nil:
		return err
	}
	defer func() { err = errors.Join(err, state.Close()) }()

	// Without a tenant, no provider has ever been opened here.
	tenant := state.Tenant()
	if ProviderName(tenant.Provider).remote() {
		fmt.Fprintf(opts.Out, "The %s provider's pods run elsewhere, and are left as they are.\n", tenant.Provider)
	} else if tenant != (statedir.Tenant{}) {
		config, err := loadResetConfig(opts.Environ, tenant)
		if err != nil {
			return err
		}
		if err := state.Migrate(); err != nil {
			return err
		}
		if err := resetProvider(ctx, config, opts); err != nil {
			return err
		}
	}
	if err := opts.StopKeeper(ctx, path); err != nil {
		return err
	}
	if err := state.Erase(); err != nil {
		return err
	}
	fmt.Fprintf(opts.Out, "Emptied %s.\n", path)
	if tenant.Node != "" {
		fmt.Fprintf(opts.Out, "The Node object stays in the cluster. To delete it, run: kubectl delete node %s\n", tenant.Node)
	}
	return nil
}

func resetProvider(ctx context.Context, config *Config, opts ResetOptions) error {
	observer := resetObserver{changed: make(chan struct{}, 1), log: opts.Log}
	p, err := opts.Opener(config)(ctx, provider.Host{
		NodeName: config.NodeName,
		NodeIP:   "127.0.0.1", // no pod starts, so none is told
		PodCIDRs: func() []string { return nil },
		StateDir: string(config.StateDir),
		Log:      opts.Log,
		Observer: observer,
	})
	if err != nil {
		return fmt.Errorf("cannot open the %s provider: %w", config.Provider, err)
	}

	running, end := context.WithCancel(ctx)
	returned := make(chan error, 1)
	go func() {
		defer end()
		returned <- p.Run(running)
	}()
	count, err := removePods(running, p, observer.changed)
	end()
	if runErr := <-returned; runErr != nil && !errors.Is(runErr, context.Canceled) {
		return fmt.Errorf("%s provider: %w", config.Provider, runErr)
	}
	if err != nil {
		return err
	}
	fmt.Fprintf(opts.Out, "Pods of node %s stopped and removed: %d.\n", config.NodeName, count)

	if resetter, ok := p.(provider.Resetter); ok {
		if err := resetter.Reset(ctx); err != nil {
			return fmt.Errorf("%s provider: %w", config.Provider, err)
		}
		fmt.Fprintf(opts.Out, "Removed what the %s provider had set up on this host.\n", config.Provider)
	}
	return nil
}

// removePods stops every pod with no grace period, and returns how many there were.
func removePods(ctx context.Context, p provider.Provider, changed <-chan struct{}) (int, error) {
	listed, err := p.List(ctx)
	if err != nil {
		return 0, fmt.Errorf("list the provider's pods: %w", err)
	}
	left, by := slices.Clone(listed), time.Now()
	stalled := time.NewTimer(resetTimeout)
	defer stalled.Stop()
	for {
		var failures error
		left = slices.DeleteFunc(left, func(uid types.UID) bool {
			removed, err := removeIfFinished(ctx, p, uid, by)
			if err != nil {
				failures = errors.Join(failures, fmt.Errorf("pod %s: %w", uid, err))
			}
			if removed {
				stalled.Reset(resetTimeout)
			}
			return removed
		})
		if len(left) == 0 {
			return len(listed), nil
		}
		var retry <-chan time.Time
		if failures != nil {
			retry = time.After(resetRetry)
		}
		select {
		case <-changed:
		case <-retry:
		case <-stalled.C:
			return 0, errors.Join(fmt.Errorf("gave up after %s on the pods with the UIDs %v", resetTimeout, left), failures)
		case <-ctx.Done():
			return 0, fmt.Errorf("interrupted with %d of %d pods left", len(left), len(listed))
		}
	}
}

func removeIfFinished(ctx context.Context, p provider.Provider, uid types.UID, by time.Time) (bool, error) {
	status, err := p.Stop(ctx, &v1.Pod{ObjectMeta: metav1.ObjectMeta{UID: uid}}, by)
	if err != nil || !status.Finished() {
		return false, err
	}
	err = p.Remove(ctx, uid)
	return err == nil, err
}

// resetObserver logs warnings, as no API server is there to take events.
type resetObserver struct {
	changed chan struct{}
	log     *slog.Logger
}

func (o resetObserver) PodChanged(types.UID) {
	select {
	case o.changed <- struct{}{}:
	default:
	}
}

func (resetObserver) NodeChanged() {}

func (o resetObserver) Event(event provider.Event) {
	if event.Warning {
		o.log.Warn(event.Message, "uid", event.Pod.UID, "reason", event.Reason)
	}
}
