package process

import (
	"context"
	"errors"
	"fmt"
	"maps"
	"slices"
	"time"

	"golang.org/x/sync/errgroup"
	v1 "k8s.io/api/core/v1"
	"k8s.io/apimachinery/pkg/types"

	"github.com/vkubelet/vkubelet/provider"
	"github.com/vkubelet/vkubelet/provider/supervisor"
	"github.com/vkubelet/vkubelet/provider/supervisor/cgroup"
	"github.com/vkubelet/vkubelet/provider/supervisor/meter"
	"github.com/vkubelet/vkubelet/provider/supervisor/storage"
)

// reasonNotEnforced is that of the event about a limit that this node cannot enforce.
const reasonNotEnforced = "LimitNotEnforced"

// limits enforces pods' resource limits. The kernel does so for a run that has a cgroup.
// The agent polls the memory of any other run, and the disk usage of every pod.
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

// processProvider is the supervisor, together with the watchers that enforce limits.
type processProvider struct {
	*supervisor.Supervisor
	limits *limits
	disks  storage.Cache
}

func (p *processProvider) Run(ctx context.Context) error {
	tasks, ctx := errgroup.WithContext(ctx)
	tasks.Go(func() error { return p.Supervisor.Run(ctx) })
	tasks.Go(func() error { return p.limits.memory.run(ctx, p.Supervisor) })
	tasks.Go(func() error { return p.limits.storage.run(ctx, p.Supervisor) })
	return tasks.Wait()
}

// Sync wakes the watchers itself, as a new pod-level limit changes no status.
func (p *processProvider) Sync(ctx context.Context, pod *v1.Pod, in provider.Inputs) (provider.Status, error) {
	defer p.limits.wakeWatchers(pod)
	return p.Supervisor.Sync(ctx, pod, in)
}

// Reset implements provider.Resetter.
func (p *processProvider) Reset(context.Context) error { return p.limits.cgroups.Reset() }

// wakeWatchers wakes the watchers that the pod may need.
func (l *limits) wakeWatchers(pod *v1.Pod) {
	if slices.ContainsFunc(supervisor.PodContainers(pod), func(ctr supervisor.PodContainer) bool { return memoryLimit(pod, ctr.Resources) > 0 }) {
		l.memory.poller.wake()
	}
	l.storage.poller.wake()
}

// prepare returns the folders of the cgroups that a new run and its execs are to join.
func (l *limits) prepare(c supervisor.Container) (cgroups []string, err error) {
	cgroups, err = l.cgroups.AddContainer(c)
	noCgroup, unavailable := errors.AsType[noCgroupError](err)
	if err != nil && !unavailable {
		return nil, err
	}
	l.reportUnenforced(c, noCgroup.cause)
	return cgroups, nil
}

// reportUnenforced records an event for each limit that is not enforced for the run. cause,
// if known, says why the run has no cgroup.
func (l *limits) reportUnenforced(c supervisor.Container, cause error) {
	limited := func(name v1.ResourceName) bool { return cgroup.ContainerLimit(c.Pod, c.Spec.Resources, name) > 0 }
	report := func(message string) {
		l.observer.Event(provider.Event{Pod: c.Pod, Container: c.Spec.Name, Warning: true, Reason: reasonNotEnforced, Message: message})
	}
	if limited(v1.ResourceCPU) {
		if cause == nil {
			cause = l.cgroups.whyCPUUnlimited(c)
		}
		if cause != nil {
			report(fmt.Sprintf("The CPU limit of container %s is not enforced: %v", c.Spec.Name, cause))
		}
	}
	if limited(v1.ResourceMemory) && !meter.KnowsSharedMemory {
		report(fmt.Sprintf("The memory limit of container %s holds for each of its processes, and not for their sum: "+
			"this system does not say what they share", c.Spec.Name))
	}
}

// Resize refuses a memory limit that would have the container killed at once.
func (r *hostRuntime) Resize(ctx context.Context, c supervisor.Container) error {
	var err error
	if r.limits.cgroups.Holds(c) {
		err = r.limits.cgroups.Resize(c)
	} else {
		err = r.limits.memory.checkFits(ctx, c)
	}
	if err == nil {
		r.limits.reportUnenforced(c, nil)
	}
	return err
}

// cgroups manages the pods' cgroups, if the host has any. The exported methods are cgroup.HostTree's.
type cgroups interface {
	// AddContainer returns a noCgroupError for a run that must do without.
	AddContainer(c supervisor.Container) (dirs []string, err error)
	Holds(c supervisor.Container) bool
	Resize(c supervisor.Container) error
	Usage(c supervisor.Container) (supervisor.Usage, error)
	OOMKilled(c supervisor.Container) bool
	RemoveContainer(c supervisor.Container) error
	Pods() []types.UID
	RemovePod(uid types.UID) error
	Reset() error
	// admitsExecs says why the agent's own children could not join a cgroup.
	admitsExecs() error
	// whyCPUUnlimited is nil if a CPU limit is enforced for the run.
	whyCPUUnlimited(c supervisor.Container) error
}

// noCgroupError says why a run can have no cgroup.
type noCgroupError struct{ cause error }

func (e noCgroupError) Error() string { return e.cause.Error() }

// noCgroups is the implementation for a host that offers none.
type noCgroups struct{ cause error }

func (n noCgroups) AddContainer(supervisor.Container) ([]string, error) {
	return nil, noCgroupError(n)
}

func (n noCgroups) Usage(supervisor.Container) (supervisor.Usage, error) {
	return supervisor.Usage{}, n.cause
}

func (n noCgroups) Resize(supervisor.Container) error          { return n.cause }
func (n noCgroups) admitsExecs() error                         { return n.cause }
func (n noCgroups) whyCPUUnlimited(supervisor.Container) error { return n.cause }
func (noCgroups) Holds(supervisor.Container) bool              { return false }
func (noCgroups) OOMKilled(supervisor.Container) bool          { return false }
func (noCgroups) RemoveContainer(supervisor.Container) error   { return nil }
func (noCgroups) Pods() []types.UID                            { return nil }
func (noCgroups) RemovePod(types.UID) error                    { return nil }
func (noCgroups) Reset() error                                 { return nil }

// poller repeats a check of something that offers no watch, and pauses while no pod needs it.
type poller struct{ woken chan struct{} }

func newPoller() poller { return poller{make(chan struct{}, 1)} }

// wake resumes a paused poller.
func (p poller) wake() {
	select {
	case p.woken <- struct{}{}:
	default:
	}
}

// poll calls check until ctx ends. After a check that returns false, the next waits for wake.
func (p poller) poll(ctx context.Context, period time.Duration, check func() (needed bool)) {
	for {
		if !check() {
			select {
			case <-p.woken:
			case <-ctx.Done():
				return
			}
		}
		select {
		case <-time.After(period):
		case <-ctx.Done():
			return
		}
	}
}

// measureThrottle holds when each pod may next be measured. A pod with a million files or
// thousands of processes is measured less often, so that it costs little and delays no other's check.
type measureThrottle map[types.UID]time.Time

// ifDue calls measure, and then skips the pod for several times as long as that took.
func (t measureThrottle) ifDue(pod types.UID, measure func()) {
	const factor, longest = 5, time.Minute
	began := time.Now()
	if began.Before(t[pod]) {
		return
	}
	measure()
	t[pod] = time.Now().Add(min(factor*time.Since(began), longest))
}

func (t measureThrottle) prune() {
	now := time.Now()
	maps.DeleteFunc(t, func(_ types.UID, end time.Time) bool { return now.After(end) })
}
