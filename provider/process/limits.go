package process

import (
	"context"
	"errors"
	"fmt"
	"slices"

	"golang.org/x/sync/errgroup"
	v1 "k8s.io/api/core/v1"
	"k8s.io/apimachinery/pkg/types"

	"github.com/vkubelet/vkubelet/provider"
	"github.com/vkubelet/vkubelet/provider/supervisor"
	"github.com/vkubelet/vkubelet/provider/supervisor/cgroup"
)

// reasonNotEnforced is that of the event about a limit that this node cannot hold a container to.
const reasonNotEnforced = "LimitNotEnforced"

// limits holds pods to their resource limits. The kernel does so for a run that has a
// cgroup. The memory of any other run is watched, and so is every pod's disk space.
type limits struct {
	observer provider.Observer
	cgroups  cgroups
	memory   *memoryWatcher
	storage  *storageWatcher
}

func openLimits(r *hostRuntime) (*limits, error) {
	l := &limits{observer: r.host.Observer, cgroups: openCgroups(r), storage: &storageWatcher{r, newPoller()}}
	var err error
	if l.memory, err = openMemoryWatcher(r); err != nil {
		return nil, err
	}
	// A pod's sandbox is made before its cgroups and removed after them, unless someone has deleted it.
	known, err := r.Sandboxes()
	if err != nil {
		return nil, err
	}
	for _, uid := range l.cgroups.Pods() {
		if slices.Contains(known, uid) {
			continue
		}
		if err := l.cgroups.RemovePod(uid); err != nil {
			r.host.Log.Warn("could not remove the cgroup of a pod that is gone", "uid", uid, "error", err)
		}
	}
	return l, nil
}

// watch returns the provider, which looks after the pods while it runs.
func (l *limits) watch(pods *supervisor.Supervisor) provider.Provider {
	for _, active := range pods.Active() {
		for _, c := range active.Containers {
			l.reportUnenforced(c, nil)
		}
	}
	return &node{pods, l}
}

// node adds to the supervisor what concerns the host as a whole.
type node struct {
	*supervisor.Supervisor
	limits *limits
}

func (n *node) Run(ctx context.Context) error {
	tasks, ctx := errgroup.WithContext(ctx)
	tasks.Go(func() error { return n.Supervisor.Run(ctx) })
	tasks.Go(func() error { return n.limits.memory.run(ctx, n.Supervisor) })
	tasks.Go(func() error { return n.limits.storage.run(ctx, n.Supervisor) })
	return tasks.Wait()
}

// Sync may bring a pod-level limit, which changes no status.
func (n *node) Sync(ctx context.Context, pod *v1.Pod, in provider.Inputs) (provider.Status, error) {
	defer n.limits.notice(pod)
	return n.Supervisor.Sync(ctx, pod, in)
}

// Reset implements provider.Resetter.
func (n *node) Reset(context.Context) error { return n.limits.cgroups.Reset() }

// notice wakes the watchers that the pod may need.
func (l *limits) notice(pod *v1.Pod) {
	if slices.ContainsFunc(supervisor.PodContainers(pod), func(ctr supervisor.PodContainer) bool { return memoryLimit(pod, ctr.Resources) > 0 }) {
		l.memory.poller.wake()
	}
	l.storage.poller.wake()
}

// prepare returns the folders of the cgroups that a new run and its execs are to join.
func (l *limits) prepare(c supervisor.Container) (cgroups []string, err error) {
	cgroups, err = l.cgroups.AddContainer(c)
	lack, lacking := errors.AsType[noCgroupError](err)
	if err != nil && !lacking {
		return nil, err
	}
	l.reportUnenforced(c, lack.cause)
	return cgroups, nil
}

// execCgroups returns those of a run's cgroups that its execs can join. An agent that was
// started outside their delegated cgroup runs them with none, and watches their memory.
func (l *limits) execCgroups(ofRun []string) []string {
	if l.cgroups.admitsExecs() != nil {
		return nil
	}
	return ofRun
}

// reportUnenforced tells the pod of each limit that does not hold for the run. cause,
// if known, says why the run has no cgroup.
func (l *limits) reportUnenforced(c supervisor.Container, cause error) {
	limited := func(name v1.ResourceName) bool { return cgroup.ContainerLimit(c.Pod, c.Spec.Resources, name) > 0 }
	report := func(message string) {
		l.observer.Event(provider.Event{Pod: c.Pod, Container: c.Spec.Name, Warning: true, Reason: reasonNotEnforced, Message: message})
	}
	if limited(v1.ResourceCPU) {
		if cause == nil {
			cause = l.cgroups.whyCPUIsFree(c)
		}
		if cause != nil {
			report(fmt.Sprintf("The CPU limit of container %s is not enforced: %v", c.Spec.Name, cause))
		}
	}
	if limited(v1.ResourceMemory) && !knowsSharedMemory {
		report(fmt.Sprintf("The memory limit of container %s holds for each of its processes, and not for their sum: "+
			"this system does not say what they share", c.Spec.Name))
	}
}

func (l *limits) exitInfo(c supervisor.Container) supervisor.ExitInfo {
	used, _ := l.cgroups.Usage(c) // It may have no cgroup.
	return supervisor.ExitInfo{OOMKilled: l.cgroups.OOMKilled(c) || l.memory.kills.has(c), CPUNanoseconds: used.CPUNanoseconds}
}

func (l *limits) removeContainer(c supervisor.Container) error {
	return errors.Join(l.cgroups.RemoveContainer(c), l.memory.kills.remove(c))
}

func (l *limits) removePod(uid types.UID) error {
	return errors.Join(l.cgroups.RemovePod(uid), l.memory.kills.removePod(uid))
}

// Resize refuses a memory limit that would have the container killed at once.
func (r *hostRuntime) Resize(ctx context.Context, c supervisor.Container) error {
	resize := func() error { return r.limits.memory.checkFits(ctx, c) }
	if r.limits.cgroups.Holds(c) {
		resize = func() error { return r.limits.cgroups.Resize(c) }
	}
	if err := resize(); err != nil {
		return err
	}
	r.limits.reportUnenforced(c, nil)
	return nil
}
