// Package reset undoes all that an agent made on its host.
package reset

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
	"k8s.io/apimachinery/pkg/util/sets"

	"github.com/vkubelet/vkubelet/agent/config"
	"github.com/vkubelet/vkubelet/agent/statedir"
	"github.com/vkubelet/vkubelet/provider"
)

const (
	// stallTimeout is how long a reset waits for the next pod to be removed.
	stallTimeout = time.Minute
	retryPeriod  = time.Second
)

// Options is what Run needs.
type Options struct {
	Kinds   []provider.Kind
	Environ map[string]string
	// Out is told of each step that is done.
	Out io.Writer
	Log *slog.Logger
}

// Run ends the pods of a state directory, and removes all that its agent made
// on the host. It asks nothing of the API server. After an error it can be run
// again, as the directory's records go last.
func Run(ctx context.Context, opts Options) (err error) {
	path, err := config.StateDir(opts.Environ)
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
	i := slices.IndexFunc(opts.Kinds, func(kind provider.Kind) bool { return kind.Name == tenant.Provider })
	switch {
	case tenant == statedir.Tenant{}:
	case i < 0:
		return fmt.Errorf("%s belongs to the %s provider, which this program lacks: reset it with one that has it", path, tenant.Provider)
	case opts.Kinds[i].Capabilities.Remote():
		fmt.Fprintf(opts.Out, "The %s provider's pods run elsewhere, and are left as they are.\n", tenant.Provider)
	default:
		c, err := config.LoadForReset(opts.Kinds, opts.Environ, tenant)
		if err != nil {
			return err
		}
		if err := resetProvider(ctx, c, opts); err != nil {
			return err
		}
	}
	if err := stopHelpers(ctx, path, opts); err != nil {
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

// stopHelpers ends the processes of the hidden commands of every kind, because a systemd
// unit may have started one for a directory that no provider has used yet.
func stopHelpers(ctx context.Context, stateDir string, opts Options) error {
	stopped := sets.New[string]()
	for _, kind := range opts.Kinds {
		for _, command := range kind.Commands {
			if command.Stop == nil || stopped.Has(command.Name) {
				continue
			}
			if err := command.Stop(ctx, stateDir, opts.Log); err != nil {
				return err
			}
			stopped.Insert(command.Name)
		}
	}
	return nil
}

func resetProvider(ctx context.Context, c *config.Config, opts Options) error {
	observer := resetObserver{changed: make(chan struct{}, 1), log: opts.Log}
	p, err := c.ProviderSettings.Open(ctx, provider.Host{
		NodeName: c.NodeName,
		NodeIPs:  func() []string { return nil },
		Pods:     func() []*v1.Pod { return nil },
		Services: func() []*v1.Service { return nil },
		PodCIDRs: func() []string { return nil },
		StateDir: string(c.StateDir),
		Log:      opts.Log,
		Observer: observer,
	})
	if err != nil {
		return fmt.Errorf("cannot open the %s provider: %w", c.Provider, err)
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
		return fmt.Errorf("%s provider: %w", c.Provider, runErr)
	}
	if err != nil {
		return err
	}
	fmt.Fprintf(opts.Out, "Pods of node %s stopped and removed: %d.\n", c.NodeName, count)

	if resetter, ok := p.(provider.Resetter); ok {
		if err := resetter.Reset(ctx); err != nil {
			return fmt.Errorf("%s provider: %w", c.Provider, err)
		}
		fmt.Fprintf(opts.Out, "Removed what the %s provider had set up on this host.\n", c.Provider)
	}
	return nil
}

// removePods stops every pod with no grace period, and returns how many there were.
func removePods(ctx context.Context, p provider.Provider, changed <-chan struct{}) (int, error) {
	listed, err := p.List(ctx)
	if err != nil {
		return 0, fmt.Errorf("list the provider's pods: %w", err)
	}
	left := slices.Clone(listed)
	by := time.Now()
	stalled := time.NewTimer(stallTimeout)
	defer stalled.Stop()
	for {
		var failures error
		left = slices.DeleteFunc(left, func(uid types.UID) bool {
			removed, err := removeIfFinished(ctx, p, uid, by)
			if err != nil {
				failures = errors.Join(failures, fmt.Errorf("pod %s: %w", uid, err))
			}
			if removed {
				stalled.Reset(stallTimeout)
			}
			return removed
		})
		if len(left) == 0 {
			return len(listed), nil
		}
		var retry <-chan time.Time
		if failures != nil {
			retry = time.After(retryPeriod)
		}
		select {
		case <-changed:
		case <-retry:
		case <-stalled.C:
			return 0, errors.Join(fmt.Errorf("gave up after %s on the pods with the UIDs %v", stallTimeout, left), failures)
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
		o.log.Warn("the provider warns of a pod", "uid", event.Pod.UID, "reason", event.Reason, "message", event.Message)
	}
}
