//go:build linux

package cgroup

import (
	"errors"
	"fmt"
	"math"
	"os"
	"path"
	"path/filepath"
	"strconv"
	"strings"
	"sync"
	"time"

	"golang.org/x/sys/unix"
	v1 "k8s.io/api/core/v1"
	"k8s.io/apimachinery/pkg/types"
	"k8s.io/apimachinery/pkg/util/wait"

	"github.com/vkubelet/vkubelet/provider/podspec"
	"github.com/vkubelet/vkubelet/provider/supervisor"
	"github.com/vkubelet/vkubelet/provider/supervisor/timing"
)

const (
	topPrefix  = "/vkubelet-"
	burstable  = "burstable"
	bestEffort = "besteffort"
	podPrefix  = "pod"
)

// Tree is a node's cgroups. It is safe for concurrent use.
type Tree struct {
	fs  cgroupfs
	top string
	// all limits the pods together.
	all            limits
	podPIDs        int64
	memoryCapacity int64
	leastOOMScore  int

	// mu orders changes to limits, and guards shares.
	mu sync.Mutex
	// shares holds those of each burstable pod.
	shares map[types.UID]int64
}

// Open makes the top and QoS groups, or adopts those of an earlier agent.
func Open(options Options) (*Tree, error) {
	return open(cgroupfs{root: mountPoint, unified: isUnified(mountPoint)}, options)
}

func open(fs cgroupfs, options Options) (*Tree, error) {
	if options.Name == "" || strings.Contains(options.Name, "/") {
		return nil, fmt.Errorf("the node name %q cannot name a cgroup", options.Name)
	}
	left := func(name v1.ResourceName) int64 {
		return amountOf(options.Capacity, name) - amountOf(options.Reserved, name)
	}
	for _, name := range []v1.ResourceName{v1.ResourceCPU, v1.ResourceMemory} {
		if left(name) <= 0 {
			reserved, capacity := options.Reserved[name], options.Capacity[name]
			return nil, fmt.Errorf("reserving %s of the host's %s %s leaves none for pods", &reserved, &capacity, name)
		}
	}
	t := &Tree{
		fs:             fs,
		top:            topPrefix + options.Name,
		all:            limits{shares: sharesOf(left(v1.ResourceCPU)), quota: unlimited, memory: left(v1.ResourceMemory), pids: unlimited},
		podPIDs:        options.PodPIDs,
		memoryCapacity: amountOf(options.Capacity, v1.ResourceMemory),
		shares:         map[types.UID]int64{},
	}
	var err error
	if t.leastOOMScore, err = leastOOMScore(); err != nil {
		return nil, err
	}
	if err := t.setUp(); err != nil {
		return nil, err
	}
	return t, nil
}

func (t *Tree) setUp() error {
	if err := t.fs.check(); err != nil {
		return err
	}
	if err := t.createTop(); err != nil {
		return fmt.Errorf("making the cgroup %s: %w", t.top, err)
	}
	// On v2 only a group below the root shows whether swap is accounted for.
	t.fs.swap = exists(t.fs.swapFile(t.top))
	if err := t.limitTop(); err != nil {
		return fmt.Errorf("limiting the cgroup %s: %w", t.top, err)
	}
	return nil
}

func (t *Tree) createTop() error {
	if err := t.fs.enableControllers("/"); err != nil {
		return err
	}
	for _, class := range []string{"", burstable, bestEffort} {
		if err := t.fs.create(path.Join(t.top, class)); err != nil {
			return err
		}
	}
	return nil
}

func (t *Tree) limitTop() error {
	current, err := t.fs.limits(t.top)
	if err != nil {
		return err
	}
	// v1 refuses a limit below what pods use now. That must not keep the agent from
	// starting, since eviction then brings them within it.
	if err := t.fs.change(t.top, current, t.all); err != nil && !errors.Is(err, unix.EBUSY) {
		return err
	}
	if err := t.fs.setShares(path.Join(t.top, bestEffort), minShares); err != nil {
		return err
	}
	return t.adoptShares()
}

