//go:build linux

package cgroup

import (
	"cmp"
	"errors"
	"fmt"
	"os"
	"path"
	"strconv"
	"time"

	"github.com/moby/sys/userns"
	"github.com/opencontainers/runtime-spec/specs-go"
	"golang.org/x/sys/unix"
	v1 "k8s.io/api/core/v1"

	"github.com/vkubelet/vkubelet/provider/podspec"
	"github.com/vkubelet/vkubelet/provider/supervisor/timing"
)

// EnsurePod makes the pod's group, or brings it up to date. It lowers a limit only
// as far as the running containers' own limits and the memory in use allow.
func (t *Tree) EnsurePod(pod *v1.Pod) error {
	defer timing.CreateCgroup.Record(time.Now())
	if err := checkUID(pod.UID); err != nil {
		return err
	}
	t.mu.Lock()
	defer t.mu.Unlock()
	group := t.podGroup(pod)
	err := t.fs.create(group)
	// A program that removes empty groups on the host may have removed the tree.
	if errors.Is(err, os.ErrNotExist) {
		err = cmp.Or(t.createTop(), t.limitTop(), t.fs.create(group))
	}
	if err == nil {
		err = t.reconcilePod(pod)
	}
	if err != nil && !isInUse(err) {
		return fmt.Errorf("setting up the pod's cgroup: %w", err)
	}
	return nil
}

// Resize gives a running container the resources of its spec. Call it for each
// container that changed: the pod's limits rise before the first and fall after the last.
func (t *Tree) Resize(pod *v1.Pod, c *v1.Container, id string) error {
	defer timing.UpdateCgroup.Record(time.Now())
	t.mu.Lock()
	defer t.mu.Unlock()
	group := t.ContainerPath(pod, id)
	current, err := t.fs.limits(group)
	if err != nil {
		return err
	}
	want := containerLimits(pod, c)
	want.pids = current.pids
	if err := t.checkFits(group, fmt.Sprintf("container %q", c.Name), current.memory, want.memory); err != nil {
		return err
	}
	if err := t.reconcilePod(pod); err != nil && !isInUse(err) {
		return err
	}
	if err := t.fs.change(group, current, want); err != nil {
		return err
	}
	return t.reconcilePod(pod)
}

// reconcilePod moves the pod's group as near to its spec as is safe now. An inUseError
// means that all but the memory limit was set.
func (t *Tree) reconcilePod(pod *v1.Pod) error {
	group := t.podGroup(pod)
	current, err := t.fs.limits(group)
	if err != nil {
		return err
	}
	want := podLimits(pod, t.podPIDs)
	if want.quota < current.quota {
		want.quota = max(want.quota, min(current.quota, t.containersLimit(pod, v1.ResourceCPU, t.fs.quotaFile)))
	}
	if want.memory < current.memory {
		want.memory = max(want.memory, min(current.memory, t.containersLimit(pod, v1.ResourceMemory, t.fs.memoryFile)))
	}
	tooLow := t.checkFits(group, "pod", current.memory, want.memory)
	if tooLow != nil {
		want.memory = current.memory
	}
	if err := t.fs.change(group, current, want); err != nil {
		return err
	}
	if podspec.QOSClass(pod) == v1.PodQOSBurstable && t.shares[pod.UID] != want.shares {
		t.shares[pod.UID] = want.shares
		if err := t.updateBurstableShares(); err != nil {
			delete(t.shares, pod.UID)
			return err
		}
	}
	return tooLow
}

