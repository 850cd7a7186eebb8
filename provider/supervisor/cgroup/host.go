//go:build linux

package cgroup

import (
	"crypto/sha256"
	"encoding/json"
	"errors"
	"fmt"
	"os"
	"path"
	"path/filepath"
	"runtime"
	"slices"
	"strings"
	"sync"

	"github.com/google/renameio/v2"
	"golang.org/x/sys/unix"
	v1 "k8s.io/api/core/v1"
	"k8s.io/apimachinery/pkg/types"

	"github.com/vkubelet/vkubelet/provider/supervisor"
)

// placeFile, in the state directory, lets an agent that starts in another cgroup find the pods' groups.
const placeFile = "cgroup.json"

// HostTree is the cgroups of pods that run as processes of the host. It exists only
// while it has a pod. It is safe for concurrent use.
type HostTree struct {
	tree *Tree
	// pruning keeps the tree from being removed while a pod is added to it.
	pruning sync.RWMutex
}

// OpenHost adopts the tree of an earlier agent, or finds a place for a new one.
// An error means that the host gives this agent no cgroups.
func OpenHost(node, stateDir string, podPIDs int64) (*HostTree, error) {
	agent, err := membershipOf(os.Getpid())
	if err != nil {
		return nil, err
	}
	fs := cgroupfs{root: mountPoint, unified: isUnified(mountPoint)}
	return openHost(placeChooser{fs: fs, agent: agent, writable: isWritable}, node, stateDir, podPIDs)
}

func openHost(p placeChooser, node, stateDir string, podPIDs int64) (*HostTree, error) {
	// Nodes of two clusters may have one name, but no node has an underscore in it.
	sum := sha256.Sum256([]byte(stateDir))
	t := &Tree{
		fs:      p.fs,
		top:     fmt.Sprintf("%s%.200s_%x", topPrefix, node, sum[:4]),
		all:     limits{shares: sharesOf(1000 * int64(runtime.NumCPU())), quota: unlimited, memory: unlimited, pids: unlimited},
		podPIDs: podPIDs,
		shares:  map[types.UID]int64{},
	}
	file := filepath.Join(stateDir, placeFile)
	saved, _ := os.ReadFile(file) // Without it the place is chosen anew, and is usually the same.
	if json.Unmarshal(saved, &t.fs.place) != nil || !exists(t.fs.dir("memory", t.top)) {
		var err error
		if t.fs.place, err = p.choose(); err != nil {
			return nil, err
		}
		if data, _ := json.Marshal(t.fs.place); !slices.Equal(data, saved) {
			if err := renameio.WriteFile(file, data, 0o600, renameio.WithTempDir(stateDir)); err != nil {
				return nil, err
			}
		}
	}
	h := &HostTree{tree: t}
	defer h.prune()
	if err := t.setUp(); err != nil {
		return nil, err
	}
	return h, nil
}

// Dir is the tree's folder in the hierarchy that limits memory.
func (h *HostTree) Dir() string { return h.tree.fs.dir("memory", h.tree.top) }

// LimitsCPU is false where the tree has every controller but that one.
func (h *HostTree) LimitsCPU() bool { return !h.tree.fs.place.NoCPU }

// Delegated reports whether the tree admits only some of the agent's user's processes.
func (h *HostTree) Delegated() bool {
	return h.tree.fs.unified && h.tree.fs.dir("", "/") != h.tree.fs.root
}

// Admits returns an error if the children of a process could not join the tree. On v2, moving
// a process needs write access to a common ancestor of its old and new groups.
func (h *HostTree) Admits(pid int) error {
	if !h.Delegated() {
		return nil
	}
	member, err := membershipOf(pid)
	if err != nil {
		return err
	}
	if own, top := member.groupIn(""), h.tree.fs.place.Bases[0].Group; !strings.HasPrefix(own+"/", top+"/") {
		return fmt.Errorf("it runs in the cgroup %s, outside the delegated %s", own, top)
	}
	return nil
}

