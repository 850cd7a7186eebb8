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
	"time"

	"golang.org/x/sys/unix"
	"k8s.io/apimachinery/pkg/types"
	"k8s.io/apimachinery/pkg/util/wait"
)

// removeTimeout bounds the wait for killed processes to leave a group.
const removeTimeout = 5 * time.Second

// RemovePod kills whatever is left of the pod, and removes its groups from every hierarchy.
func (t *Tree) RemovePod(uid types.UID) error {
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
