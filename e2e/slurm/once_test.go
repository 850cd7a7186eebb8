package slurm

import (
	"context"
	"fmt"
	"maps"
	"slices"
	"strconv"
	"testing"

	batchv1 "k8s.io/api/batch/v1"
	v1 "k8s.io/api/core/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"

	"github.com/vkubelet/vkubelet/e2e/expect"
	"github.com/vkubelet/vkubelet/e2e/harness"
	"github.com/vkubelet/vkubelet/e2e/slurmsite"
)

func TestQueuedPodsRunOnceThoughTheAgentIsKilled(t *testing.T) {
	const pods, atOnce = 50, 4
	occupy(t, fmt.Sprint("--cpus-per-task=", slurmsite.CPUs-atOnce))
	openQueue := occupy(t, fmt.Sprint("--cpus-per-task=", atOnce))
	n := startNode(t)
	n.Kill()

	template := n.pod("", `note runs "$JOB_COMPLETION_INDEX"`)
	_, err := n.Admin.BatchV1().Jobs(n.Name).Create(t.Context(), &batchv1.Job{
		ObjectMeta: harness.Named("sweep"),
		Spec: batchv1.JobSpec{
			Completions: new(int32(pods)), Parallelism: new(int32(pods)), BackoffLimit: new(int32(0)),
			CompletionMode: new(batchv1.IndexedCompletion), Template: v1.PodTemplateSpec{Spec: template.Spec},
		},
	}, metav1.CreateOptions{})
	expect.NoError(t, err)

	// Slurm forgets ended jobs, so their folders are gathered on the way.
	workDirs := map[string]string{}
	submitted := func() int {
		for _, job := range n.jobs("all") {
			workDirs[job.id] = job.workDir
		}
		return len(workDirs)
	}
	succeeded := func() (count int) {
		for _, v := range n.PodHistory.Latest() {
			switch status := v.Object.Status; status.Phase {
			case v1.PodSucceeded:
				count++
			case v1.PodFailed:
				t.Fatalf("pod %s failed: %s: %s", v.Object.Name, status.Reason, status.Message)
			}
		}
		return count
	}
	// Each run of the agent is killed as soon as it is seen to have got something done.
	killUntilAll := func(what string, count func() int) {
		kills := 0
		for before := count(); before < pods; before = count() {
			n.Launch()
			expect.Eventually(t, "another pod to be "+what, func(context.Context) error {
				if count() == before {
					return fmt.Errorf("only %d are", before)
				}
				return nil
			})
			n.Kill()
			kills++
			submitted()
		}
		t.Logf("all pods were %s after %d kills", what, kills)
	}
	killUntilAll("submitted", submitted)
	expect.Equal(t, "queued jobs", len(n.jobs("pending")), pods)
	openQueue()
	killUntilAll("Succeeded", succeeded)

	var indexes []string
	for i := range pods {
		indexes = append(indexes, strconv.Itoa(i))
	}
	expect.Equal(t, "the runs", slices.Sorted(slices.Values(n.Notes("runs", pods))), slices.Sorted(slices.Values(indexes)))
	expect.Equal(t, "pods", len(n.PodHistory.Latest()), pods)
	expect.Equal(t, "jobs", submitted(), pods)
	expect.Equal(t, "pods that had a job", len(slices.Compact(slices.Sorted(maps.Values(workDirs)))), pods)
}
