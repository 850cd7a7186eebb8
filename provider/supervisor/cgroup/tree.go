//go:build linux

package cgroup

import (
	"errors"
	"fmt"
	"path"
	"strings"
	"sync"

	"golang.org/x/sys/unix"
	v1 "k8s.io/api/core/v1"
	"k8s.io/apimachinery/pkg/types"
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
	if qos := qosClass(pod); qos != v1.PodQOSGuaranteed {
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
