package slurm

import (
	"errors"
	"os"
	"path/filepath"
	"strings"
	"testing"

	"github.com/vkubelet/vkubelet/provider"
	"github.com/vkubelet/vkubelet/provider/slurm/batch"
)

// nodeChanges counts the calls of NodeChanged.
type nodeChanges struct {
	provider.Observer
	count int
}

func (n *nodeChanges) NodeChanged() { n.count++ }

func TestCapacityOutlastsTheController(t *testing.T) {
	dir := t.TempDir()
	write := func(name, content string) {
		t.Helper()
		if err := os.WriteFile(filepath.Join(dir, name), []byte(content), 0o700); err != nil {
			t.Fatal(err)
		}
	}
	write("sinfo", `#!/bin/sh
s=$(echo "$*" | grep -o '|[A-Z0-9]\{12\}|' | head -n 1)
sed "s/ /$s/g; s/$/$s/" "${0%/*}/partitions"
`)
	changes := &nodeChanges{}
	c := newCapacity(batch.NewClient(dir+":/usr/bin:/bin", nil), &Settings{AllowedPartitions: []string{"gpu"}}, changes)
	close(c.asked)

	c.refresh(t.Context())
	if _, err := c.partitions(t.Context()); !errors.Is(err, batch.ErrNotSubmitted) || c.info().Capacity != nil || c.info().Unreachable == nil {
		t.Errorf("before any answer: %v, %+v", err, c.info())
	}

	write("partitions", "cpu up n/a infinite 4 64 1024 (null)\n")
	c.refresh(t.Context())
	if problem := c.info().Unreachable; problem == nil || !strings.Contains(problem.Message, "VKUBELET_SLURM_PARTITION") {
		t.Errorf("with no default partition: %+v", problem)
	}

	write("partitions", "cpu* up n/a infinite 4 64 1024 (null)\ngpu up n/a infinite 1 8 8192 gpu:4\nother up n/a infinite 99 64 1024 gpu:8\n")
	c.refresh(t.Context())
	c.refresh(t.Context())
	if err := os.Remove(filepath.Join(dir, "partitions")); err != nil {
		t.Fatal(err)
	}
	c.refresh(t.Context())
	info := c.info()
	gpus := info.Capacity[resourceGPU]
	got := strings.Join([]string{info.Capacity.Cpu().String(), info.Capacity.Memory().String(), gpus.String(), info.Capacity.Pods().String()}, " ")
	if got != "256 8Gi 4 256" || info.Unreachable != nil || changes.count != 3 {
		t.Errorf("got %s and %+v, after %d changes", got, info.Unreachable, changes.count)
	}
}
