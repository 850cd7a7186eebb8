package slurm

import (
	"context"
	"errors"
	"testing"
	"time"

	v1 "k8s.io/api/core/v1"

	"github.com/vkubelet/vkubelet/provider"
	"github.com/vkubelet/vkubelet/provider/slurm/batch"
)

// journal has one entry. afterSwap decides what becomes of each answer.
type journal struct {
	entry     provider.Submission
	afterSwap func() error
}

func (j *journal) Swap(_ context.Context, _ *v1.Pod, old, next provider.Submission) (provider.Submission, error) {
	if j.entry == old {
		j.entry = next
	}
	found := j.entry
	return found, j.afterSwap()
}

func TestSbatchRunsOnlyUnderTheAgentsOwnEntry(t *testing.T) {
	own := provider.Submission{Stage: provider.Submitting, Detail: "own"}
	entries := &journal{}
	// With no sbatch on the path, an attempt that gets that far ends in ErrNotSubmitted.
	p := &slurmProvider{host: provider.Host{Journal: entries}, slurm: batch.NewClient(t.TempDir(), nil), timing: timing{lateness: time.Minute}}

	a := &attempt{unused: own}
	entries.afterSwap = func() error { return context.DeadlineExceeded }
	if err := p.try(t.Context(), t.Context(), a); err == nil || a.unused != own {
		t.Fatalf("with the journal's answer lost: %v, %+v", err, a)
	}
	entries.afterSwap = func() error { return nil }
	if err := p.try(t.Context(), t.Context(), a); !errors.Is(err, batch.ErrNotSubmitted) || a.unused == own {
		t.Errorf("the next attempt must know the entry for its own, and use it up: %v, %+v", err, a)
	}

	// The agent is frozen while it waits for the answer, and a standby submits the job.
	p.timing.lateness = 0
	a = &attempt{unused: own}
	entries.afterSwap = func() error {
		entries.entry = provider.Submission{Stage: provider.Submitted, Detail: "7"}
		time.Sleep(time.Microsecond)
		return nil
	}
	if err := p.try(t.Context(), t.Context(), a); err != nil || !a.overtaken {
		t.Errorf("after a freeze: %v, %+v", err, a)
	}
}
