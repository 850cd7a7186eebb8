package keeper

import (
	"cmp"
	"encoding/json"
	"errors"
	"fmt"
	"os"
	"path/filepath"
	"slices"
	"syscall"
	"time"
)

// runtimeTimeout bounds one call of an OCI runtime. It is the kubelet's runtimeRequestTimeout.
const runtimeTimeout = 2 * time.Minute

// The keeper's files in a bundle.
const (
	pidFile           = "init.pid"
	runtimeLogFile    = "runtime.log"
	consoleSocketFile = "console.sock"
)

// runtimeRecord is all that a keeper needs to call a container's runtime.
type runtimeRecord struct {
	recordHeader
	Args     rawStrings    `json:"args"`
	Env      rawStrings    `json:"env"`
	Bundle   string        `json:"bundle"`
	Patience time.Duration `json:"patience"`
}

// ociRuntime calls crun or runc for one task.
type ociRuntime struct {
	runtimeRecord
	host *host
	task *task
}

// runtimeCall is one run of the runtime.
type runtimeCall struct {
	args []string
	// dir is the working directory; empty means "/".
	dir string
	// Nil stands for the null device.
	stdio [3]*os.File
	// dirLock is held until the call ends, even if the keeper dies. A call without it dies with the keeper.
	dirLock *os.File
}

// marker is carried by the runtime's processes, and by none that runs the container's command.
func (r *ociRuntime) marker() string { return "VKUBELET_RUNTIME_OF=" + string(r.task.dir) }

func (r *ociRuntime) inBundle(name string) string { return filepath.Join(r.Bundle, name) }

// runLogged is run, with a failure put in the runtime's own words.
func (r *ociRuntime) runLogged(call runtimeCall) error {
	log, verb := r.inBundle(runtimeLogFile), call.args[0]
	_ = os.Remove(log)
	call.args = append([]string{"--log", log, "--log-format", "json"}, call.args...)
	if err := r.run(call); err != nil {
		return fmt.Errorf("OCI runtime %s failed: %s", verb, cmp.Or(RuntimeError(log), err.Error()))
	}
	return nil
}

func (r *ociRuntime) run(call runtimeCall) error {
	cmd := command{Args: slices.Concat([]string(r.Args), call.args), Env: append(slices.Clone(r.Env), r.marker()), Dir: cmp.Or(call.dir, "/")}
	if err := cmd.check(); err != nil {
		return err
	}
	null, err := os.OpenFile(os.DevNull, os.O_RDWR, 0)
	if err != nil {
		return err
	}
	defer closeFiles(null)
	attr := &syscall.ProcAttr{Dir: cmd.Dir, Env: cmd.Env, Sys: &syscall.SysProcAttr{Setsid: true}}
	for _, file := range call.stdio {
		attr.Files = append(attr.Files, cmp.Or(file, null).Fd())
	}
	if call.dirLock != nil {
		attr.Files = append(attr.Files, call.dirLock.Fd())
	} else {
		dieWithParent(attr.Sys)
	}
	var pid int
	var endings <-chan ending
	if err := cmd.search(func(path string) (err error) {
		pid, endings, err = r.host.reaper.spawn(path, cmd.Args, attr)
		return err
	}); err != nil {
		return err
	}
	select {
	case end := <-endings:
		if end.code != 0 {
			return fmt.Errorf("%s ended with code %d", cmd.Args[0], end.code)
		}
		return nil
	case <-time.After(r.Patience):
		r.killCalls()
		return errors.Join(fmt.Errorf("%s did not finish in %s", cmd.Args[0], r.Patience), r.host.reaper.signal(pid, syscall.SIGKILL))
	}
}

// killCalls ends what is left of calls that were cut short. The runtime cannot
// delete an init that it had no time to record.
func (r *ociRuntime) killCalls() {
	marker := r.marker()
	if err := r.host.killer.killAll(func(table *processTable) []processInfo {
		return table.subtrees(func(p processInfo) bool { return p.carries(marker) }, nil)
	}); err != nil {
		r.task.log.Warn("Could not end the runtime's processes", "err", err)
	}
}

// status is "created", "running" or "stopped", as the OCI defines them.
func (r *ociRuntime) status() (string, error) {
	out, err := os.OpenFile(r.inBundle("state.out"), os.O_RDWR|os.O_CREATE|os.O_TRUNC, 0o600)
	if err != nil {
		return "", err
	}
	defer closeFiles(out)
	if err := r.runLogged(runtimeCall{args: []string{"state", r.task.id}, stdio: [3]*os.File{1: out}}); err != nil {
		return "", err
	}
	var state struct{ Status string }
	data, err := os.ReadFile(out.Name())
	if err == nil {
		err = json.Unmarshal(data, &state)
	}
	return state.Status, err
}
