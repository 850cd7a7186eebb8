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
	v1 "k8s.io/api/core/v1"
	"k8s.io/apimachinery/pkg/types"

	"github.com/vkubelet/vkubelet/provider"
	"github.com/vkubelet/vkubelet/provider/container/csi"
	"github.com/vkubelet/vkubelet/provider/container/devices"
	"github.com/vkubelet/vkubelet/provider/container/evict"
	"github.com/vkubelet/vkubelet/provider/container/image"
	"github.com/vkubelet/vkubelet/provider/container/network"
	"github.com/vkubelet/vkubelet/provider/container/plugins"
	"github.com/vkubelet/vkubelet/provider/container/routes"
	"github.com/vkubelet/vkubelet/provider/container/userns"
	"github.com/vkubelet/vkubelet/provider/supervisor"
	"github.com/vkubelet/vkubelet/provider/supervisor/cgroup"
	"github.com/vkubelet/vkubelet/provider/supervisor/hostinfo"
	"github.com/vkubelet/vkubelet/provider/supervisor/keeperruntime"
	"github.com/vkubelet/vkubelet/provider/supervisor/mount"
)

// Open implements provider.Settings.
func (s *Settings) Open(ctx context.Context, host provider.Host) (provider.Provider, error) {
	r, err := newRuntime(ctx, host, s)
	if err != nil {
		return nil, err
	}
	if err := r.openDevices(); err != nil {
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
	defer n.runtime.plugins.Close()
	tasks, ctx := errgroup.WithContext(ctx)
	for _, run := range []func(context.Context) error{n.Supervisor.Run, n.runtime.network.Run, n.runtime.evictor.Run, n.runtime.csi.Run, n.runtime.watchPlugins} {
		tasks.Go(func() error { return run(ctx) })
	}
	tasks.Go(func() error { return n.runtime.devices.Run(ctx) })
	tasks.Go(func() error { return n.runtime.servePodResources(ctx) })
	if !n.runtime.settings.Network.Routes {
		tasks.Go(func() error {
			n.WithdrawUntilDone(ctx)
			return nil
		})
	}
	return tasks.Wait()
}

// Suspend also ends the pods' pause containers, so that nothing of the pods keeps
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
	return errors.Join(n.Withdraw(ctx), r.network.Reset(ctx), r.cgroups.Reset(), r.images.Reset(), r.csi.Reset(), r.plugins.Reset(), mount.Remove(r.runDir))
}

// ociRuntime is the supervisor.Runtime of OCI containers.
type ociRuntime struct {
	*keeperruntime.Runner
	host     provider.Host
	settings *Settings
	facts    hostFacts
	// engine is the default one. It also runs every pause container.
	engine   engine
	handlers RuntimeHandlers
	images   *image.Store
	network  *network.Network
	cgroups  *cgroup.Tree
	evictor  *evict.Manager
	plugins  *plugins.Dir
	devices  *devices.Manager
	csi      *csi.Manager
	pods     *supervisor.Supervisor

	appArmor appArmor
	users    *userSupport
	idRanges *userns.Allocator

	// runDir is a tmpfs for state that must not survive a reboot. Each pod has a size-limited tmpfs inside it.
	runDir string
	// diskDir holds what pods write.
	diskDir string

	// These make a pod's folders and start its pause container once, though its volumes and containers ask concurrently.
	sandboxMaker, pauseStarter singleflight.Group

	mountCalls mount.Calls
}

func newRuntime(ctx context.Context, host provider.Host, settings *Settings) (*ociRuntime, error) {
	program, err := settings.checkHost()
	if err != nil {
		return nil, err
	}
	// The mount table lists paths without symlinks.
	state, err := filepath.EvalSymlinks(host.StateDir)
	if err != nil {
		return nil, err
	}
	r := &ociRuntime{host: host, settings: settings, runDir: filepath.Join(state, "run"), diskDir: filepath.Join(state, "sandboxes")}
	r.engine = engine{program: program, root: filepath.Join(r.runDir, "runtime")}
	r.handlers = withStockHandlers(settings.Handlers, program)
	if r.facts, err = readHostFacts(ctx, state, r.engine); err != nil {
		return nil, err
	}
	if err := os.MkdirAll(r.diskDir, 0o700); err != nil {
		return nil, err
	}
	if err := mount.EnsureTmpfs(r.runDir, unix.MS_NOSUID|unix.MS_NODEV, "mode=700"); err != nil {
		return nil, fmt.Errorf("%w; the container provider needs root with every capability, and cannot run in an unprivileged container", err)
	}
	r.users, r.idRanges = r.readUserSupport(ctx), r.newIDAllocator()
	if r.cgroups, err = cgroup.Open(cgroup.Options{
		Name: host.NodeName, PodPIDs: int64(settings.Cgroups.PodMaxPIDs), Capacity: r.facts.node.Capacity, Reserved: settings.reserved(),
	}); err != nil {
		return nil, err
	}
	if r.images, err = image.Open(filepath.Join(state, "images"), r.imageOptions(), host.Log); err != nil {
		return nil, err
	}
	r.plugins = plugins.Open(string(settings.KubeletDir), host.Log)
	if err := r.openCSI(); err != nil {
		return nil, err
	}
	if r.Runner, err = keeperruntime.Open(host, settings.Supervisor); err != nil {
		return nil, err
	}
	r.network, err = network.Open(settings.Network, network.Host{
		StateDir: filepath.Join(state, "network"), PodCIDRs: host.PodCIDRs, Changed: host.Observer.NodeChanged, Log: host.Log,
	})
	return r, err
}