// containersLimit is the lowest limit for the pod that covers the limits of its containers' groups.
func (t *Tree) containersLimit(pod *v1.Pod, name v1.ResourceName, limitFile func(group string) string) int64 {
	// The pause process and ephemeral containers never have limits.
	exempt := len(pod.Spec.EphemeralContainers)
	if hasPause(pod) {
		exempt++
	}
	var sum, largest int64
	parent := t.podGroup(pod)
	// Errors here mean that a container's group has just gone.
	dirs, _ := subfolders(t.fs.dir(string(name), parent))
	for _, dir := range dirs {
		limit, err := readNumber(limitFile(path.Join(parent, path.Base(dir))))
		if err != nil {
			continue
		}
		// v1 holds a parent to the quota of a child even when that has ended.
		if limit != unlimited && name == v1.ResourceCPU && !t.fs.unified {
			largest = max(largest, limit)
		}
		switch {
		case !populated(dir):
		case limit == unlimited && exempt > 0:
			exempt--
		default:
			sum = saturatingAdd(sum, limit)
			largest = max(largest, limit)
		}
	}
	// Containers that share a limit of the pod's may each be set to all of it.
	if amountOf(podLevel(pod).Limits, name) > 0 {
		return largest
	}
	if name == v1.ResourceMemory && sum > 0 && hasPause(pod) {
		sum = saturatingAdd(sum, pauseMemory)
	}
	return max(sum, largest)
}

// populated counts a group with children as in use: a container may have moved its processes there.
func populated(dir string) bool {
	if pids, _ := processes(dir); len(pids) > 0 {
		return true
	}
	children, _ := subfolders(dir)
	return len(children) > 0
}

// inUseError refuses a memory limit that would have the kernel kill something.
type inUseError struct {
	subject     string
	limit, used int64
}

func (e *inUseError) Error() string {
	return fmt.Sprintf("attempting to set %s memory limit (%d) below current usage (%d)", e.subject, e.limit, e.used)
}

func isInUse(err error) bool {
	return errors.As(err, new(*inUseError))
}

// checkFits goes by the working set, since the kernel drops idle cache to meet a limit.
func (t *Tree) checkFits(group, subject string, from, to int64) error {
	if to >= from {
		return nil
	}
	used, err := t.fs.memory(group)
	if err != nil {
		return err
	}
	if int64(used.WorkingSetBytes) >= to {
		return &inUseError{subject: subject, limit: to, used: int64(used.WorkingSetBytes)}
	}
	return nil
}

// Resources is the part of a container's OCI spec that sets its limits. It is never nil.
func (t *Tree) Resources(pod *v1.Pod, c *v1.Container) *specs.LinuxResources {
	l := containerLimits(pod, c)
	r := &specs.LinuxResources{CPU: &specs.LinuxCPU{}}
	if l.quota != unlimited {
		r.CPU.Quota, r.CPU.Period = &l.quota, new(uint64(period))
	}
	if l.memory != unlimited {
		r.Memory = &specs.LinuxMemory{Limit: &l.memory}
	}
	if !t.fs.unified {
		r.CPU.Shares = new(uint64(l.shares))
		if r.Memory != nil && t.fs.swap {
			r.Memory.Swap = new(l.memory)
		}
		return r
	}
	// Runtimes differ in how they turn shares into a weight, and Resize must agree with them.
	r.Unified = map[string]string{"cpu.weight": strconv.FormatInt(weightOf(l.shares), 10), "memory.oom.group": "1"}
	if t.fs.swap {
		r.Unified["memory.swap.max"] = "0"
	}
	return r
}

// OOMScoreAdj is the kubelet's value for the container, or the lowest that this process may set.
func (t *Tree) OOMScoreAdj(pod *v1.Pod, c *v1.Container) int {
	return max(oomScore(pod, c, t.memoryCapacity), t.leastOOMScore)
}

// leastOOMScore is this process's own, unless it has the privilege to go lower.
func leastOOMScore() (int, error) {
	var sets [2]unix.CapUserData
	if err := unix.Capget(&unix.CapUserHeader{Version: unix.LINUX_CAPABILITY_VERSION_3}, &sets[0]); err != nil {
		return 0, fmt.Errorf("reading this process's capabilities: %w", err)
	}
	if sets[0].Effective&(1<<unix.CAP_SYS_RESOURCE) != 0 && !userns.RunningInUserNS() {
		return -1000, nil
	}
	text, err := readText("/proc/self/oom_score_adj")
	if err != nil {
		return 0, err
	}
	return strconv.Atoi(text)
}
