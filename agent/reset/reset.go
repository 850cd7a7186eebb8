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
	"k8s.io/apimachinery/pkg/util/wait"

	"github.com/vkubelet/vkubelet/agent/config"
	"github.com/vkubelet/vkubelet/agent/statedir"
	"github.com/vkubelet/vkubelet/provider"
)

const (
	// stallTimeout is how long a reset waits for the next pod to be removed.
	stallTimeout = time.Minute
	pollPeriod   = 100 * time.Millisecond
)

// Options is what Run needs.
type Options struct {
	Program config.Program
	Environ map[string]string
	// Out gets a line for each finished step.
	Out io.Writer
	Log *slog.Logger
}

// Run ends the pods of a state directory, and removes all that its agent made
// on the host. It asks nothing of the API server. After an error it can be run
// again, as the state directory is emptied last.
func Run(ctx context.Context, opts Options) (err error) {
	path, err := config.StateDir(opts.Program, opts.Environ)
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
	i := slices.IndexFunc(opts.Program.Kinds, func(kind provider.Kind) bool { return kind.Name == tenant.Provider })
	switch {
	case tenant == statedir.Tenant{}:
	case i < 0:
		return fmt.Errorf("%s belongs to the %s provider, which this program lacks: reset it with one that has it", path, tenant.Provider)
	case opts.Program.Kinds[i].Capabilities.Remote():
		fmt.Fprintf(opts.Out, "The %s provider's pods run elsewhere, and are left as they are.\n", tenant.Provider)
	default:
		c, err := config.LoadForReset(opts.Program, opts.Environ, tenant)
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
	for _, kind := range opts.Program.Kinds {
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
	offline := noCluster{log: opts.Log}
	p, err := c.ProviderSettings.Open(ctx, provider.Host{
		NodeName: c.NodeName,
		NodeIPs:  func() []string { return nil },
		Pods:     func() []*v1.Pod { return nil },
		Services: func() []*v1.Service { return nil },
		PodCIDRs: func() []string { return nil },
		StateDir: string(c.StateDir),
		Log:      opts.Log,
		Observer: offline,
		Journal:  offline,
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
	if preparer, ok := p.(provider.ResetPreparer); ok {
		preparer.PrepareReset(running)
	}
	count, err := removePods(running, p)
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
func removePods(ctx context.Context, p provider.Provider) (int, error) {
	listed, err := p.List(ctx)
	if err != nil {
		return 0, fmt.Errorf("list the provider's pods: %w", err)
	}
	left := slices.Clone(listed)
	by := time.Now()
	lastRemoval := by
	err = wait.PollUntilContextCancel(ctx, pollPeriod, true, func(ctx context.Context) (bool, error) {
		var failures error
		left = slices.DeleteFunc(left, func(uid types.UID) bool {
			removed, err := removeIfFinished(ctx, p, uid, by)
			if err != nil {
				failures = errors.Join(failures, fmt.Errorf("pod %s: %w", uid, err))
			}
			if removed {
				lastRemoval = time.Now()
			}
			return removed
		})
		if time.Since(lastRemoval) > stallTimeout {
			return false, errors.Join(fmt.Errorf("gave up after %s on the pods with the UIDs %v", stallTimeout, left), failures)
		}
		return len(left) == 0, nil
	})
	if err != nil && ctx.Err() != nil {
		err = fmt.Errorf("interrupted with %d of %d pods left", len(left), len(listed))
	}
	return len(listed), err
}

func removeIfFinished(ctx context.Context, p provider.Provider, uid types.UID, by time.Time) (bool, error) {
	status, err := p.Stop(ctx, &v1.Pod{ObjectMeta: metav1.ObjectMeta{UID: uid}}, by)
	if err != nil || !status.Finished() {
		return false, err
	}
	err = p.Remove(ctx, uid)
	return err == nil, err
}

// noCluster is the provider's Observer and Journal while there is no API server. It logs Warning events.
type noCluster struct{ log *slog.Logger }

func (noCluster) PodChanged(types.UID) {}
func (noCluster) NodeChanged()         {}

func (n noCluster) Event(event provider.Event) {
	if event.Warning {
		n.log.Warn("the provider warns of a pod", "uid", event.Pod.UID, "reason", event.Reason, "message", event.Message)
	}
}

func (noCluster) Swap(context.Context, *v1.Pod, provider.Submission, provider.Submission) (provider.Submission, error) {
	return provider.Submission{}, errors.New("a reset does not contact the API server")
}
