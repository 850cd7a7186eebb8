//go:build linux

package container

import (
	"context"
	"errors"
	"fmt"
	"os"
	"path/filepath"
	"time"

	"golang.org/x/sync/errgroup"
	"golang.org/x/sync/singleflight"
	"golang.org/x/sys/unix"

	"github.com/vkubelet/vkubelet/provider"
	"github.com/vkubelet/vkubelet/provider/container/evict"
	"github.com/vkubelet/vkubelet/provider/container/image"
	"github.com/vkubelet/vkubelet/provider/container/network"
	"github.com/vkubelet/vkubelet/provider/container/routes"
	"github.com/vkubelet/vkubelet/provider/supervisor"
	"github.com/vkubelet/vkubelet/provider/supervisor/cgroup"
	"github.com/vkubelet/vkubelet/provider/supervisor/keeperruntime"
)

// Open implements provider.Settings.
func (s *Settings) Open(ctx context.Context, host provider.Host) (provider.Provider, error) {
	r, err := newRuntime(ctx, host, s)
	if err != nil {
		return nil, err
	}
	r.endAbandonedExecs()
	if r.pods, err = supervisor.Open(ctx, host, supervisor.Config{Name: "vkubelet", Runtime: r, Options: s.Supervisor}); err != nil {
		return nil, err
	}
	r.reportDamagedImages()
	r.evictor = evict.New(r.evictOptions())
	return &node{Supervisor: r.pods, Router: routes.Router{Network: r.network, Log: host.Log}, runtime: r}, nil
}

// node adds to the supervisor what concerns the host as a whole.
type node struct {
	*supervisor.Supervisor
	routes.Router
	runtime *ociRuntime
}

func (n *node) Run(ctx context.Context) error {
	tasks, ctx := errgroup.WithContext(ctx)
	for _, run := range []func(context.Context) error{n.Supervisor.Run, n.runtime.network.Run, n.runtime.evictor.Run} {
		tasks.Go(func() error { return run(ctx) })
	}
	if !n.runtime.settings.Network.Routes {
		tasks.Go(func() error {
			n.WithdrawUntilDone(ctx)
			return nil
		})
	}
	return tasks.Wait()
}

// Suspend also ends the pods' first processes, so that nothing of the pods keeps
// the host from unmounting its disks.
func (n *node) Suspend(ctx context.Context, by time.Time) error {
	err := n.Supervisor.Suspend(ctx, by)
	for _, active := range n.Active() {
		if len(active.Containers) == 0 {
			err = errors.Join(err, n.runtime.engine.remove(ctx, pauseID(active.Pod)))
		}
	}
	return err
}

// Reset implements provider.Resetter.
func (n *node) Reset(ctx context.Context) error {
	r := n.runtime
	return errors.Join(n.Withdraw(ctx), r.network.Reset(ctx), r.cgroups.Reset(), r.images.Reset(), removeMounted(r.runDir))
}

// ociRuntime is the supervisor.Runtime of OCI containers.
type ociRuntime struct {
	*keeperruntime.Runner
	host     provider.Host
	settings *Settings
	facts    hostFacts
	engine   engine
	images   *image.Store
	network  *network.Network
	cgroups  *cgroup.Tree
	evictor  *evict.Manager
	pods     *supervisor.Supervisor

	appArmor appArmor

	// runDir is a tmpfs, for all that a reboot makes void. Each pod has a bounded one inside it.
	runDir string
	// diskDir holds what pods write.
	diskDir string

	// These keep two volumes or containers of a pod from each making what they share.
	sandboxMaker, pauseStarter singleflight.Group

	mountCalls mountCalls
}

func newRuntime(ctx context.Context, host provider.Host, settings *Settings) (*ociRuntime, error) {
	program, err := settings.checkHost()
	if err != nil {
		return nil, err
	}
	// Mounts are found again by their real paths.
	state, err := filepath.EvalSymlinks(host.StateDir)
	if err != nil {
		return nil, err
	}
	r := &ociRuntime{host: host, settings: settings, runDir: filepath.Join(state, "run"), diskDir: filepath.Join(state, "sandboxes")}
	r.engine = engine{program: program, root: filepath.Join(r.runDir, "runtime")}
	if r.facts, err = readHostFacts(ctx, state, r.engine); err != nil {
		return nil, err
	}
	if err := os.MkdirAll(r.diskDir, 0o700); err != nil {
		return nil, err
	}
	if err := ensureTmpfs(r.runDir, unix.MS_NOSUID|unix.MS_NODEV, "mode=700"); err != nil {
		return nil, fmt.Errorf("%w; the container provider needs root with every capability, and cannot run in an unprivileged container", err)
	}
	if r.cgroups, err = cgroup.Open(cgroup.Options{
		Name: host.NodeName, PodPIDs: int64(settings.Cgroups.PodMaxPIDs), Capacity: r.facts.node.Capacity, Reserved: settings.reserved(),
	}); err != nil {
		return nil, err
	}
	if r.images, err = image.Open(filepath.Join(state, "images"), r.imageOptions(), host.Log); err != nil {
		return nil, err
	}
	if r.Runner, err = keeperruntime.Open(host, settings.Supervisor); err != nil {
		return nil, err
	}
	r.network, err = r.openNetwork(filepath.Join(state, "network"))
	return r, err
}

// The supervisor finds these by type assertion, which a changed signature would silently fail.
var _ interface {
	supervisor.Checker
	supervisor.NodeDescriber
	supervisor.Sandboxer
	supervisor.SandboxChecker
	supervisor.VolumePreparer
	supervisor.LogLocator
	supervisor.ExitReader
	supervisor.Cleaner
	supervisor.EnvRetainer
	supervisor.Resizer
	supervisor.Executor
	supervisor.Dialer
	supervisor.UsageReader
} = (*ociRuntime)(nil)
