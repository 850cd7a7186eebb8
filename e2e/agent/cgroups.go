package agent

import (
	"crypto/sha256"
	"errors"
	"fmt"
	"io/fs"
	"os"
	"path/filepath"
	"slices"
	"time"
)

// Cgroups lists the folders of the cgroups that the agent's process provider has made, parents first.
func (a *Agent) Cgroups() []string {
	sum := sha256.Sum256([]byte(a.StateDir()))
	var dirs []string
	// What cannot be read has just gone, or is not this user's to have made.
	_ = filepath.WalkDir("/sys/fs/cgroup", func(path string, entry fs.DirEntry, err error) error {
		if err != nil || !entry.IsDir() {
			return nil //nolint:nilerr // See above.
		}
		isTop, _ := filepath.Match(fmt.Sprintf("vkubelet-*_%x", sum[:4]), entry.Name())
		if isTop || slices.Contains(dirs, filepath.Dir(path)) {
			dirs = append(dirs, path)
		}
		return nil
	})
	return dirs
}

// RemoveCgroups is for an agent that was kept from removing its pods, whose processes have been killed.
func (a *Agent) RemoveCgroups() (err error) {
	// A group stays busy until its last process is reaped.
	for deadline := time.Now().Add(5 * time.Second); ; time.Sleep(50 * time.Millisecond) {
		err = nil
		for _, dir := range slices.Backward(a.Cgroups()) {
			err = errors.Join(err, os.Remove(dir))
		}
		if err == nil || time.Now().After(deadline) {
			return err
		}
	}
}
