package process

import (
	"context"
	"errors"
	"fmt"
	"maps"
	"os"
	"path/filepath"
	"slices"
	"sync"
	"time"

	v1 "k8s.io/api/core/v1"
	"k8s.io/apimachinery/pkg/types"

	"github.com/vkubelet/vkubelet/provider/supervisor"
	"github.com/vkubelet/vkubelet/provider/supervisor/cgroup"
	"github.com/vkubelet/vkubelet/provider/supervisor/meter"
	"github.com/vkubelet/vkubelet/provider/supervisor/storage"
)

const (
	// killTimeout keeps a run that is slow to die from delaying the checks of others.
	killTimeout = 2 * time.Second
	// sharedFilesTimeout bounds the walk of one pod's files in /dev/shm.
	sharedFilesTimeout = 100 * time.Millisecond
)

// memoryWatcher kills the runs that exceed a memory limit and have no cgroup.
type memoryWatcher struct {
	runtime *hostRuntime
	poller  poller
	kills   *oomKills
	// throttle is used only by run.
	throttle measureThrottle
}

func openMemoryWatcher(r *hostRuntime) (*memoryWatcher, error) {
	kills, err := openOOMKills(r.host.StateDir)
	return &memoryWatcher{runtime: r, poller: newPoller(), kills: kills, throttle: measureThrottle{}}, err
}

// watches is false for a pod whose limits the kernel enforces, as all its runs and their execs have cgroups.
func (w *memoryWatcher) watches(p supervisor.ActivePod) bool {
	limited := func(c supervisor.Container) bool {
		return memoryLimit(p.Pod, c.Spec.Resources) > 0 || memoryLimit(p.Pod, p.Resources[c.Spec.Name]) > 0
	}
	cgroups := w.runtime.limits.cgroups
	hasNoCgroup := func(c supervisor.Container) bool { return !cgroups.Holds(c) }
	return slices.ContainsFunc(p.Containers, limited) && (slices.ContainsFunc(p.Containers, hasNoCgroup) || cgroups.admitsExecs() != nil)
}

func memoryLimit(pod *v1.Pod, own v1.ResourceRequirements) uint64 {
	return uint64(cgroup.ContainerLimit(pod, own, v1.ResourceMemory))
}

// podMemoryLimit is zero if there is none. Like a pod's cgroup, it falls only once its containers' limits have.
func podMemoryLimit(p supervisor.ActivePod) uint64 {
	limit := uint64(cgroup.PodMemoryLimit(p.Pod))
	if limit == 0 || memoryLimit(p.Pod, v1.ResourceRequirements{}) > 0 {
		return limit
	}
	var promised uint64
	for _, c := range p.Containers {
		own := memoryLimit(p.Pod, p.Resources[c.Spec.Name])
		if own == 0 && memoryLimit(p.Pod, c.Spec.Resources) > 0 {
			return 0
		}
		promised += own
	}
	return max(limit, promised)
}

// checkFits fails if the run has outgrown the limit of its spec.
func (w *memoryWatcher) checkFits(ctx context.Context, c supervisor.Container) error {
	limit := memoryLimit(c.Pod, c.Spec.Resources)
	if limit == 0 {
		return nil
	}
	trees, err := w.runtime.processesOf([]supervisor.Container{c})
	if err != nil {
		return err
	}
	if used := measureTree(ctx, c.Pod.UID, trees[0]).Memory().AtLeast; used >= limit {
		return fmt.Errorf("attempting to set container %q memory limit (%d) below current usage (%d)", c.Spec.Name, limit, used)
	}
	return nil
}

func (w *memoryWatcher) run(ctx context.Context, pods *supervisor.Supervisor) error {
	w.poller.poll(ctx, meter.MemoryPeriod, func() bool {
		watched := slices.DeleteFunc(pods.Active(), func(p supervisor.ActivePod) bool { return !w.watches(p) })
		for _, victim := range w.findVictims(ctx, watched) {
			w.kill(ctx, pods, victim)
		}
		return len(watched) > 0
	})
	return nil
}

// podProcesses holds the processes of each of a pod's containers.
type podProcesses struct {
	supervisor.ActivePod
	trees [][]int
	// sharedFiles is the size of the pod's files in /dev/shm.
	sharedFiles uint64
}

// measureSharedFiles may count only some of a great many files, as other pods wait.
func (w *memoryWatcher) measureSharedFiles(ctx context.Context, pod *v1.Pod) uint64 {
	ctx, cancel := context.WithTimeout(ctx, sharedFilesTimeout)
	defer cancel()
	return uint64(storage.Measure(ctx, append(w.runtime.ownedIn(pod.UID, sharedMemoryDir), w.runtime.scratch(pod).shm)...).Bytes)
}