func (t *Tree) adoptShares() error {
	dirs, err := subfolders(t.fs.dir("cpu", path.Join(t.top, burstable)))
	if err != nil {
		return err
	}
	for _, dir := range dirs {
		name := path.Base(dir)
		// A group that was left half made holds no pod yet.
		if l, err := t.fs.limits(path.Join(t.top, burstable, name)); err == nil {
			t.shares[types.UID(strings.TrimPrefix(name, podPrefix))] = l.shares
		}
	}
	return t.updateBurstableShares()
}

// updateBurstableShares lets burstable pods compete with guaranteed ones by their requests.
func (t *Tree) updateBurstableShares() error {
	var sum int64
	for _, shares := range t.shares {
		// The fewest shares stand for no request at all.
		if shares > minShares {
			sum += shares
		}
	}
	return t.fs.setShares(path.Join(t.top, burstable), min(max(sum, minShares), maxShares))
}

// Unified reports whether the host has cgroup v2 alone.
func (t *Tree) Unified() bool { return t.fs.unified }

func (t *Tree) podGroup(pod *v1.Pod) string {
	class := ""
	if qos := podspec.QOSClass(pod); qos != v1.PodQOSGuaranteed {
		class = strings.ToLower(string(qos))
	}
	return path.Join(t.top, class, podPrefix+string(pod.UID))
}

// ContainerPath is the cgroupsPath of a container's OCI spec.
func (t *Tree) ContainerPath(pod *v1.Pod, id string) string { return path.Join(t.podGroup(pod), id) }

func checkUID(uid types.UID) error {
	if uid == "" || strings.Contains(string(uid), "/") {
		return fmt.Errorf("the pod UID %q cannot name a cgroup", uid)
	}
	return nil
}

// Usage measures a container.
func (t *Tree) Usage(pod *v1.Pod, id string) (supervisor.Usage, error) {
	group := t.ContainerPath(pod, id)
	used, err := t.fs.memory(group)
	if err != nil {
		return used, err
	}
	if used.CPUNanoseconds, err = t.fs.cpuTime(group); err != nil {
		return used, err
	}
	pids, err := processes(t.fs.dir("pids", group))
	used.Processes = uint64(len(pids))
	return used, err
}

// PodWorkingSet is in bytes, and includes the pod's volumes in memory.
func (t *Tree) PodWorkingSet(pod *v1.Pod) (int64, error) {
	used, err := t.fs.memory(t.podGroup(pod))
	return int64(used.WorkingSetBytes), err
}

// MemoryAvailable is how many bytes the pods together may still take.
func (t *Tree) MemoryAvailable() (int64, error) {
	used, err := t.fs.memory(t.top)
	return max(t.all.memory-int64(used.WorkingSetBytes), 0), err
}

// OOMKilled reports whether the kernel killed a process of the container for lack of
// memory. Ask before the runtime deletes the container's group.
func (t *Tree) OOMKilled(pod *v1.Pod, id string) bool {
	return t.fs.oomKills(t.ContainerPath(pod, id)) > 0
}

// OwnOOMKills counts the processes of the caller's own group that the kernel has killed for lack of memory.
func OwnOOMKills() uint64 {
	fs := cgroupfs{root: mountPoint, unified: isUnified(mountPoint)}
	own, err := membershipOf(os.Getpid())
	if err != nil {
		return 0
	}
	return fs.oomKills(own.groupIn(fs.byVersion("memory", "unified")))
}

// oomKills is zero for a group that cannot be read.
func (c cgroupfs) oomKills(group string) uint64 {
	kills, err := readKeys(c.file(group, c.byVersion("memory.oom_control", "memory.events")), "oom_kill")
	if err != nil {
		return 0
	}
	return kills[0]
}

// memory fills in the figures for memory alone.
func (c cgroupfs) memory(group string) (supervisor.Usage, error) {
	total, err := readNumber(c.file(group, c.byVersion("memory.usage_in_bytes", "memory.current")))
	if err != nil {
		return supervisor.Usage{}, err
	}
	stat, err := readKeys(c.file(group, "memory.stat"), c.byVersion("total_inactive_file", "inactive_file"), c.byVersion("total_rss", "anon"))
	if err != nil {
		return supervisor.Usage{}, err
	}
	bytes := uint64(total)
	return supervisor.Usage{MemoryBytes: bytes, WorkingSetBytes: bytes - min(bytes, stat[0]), RSSBytes: stat[1]}, nil
}

