package slurm

import (
	"context"
	"errors"
	"fmt"
	"os"
	"path/filepath"
	"strings"
	"testing"

	v1 "k8s.io/api/core/v1"

	"github.com/vkubelet/vkubelet/e2e/expect"
	"github.com/vkubelet/vkubelet/e2e/harness"
	"github.com/vkubelet/vkubelet/e2e/registry"
	"github.com/vkubelet/vkubelet/e2e/slurmsite"
)

func TestEventsWaitForTheNextAgent(t *testing.T) {
	t.Parallel()
	n := startNode(t)
	pod := n.pod("probed", idle)
	harness.MainOf(pod).ReadinessProbe = &v1.Probe{PeriodSeconds: 1, FailureThreshold: 1000, TimeoutSeconds: 30, ProbeHandler: v1.ProbeHandler{
		Exec: &v1.ExecAction{Command: []string{"sh", "-c", "! rm /scratch/fail-once"}},
	}}
	pod = n.Run(pod)
	n.AwaitEvent(pod, "Started")
	reports := func(text string) {
		t.Helper()
		expect.Eventually(t, "the job to report "+text, func(context.Context) error {
			report, err := os.ReadFile(filepath.Join(n.awaitJob(pod).workDir, "report.json"))
			if !strings.Contains(string(report), text) {
				return errors.Join(fmt.Errorf("it reports %s", report), err)
			}
			return nil
		})
	}
	reports(`"delivered":2`)
	n.Kill()
	n.Release("fail-once")
	reports("Unhealthy")
	n.Start()
	n.AwaitEvent(pod, "Unhealthy")
	starts := n.Kubectl("get", "events", "--field-selector=reason=Started", "--output=jsonpath={.items[*].count}")
	expect.Equal(t, "the counts of the events of its start", starts, "1")
}

func TestPurgedImageIsPulledAgain(t *testing.T) {
	t.Parallel()
	n := newNode(t)
	n.wrap("sbatch", `set -- --hold "$@"`)
	n.Start()
	pod := n.Await(n.Create(n.pod("purged", "true")), "be queued", isHeld)
	files, err := filepath.Glob(filepath.Join(n.shared, "*", "images", "*.sqfs"))
	expect.NoError(t, err)
	expect.NoError(t, os.Remove(files[0]))
	runAs(t, slurmsite.User(), "scontrol", "release", n.awaitJob(pod).id)
	expect.Equal(t, "its phase", n.Await(pod, "finish", harness.Finished).Status.Phase, v1.PodSucceeded)
}

func TestCrashingContainerGetsItsMendedImage(t *testing.T) {
	t.Parallel()
	n := startNode(t)
	push := func(files registry.Files) string {
		base, err := registry.Busybox()
		expect.NoError(t, err)
		layer, err := files.Gzip()
		expect.NoError(t, err)
		image, err := registry.Image(registry.Config{}, base, layer)
		expect.NoError(t, err)
		name, err := site.Registry.Push("mended:latest", image)
		expect.NoError(t, err)
		return name
	}
	pod := n.pod("crashing", "[ -e /mended ] || { await pushed; exit 1; }")
	pod.Spec.RestartPolicy = v1.RestartPolicyOnFailure
	harness.MainOf(pod).Image = push(registry.Files{"/broken": {}})
	harness.MainOf(pod).ImagePullPolicy = v1.PullAlways
	pod = n.Run(pod)
	push(registry.Files{"/mended": {}})
	n.Release("pushed")
	expect.Equal(t, "its phase", n.Await(pod, "finish", harness.Finished).Status.Phase, v1.PodSucceeded)
}