// The supervisor finds these by type assertion, which a changed signature would silently fail.
var _ interface {
	supervisor.Checker
	supervisor.NodeDescriber
	supervisor.Sandboxer
	supervisor.SandboxChecker
	supervisor.SandboxRefresher
	supervisor.VolumePreparer
	supervisor.VolumeSuspender
	supervisor.LogLocator
	supervisor.ExitReader
	supervisor.Cleaner
	supervisor.EnvRetainer
	supervisor.Resizer
	supervisor.Executor
	supervisor.Dialer
	supervisor.UsageReader
} = (*ociRuntime)(nil)

func (r *ociRuntime) Node(ctx context.Context) (provider.NodeInfo, error) {
	info, err := hostinfo.Node(ctx, r.host.StateDir)
	if err != nil {
		return info, err
	}
	info.System.ContainerRuntimeVersion = r.facts.engineVersion
	info.Features = provider.Features{
		Runtime: &v1.NodeFeatures{SupplementalGroupsPolicy: new(true)},
		// The default handler has no name.
		Handlers: []v1.NodeRuntimeHandler{{Features: &v1.NodeRuntimeHandlerFeatures{
			RecursiveReadOnlyMounts: new(r.facts.recursiveReadOnly),
		}}},
		Declared: []string{"InPlacePodVerticalScalingInitContainers"},
	}
	info.Features.Handlers = r.withNamedHandlers(info.Features.Handlers)
	r.users.describe(info.Features.Handlers)
	info.ReachesClusterIPs = true
	info.Storage = r.csi.Storage()
	info.Images = r.images.List()
	if info.NotReady = r.engine.problem(); info.NotReady == nil {
		info.NotReady = r.network.Problem()
	}
	info.Reserved = v1.ResourceList{}
	for _, list := range []v1.ResourceList{r.settings.reserved(), r.settings.Eviction.Reserved(info.Capacity)} {
		for name, quantity := range list {
			sum := info.Reserved[name]
			sum.Add(quantity)
			info.Reserved[name] = sum
		}
	}
	r.devices.Describe(&info)
	info.MemoryPressure, info.DiskPressure = r.evictor.Pressure()
	return info, nil
}

func (r *ociRuntime) imageOptions() image.Options {
	options := image.Options{Registry: r.settings.Images}
	// The Node lists its images, for the scheduler.
	options.Changed = r.host.Observer.NodeChanged
	options.Needed = r.neededImages
	options.Threshold = func(capacity image.Space) image.Space {
		return image.Space{Bytes: r.settings.Eviction.Disk(capacity.Bytes), Inodes: r.settings.Eviction.Inodes(capacity.Inodes)}
	}
	return options
}

func (r *ociRuntime) neededImages() (names []string) {
	for _, active := range r.pods.Active() {
		// A pod that comes back offline runs these, though their tags may have moved.
		names = append(names, active.ImageIDs...)
		names = append(names, r.volumeImages(active.Pod)...)
		for _, ctr := range supervisor.PodContainers(active.Pod) {
			names = append(names, ctr.Image)
		}
	}
	return names
}

// reportDamagedImages records an event for each running container whose image was set aside as damaged.
func (r *ociRuntime) reportDamagedImages() {
	for _, active := range r.pods.Active() {
		for _, c := range active.Containers {
			if r.images.IsOrphan(c.ID) {
				r.host.Observer.Event(provider.Event{
					Pod: c.Pod, Container: c.Spec.Name, Warning: true, Reason: supervisor.ReasonDamagedRecord,
					Message: "The record of the container's image was damaged, and was set aside. The container goes on; its next start may need the registry",
				})
			}
		}
	}
}

func (r *ociRuntime) evictOptions() evict.Options {
	return evict.Options{
		Thresholds: r.settings.Eviction,
		Measure:    func() (evict.Supplies, error) { return evict.MeasureHost(r.diskDir, r.cgroups.MemoryAvailable) },
		Pods:       r.pods,
		Meter:      r.cgroups,
		Folders: evict.Folders{
			Disk:     r.diskDir,
			Sandbox:  func(uid types.UID) string { return r.podDirs(uid).disk },
			EmptyDir: func(uid types.UID, volume string) string { return filepath.Join(r.podDirs(uid).emptyDirs(), volume) },
			Tmpfs:    func(uid types.UID) string { return r.podDirs(uid).run },
			Logs:     r.LogDir,
			Writable: r.images.WritableDir,
		},
		Collect: r.images.Collect,
		Pulling: func() (bytes, inodes int64) {
			taken := r.images.Pulling()
			return taken.Bytes, taken.Inodes
		},
		RemoveLog: r.removeDeadLog,
		Changed:   r.host.Observer.NodeChanged,
		Log:       r.host.Log,
	}
}