func (c cgroupfs) cpuTime(group string) (nanoseconds uint64, err error) {
	if !c.unified {
		used, err := readNumber(c.file(group, "cpuacct.usage"))
		return uint64(used), err
	}
	stat, err := readKeys(c.file(group, "cpu.stat"), "usage_usec")
	if err != nil {
		return 0, err
	}
	return stat[0] * 1000, nil
}

// processes lists the IDs of those that are directly in a group's folder.
func processes(dir string) ([]string, error) {
	text, err := readText(filepath.Join(dir, "cgroup.procs"))
	return strings.Fields(text), err
}

// PIDs lists a container's processes, by their names in /proc.
func (t *Tree) PIDs(pod *v1.Pod, id string) ([]string, error) {
	return processes(t.fs.dir("pids", t.ContainerPath(pod, id)))
}

// removeTimeout bounds the wait for killed processes to leave a group.
const removeTimeout = 5 * time.Second

// RemovePod kills whatever is left of the pod, and removes its groups from every hierarchy.
func (t *Tree) RemovePod(uid types.UID) error {
	defer timing.DestroyCgroup.Record(time.Now())
	if err := checkUID(uid); err != nil {
		return err
	}
	name := podPrefix + string(uid)
	if err := t.fs.remove(path.Join(t.top, name), path.Join(t.top, burstable, name), path.Join(t.top, bestEffort, name)); err != nil {
		return err
	}
	t.mu.Lock()
	defer t.mu.Unlock()
	if _, counted := t.shares[uid]; !counted {
		return nil
	}
	delete(t.shares, uid)
	if err := t.updateBurstableShares(); !errors.Is(err, os.ErrNotExist) {
		return err
	}
	return nil
}

// Reset kills every pod's processes and removes the whole tree.
func (t *Tree) Reset() error {
	t.mu.Lock()
	defer t.mu.Unlock()
	clear(t.shares)
	return t.fs.remove(t.top)
}

// remove visits all hierarchies at each try, because a process that is frozen
// in one of them does not leave the others. v1 has no event for a group becoming empty.
func (c cgroupfs) remove(groups ...string) error {
	hierarchies, err := c.hierarchies()
	if err != nil {
		return err
	}
	deadline := time.Now().Add(removeTimeout)
	backoff := wait.Backoff{Duration: time.Millisecond, Factor: 2, Cap: 100 * time.Millisecond, Steps: math.MaxInt}
	for {
		var failure error
		for _, hierarchy := range hierarchies {
			for _, group := range groups {
				if err := removeFolder(filepath.Join(hierarchy, group)); err != nil {
					failure = err
				}
			}
		}
		if !errors.Is(failure, unix.EBUSY) || time.Now().After(deadline) {
			return failure
		}
		time.Sleep(backoff.Step())
	}
}

func removeFolder(dir string) error {
	err := unix.Rmdir(dir)
	if errors.Is(err, unix.EBUSY) {
		kill(dir)
		// What fails below shows as this folder being still busy.
		children, _ := subfolders(dir)
		for _, child := range children {
			_ = removeFolder(child)
		}
		err = unix.Rmdir(dir)
	}
	// A hierarchy that is mounted read-only says so even of a group that it lacks.
	if err != nil && exists(dir) {
		return fmt.Errorf("removing the cgroup %s: %w", dir, err)
	}
	return nil
}

// kill reports nothing: its caller sees whether the group empties.
func kill(dir string) {
	// Only v2 has this, from Linux 5.14.
	if writeText(filepath.Join(dir, "cgroup.kill"), "1") == nil {
		return
	}
	pids, _ := processes(dir)
	for _, word := range pids {
		// A process of another PID namespace shows as 0, which kill takes for our own group.
		if pid, _ := strconv.Atoi(word); pid > 0 {
			_ = unix.Kill(pid, unix.SIGKILL)
		}
	}
	// A runtime that was interrupted may have left a v1 group frozen.
	_ = writeText(filepath.Join(dir, "freezer.state"), "THAWED")
}
