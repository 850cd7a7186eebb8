package agent

import (
	"errors"
	"fmt"
	"io/fs"
	"os"
	"path/filepath"
	"slices"
	"strconv"
	"strings"
	"syscall"
	"time"

	"github.com/vkubelet/vkubelet/provider/providertest/isolate"
)

// CutPower does to a killed agent's keeper and pods what a power cut would: it ends their
// processes, and removes their cgroups, mounts, files in memory, namespaces and bridge.
// It leaves the boot ID and the firewall, which other agents share.
func (a *Agent) CutPower(patience time.Duration) error {
	// A group stays busy until its last process is reaped.
	for deadline := time.Now().Add(patience); ; time.Sleep(20 * time.Millisecond) {
		err := a.killAll()
		if err == nil {
			for _, dir := range slices.Backward(slices.Concat(a.Cgroups(), a.containerCgroups())) {
				err = errors.Join(err, os.Remove(dir))
			}
		}
		if err == nil {
			break
		}
		if time.Now().After(deadline) {
			return err
		}
	}
	memory, _ := os.Readlink(filepath.Join(a.StateDir(), "memory")) // Only the process provider has one.
	return errors.Join(os.RemoveAll(memory), a.clearKernel())
}

// killAll returns nil once it finds nothing to kill.
func (a *Agent) killAll() error {
	processes, err := a.processes()
	if err != nil {
		return err
	}
	var pids []int
	for _, p := range processes {
		pids = append(pids, int(p.Pid))
	}
	for _, dir := range slices.Concat(a.Cgroups(), a.containerCgroups()) {
		members, _ := os.ReadFile(filepath.Join(dir, "cgroup.procs")) // It may have gone.
		for member := range strings.FieldsSeq(string(members)) {
			if pid, err := strconv.Atoi(member); err == nil && pid > 0 {
				pids = append(pids, pid)
			}
		}
	}
	// All are stopped first, so that none acts on the death of another.
	for _, signal := range []syscall.Signal{syscall.SIGSTOP, syscall.SIGKILL} {
		for _, pid := range pids {
			_ = syscall.Kill(pid, signal) // It may have ended.
		}
	}
	if len(pids) > 0 {
		return fmt.Errorf("process %d will not die", pids[0])
	}
	return nil
}

// containerCgroups lists those of the container provider, parents first. They are named after
// the node alone, so only on a machine of the test's own are they known to be this agent's.
func (a *Agent) containerCgroups() (dirs []string) {
	if !isolate.Inside() {
		return nil
	}
	// What cannot be read has just gone.
	_ = filepath.WalkDir("/sys/fs/cgroup", func(path string, entry fs.DirEntry, err error) error {
		if err == nil && entry.IsDir() && strings.Contains(path+"/", "/vkubelet-"+a.Name+"/") {
			dirs = append(dirs, path)
		}
		return nil
	})
	return dirs
}