func (w *memoryWatcher) findVictims(ctx context.Context, pods []supervisor.ActivePod) []supervisor.Container {
	var containers []supervisor.Container
	for _, p := range pods {
		containers = append(containers, p.Containers...)
	}
	trees, err := w.runtime.processesOf(containers)
	if err != nil {
		w.runtime.host.Log.Warn("cannot watch the pods' memory", "error", err)
		return nil
	}
	var suspects []podProcesses
	w.throttle.prune()
	for _, active := range pods {
		own := trees[:len(active.Containers)]
		trees = trees[len(own):]
		w.throttle.ifDue(active.Pod.UID, func() {
			if p := (podProcesses{active, own, w.measureSharedFiles(ctx, active.Pod)}); len(p.overLimit(ctx)) > 0 {
				suspects = append(suspects, p)
			}
		})
	}
	if len(suspects) == 0 {
		return nil
	}
	select {
	case <-time.After(meter.ConfirmDelay):
	case <-ctx.Done():
		return nil
	}
	var victims []supervisor.Container
	for _, p := range suspects {
		victims = append(victims, p.overLimit(ctx)...)
	}
	return victims
}

// overLimit returns the containers that exceed their limits or, if only the pod
// exceeds its own, the largest.
func (p podProcesses) overLimit(ctx context.Context) (victims []supervisor.Container) {
	podLimit := podMemoryLimit(p.ActivePod)
	limits, trees := make([]uint64, len(p.trees)), make([]meter.Tree, len(p.trees))
	atMost := p.sharedFiles
	suspect := false
	for i, c := range p.Containers {
		limits[i] = memoryLimit(p.Pod, p.Resources[c.Spec.Name])
		trees[i] = measureTree(ctx, p.Pod.UID, p.trees[i])
		atMost += trees[i].Resident()
		suspect = suspect || exceeds(trees[i].Resident(), limits[i])
	}
	// Most pods are within their limits even if shared pages count each time, and that is cheap to see.
	if !suspect && !exceeds(atMost, podLimit) {
		return nil
	}
	used := make([]uint64, len(trees))
	var total, mapped uint64
	for i, tree := range trees {
		used[i] = tree.Memory().AtLeast
		total += used[i]
		mapped += tree.Shared()
		if exceeds(used[i], limits[i]) {
			victims = append(victims, p.Containers[i])
		}
	}
	// What is mapped of the files has been counted already.
	total += p.sharedFiles - min(p.sharedFiles, mapped)
	if len(victims) == 0 && exceeds(total, podLimit) {
		victims = append(victims, p.Containers[slices.Index(used, slices.Max(used))])
	}
	return victims
}

func exceeds(used, limit uint64) bool { return limit > 0 && used > limit }

func (w *memoryWatcher) kill(ctx context.Context, pods *supervisor.Supervisor, c supervisor.Container) {
	log := w.runtime.host.Log.With("pod", c.Pod.Namespace+"/"+c.Pod.Name, "container", c.Spec.Name)
	if err := w.kills.add(c); err != nil {
		log.Warn("only this agent will know why the container was killed", "error", err)
	}
	log.Warn("killing a container that exceeds a memory limit")
	ctx, cancel := context.WithTimeout(ctx, killTimeout)
	defer cancel()
	if err := pods.Kill(ctx, c); err != nil {
		log.Warn("the container has not ended; retrying", "error", err)
	}
}

// oomKills holds the runs that were killed for their memory, as a cgroup would. The next
// agent may be the one that sees such a run end, so each has an empty file.
type oomKills struct {
	dir string

	mu sync.Mutex
	// runs gives the pod of each run that this agent killed, for when the disk is full.
	runs map[string]types.UID
}

func openOOMKills(stateDir string) (*oomKills, error) {
	k := &oomKills{dir: filepath.Join(stateDir, "oomkills"), runs: map[string]types.UID{}}
	return k, os.MkdirAll(k.dir, 0o700)
}

func (k *oomKills) file(c supervisor.Container) string {
	return filepath.Join(k.dir, string(c.Pod.UID), c.ID)
}

func (k *oomKills) add(c supervisor.Container) error {
	k.mu.Lock()
	k.runs[c.ID] = c.Pod.UID
	k.mu.Unlock()
	return errors.Join(os.MkdirAll(filepath.Dir(k.file(c)), 0o700), os.WriteFile(k.file(c), nil, 0o600))
}

func (k *oomKills) has(c supervisor.Container) bool {
	_, err := os.Stat(k.file(c))
	k.mu.Lock()
	defer k.mu.Unlock()
	return err == nil || k.runs[c.ID] != ""
}

func (k *oomKills) remove(c supervisor.Container) error {
	k.mu.Lock()
	delete(k.runs, c.ID)
	k.mu.Unlock()
	return os.RemoveAll(k.file(c))
}

func (k *oomKills) removePod(uid types.UID) error {
	k.mu.Lock()
	maps.DeleteFunc(k.runs, func(_ string, pod types.UID) bool { return pod == uid })
	k.mu.Unlock()
	return os.RemoveAll(filepath.Join(k.dir, string(uid)))
}
