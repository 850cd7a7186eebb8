package slurm

import (
	"testing"
	"time"

	v1 "k8s.io/api/core/v1"

	"github.com/vkubelet/vkubelet/provider/slurm/batch"
)

func TestPodWithInitContainersIsInitializingUnlessLongQueued(t *testing.T) {
	for _, c := range []struct {
		state batch.State
		after time.Duration
		want  string
	}{
		{batch.Pending, 0, "Pending PodInitializing Slurm job 7 is pending: Resources"},
		{batch.Pending, time.Minute, "Pending Queued Slurm job 7 is pending: Resources"},
		{batch.Running, 0, "Pending PodInitializing Slurm job 7 is starting on compute"},
	} {
		s := newStory()
		s.pod.Spec.InitContainers = []v1.Container{{Name: "init"}}
		if got := s.poll(inQueue("7", c.state)).wait(c.after).shown(); got != c.want {
			t.Errorf("%s after %s: got %q, want %q", c.state, c.after, got, c.want)
		}
	}
}
