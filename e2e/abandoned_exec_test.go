package e2e

import (
	"context"
	"errors"
	"os"
	"path/filepath"
	"testing"

	v1 "k8s.io/api/core/v1"

	"github.com/vkubelet/vkubelet/e2e/expect"
	"github.com/vkubelet/vkubelet/e2e/harness"
)

func TestExecsOfAKilledAgentEnd(t *testing.T) {
	t.Parallel()
	n := harness.StartNode(t)
	pod := n.Pod("probed", harness.Idle)
	// Only the first probe hangs.
	harness.MainOf(pod).ReadinessProbe = &v1.Probe{PeriodSeconds: 1, TimeoutSeconds: 600,
		ProbeHandler: v1.ProbeHandler{Exec: harness.Hook(`[ -e "$SCRATCH/child" ] || { sleep 600 & note child $!; wait; }`).Exec}}
	pod = n.Create(pod)
	child := n.PID("child")
	expect.Eventually(t, "the probe to be on record", func(context.Context) error {
		if records, err := os.ReadDir(filepath.Join(n.StateDir(), "execs")); len(records) == 0 {
			return errors.Join(errors.New("there is no record"), err)
		}
		return nil
	})

	n.Kill()
	n.Start()
	n.AwaitDeath(child)
	expect.Equal(t, "restarted", harness.Restarted(n.Await(pod, "be Ready", harness.Ready)), false)
}