// withoutPause keeps the pod's limits from making room for a process that it does not have here.
func withoutPause(pod *v1.Pod) *v1.Pod {
	view := *pod
	view.Spec.ShareProcessNamespace = nil
	return &view
}

// AddContainer makes the groups of a run and of its pod, and returns the folders that its processes are to join.
func (h *HostTree) AddContainer(c supervisor.Container) ([]string, error) {
	h.pruning.RLock()
	defer h.pruning.RUnlock()
	if err := h.tree.EnsurePod(withoutPause(c.Pod)); err != nil {
		return nil, err
	}
	fs, group := h.tree.fs, h.tree.ContainerPath(c.Pod, c.ContainerID)
	if err := fs.createContainer(group, containerLimits(c.Pod, c.Spec)); err != nil {
		return nil, fmt.Errorf("setting up the container's cgroup: %w", err)
	}
	return fs.dirs(group), nil
}

// createContainer sets what Tree.Resources has an OCI runtime set.
func (c cgroupfs) createContainer(group string, want limits) error {
	if err := c.createLeaf(group); err != nil {
		return err
	}
	current, err := c.limits(group)
	if err != nil {
		return err
	}
	if err := c.change(group, current, want); err != nil || !c.unified {
		return err
	}
	if c.swap {
		err = writeText(c.swapFile(group), "0")
	}
	return errors.Join(err, writeText(c.file(group, "memory.oom.group"), "1"))
}

// Holds reports whether the run has a group.
func (h *HostTree) Holds(c supervisor.Container) bool {
	return exists(h.tree.fs.dir("memory", h.tree.ContainerPath(c.Pod, c.ContainerID)))
}

// Resize is Tree.Resize.
func (h *HostTree) Resize(c supervisor.Container) error {
	return h.tree.Resize(withoutPause(c.Pod), c.Spec, c.ContainerID)
}

// Usage is Tree.Usage.
func (h *HostTree) Usage(c supervisor.Container) (supervisor.Usage, error) {
	return h.tree.Usage(c.Pod, c.ContainerID)
}

// OOMKilled is Tree.OOMKilled.
func (h *HostTree) OOMKilled(c supervisor.Container) bool {
	return h.tree.OOMKilled(c.Pod, c.ContainerID)
}

// RemoveContainer kills whatever is left of the run, and removes its group.
func (h *HostTree) RemoveContainer(c supervisor.Container) error {
	return h.tree.fs.remove(h.tree.ContainerPath(c.Pod, c.ContainerID))
}

// RemovePod is Tree.RemovePod. The tree goes with its last pod.
func (h *HostTree) RemovePod(uid types.UID) error {
	defer h.prune()
	return h.tree.RemovePod(uid)
}

// Pods lists those that have a group in any hierarchy.
func (h *HostTree) Pods() []types.UID {
	var uids []types.UID
	for _, class := range []string{"", burstable, bestEffort} {
		for _, dir := range h.tree.fs.dirs(path.Join(h.tree.top, class)) {
			groups, _ := subfolders(dir) // The tree may not exist.
			for _, group := range groups {
				if uid, isPod := strings.CutPrefix(filepath.Base(group), podPrefix); isPod {
					uids = append(uids, types.UID(uid))
				}
			}
		}
	}
	slices.Sort(uids)
	return slices.Compact(uids)
}

// prune removes the tree if it has no pod. It ignores failures, which leave only empty groups.
func (h *HostTree) prune() {
	h.pruning.Lock()
	defer h.pruning.Unlock()
	if len(h.Pods()) > 0 {
		return
	}
	for _, class := range []string{burstable, bestEffort, ""} {
		for _, dir := range h.tree.fs.dirs(path.Join(h.tree.top, class)) {
			_ = unix.Rmdir(dir)
		}
	}
}

// Reset is Tree.Reset.
func (h *HostTree) Reset() error { return h.tree.Reset() }
