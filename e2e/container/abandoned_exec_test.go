package container

import (
	"context"
	"fmt"
	"path/filepath"
	"strconv"
	"strings"
	"syscall"
	"testing"

	"github.com/shirou/gopsutil/v4/process"
	v1 "k8s.io/api/core/v1"

	"github.com/vkubelet/vkubelet/e2e/expect"
	"github.com/vkubelet/vkubelet/e2e/harness"
)

func TestExecsOfAKilledAgentEnd(t *testing.T) {
	t.Parallel()
	n := newNode(t)
	n.Start()
	// probed returns a pod whose first probe hangs, with the command and the folder of that exec.
	probed := func(name string) (*v1.Pod, *process.Process, string) {
		pod := n.pod(idle)
		harness.MainOf(pod).ReadinessProbe = &v1.Probe{PeriodSeconds: 1, TimeoutSeconds: 600,
			ProbeHandler: v1.ProbeHandler{Exec: harness.Hook(`[ -e "$SCRATCH/` + name + `" ] || { note ` + name + " began; sleep 600; }").Exec}}
		pod = n.Create(pod)
		n.Notes(name, 1)
		var files []string
		expect.Eventually(t, "the probe's PID file", func(context.Context) error {
			files, _ = filepath.Glob(filepath.Join(n.StateDir(), "run", "*", string(pod.UID), "*", "*", "exec-*", "pid"))
			if len(files) != 1 || read(t, files[0]) == "" {
				return fmt.Errorf("found %q", files)
			}
			return nil
		})
		pid, err := strconv.ParseInt(strings.TrimSpace(read(t, files[0])), 10, 32)
		expect.NoError(t, err)
		return pod, &process.Process{Pid: int32(pid)}, filepath.Dir(files[0])
	}
	kept, keptProbe, folder := probed("kept")
	deleted, deletedProbe, _ := probed("deleted")

	n.Kill()
	runtime, err := deletedProbe.Ppid()
	expect.NoError(t, err)
	expect.NoError(t, syscall.Kill(int(runtime), syscall.SIGSTOP))
	n.DeleteWithin(deleted, 1)
	n.Start()

	n.AwaitGone(deleted)
	n.AwaitDeath(keptProbe.Pid)
	expect.Equal(t, "the exec's folder is left", exists(folder), false)
	expect.Equal(t, "restarted", harness.Restarted(n.Await(kept, "be Ready", harness.Ready)), false)
}
