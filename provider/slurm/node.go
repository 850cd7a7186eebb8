package slurm

import (
	"context"
	"fmt"
	"runtime"
	"slices"
	"sync"
	"sync/atomic"
	"time"

	v1 "k8s.io/api/core/v1"
	"k8s.io/apimachinery/pkg/api/resource"

	"github.com/vkubelet/vkubelet/provider"
	"github.com/vkubelet/vkubelet/provider/slurm/batch"
)

// capacityPeriod is long, because partitions change only when an administrator changes them.
const capacityPeriod = 10 * time.Minute

// A Node takes a pod for each CPU, within these bounds. What does not fit waits in Slurm's queue.
const (
	minPods = 110
	maxPods = 1000
)

// capacity keeps Slurm's last answer about its partitions.
type capacity struct {
	client   *batch.Client
	settings *Settings
	observer provider.Observer

	mu sync.Mutex
	// known is nil until Slurm has answered, and failure says why.
	known   batch.Partitions
	failure error
	// asked is closed once the first attempt has ended.
	asked chan struct{}

	// config is nil until Slurm has told it.
	config atomic.Pointer[batch.Config]
}

func newCapacity(client *batch.Client, settings *Settings, observer provider.Observer) *capacity {
	return &capacity{client: client, settings: settings, observer: observer, asked: make(chan struct{})}
}

// run asks Slurm now and then until ctx ends. While the Node cannot take pods, it asks as often as squeue is run.
func (c *capacity) run(ctx context.Context) {
	markAsked := sync.OnceFunc(func() { close(c.asked) })
	for {
		c.refresh(ctx)
		markAsked()
		period := capacityPeriod
		if c.info().Unreachable != nil {
			period = c.settings.PollPeriod
		}
		select {
		case <-ctx.Done():
			return
		case <-time.After(period):
		}
	}
}

func (c *capacity) refresh(ctx context.Context) {
	partitions, err := c.client.Partitions(ctx)
	if err == nil {
		_ = c.readConfig(ctx) // Jobs go by the last answer, or else by Slurm's defaults.
	}
	c.mu.Lock()
	defer c.mu.Unlock()
	switch {
	case ctx.Err() != nil:
	case err == nil && (c.known == nil || !slices.Equal(partitions, c.known)):
		c.known = partitions
		c.failure = nil
		c.observer.NodeChanged()
	case err != nil && c.known == nil:
		c.failure = err
		c.observer.NodeChanged()
	}
}

func (c *capacity) readConfig(ctx context.Context) error {
	config, err := c.client.Config(ctx)
	if err == nil {
		c.config.Store(config)
	}
	return err
}

// requireConfig holds back a pod with a hostPath until Slurm has told where its sockets are.
func (c *capacity) requireConfig(ctx context.Context, pod *v1.Pod) error {
	if c.config.Load() != nil || !slices.ContainsFunc(pod.Spec.Volumes, func(v v1.Volume) bool { return v.HostPath != nil }) {
		return nil
	}
	if err := c.readConfig(ctx); err != nil {
		return fmt.Errorf("%w: cannot tell whether a hostPath holds Slurm's sockets: %w", batch.ErrNotSubmitted, err)
	}
	return nil
}

// partitions returns the last answer, and waits for run's first attempt to get one. Its error
// wraps batch.ErrNotSubmitted, as a job must not be submitted without its partition's time limit.
func (c *capacity) partitions(ctx context.Context) (batch.Partitions, error) {
	select {
	case <-ctx.Done():
		return nil, fmt.Errorf("%w: %w", batch.ErrNotSubmitted, ctx.Err())
	case <-c.asked:
	}
	c.mu.Lock()
	defer c.mu.Unlock()
	if c.known == nil {
		return nil, fmt.Errorf("%w: %w", batch.ErrNotSubmitted, c.failure)
	}
	return c.known, nil
}

// info describes the Node, and never blocks.
func (c *capacity) info() provider.NodeInfo {
	c.mu.Lock()
	defer c.mu.Unlock()
	// The compute nodes run a copy of this program.
	info := provider.NodeInfo{OS: runtime.GOOS, Architecture: runtime.GOARCH}
	if c.known == nil {
		if c.failure != nil {
			info.Unreachable = &provider.Problem{Reason: "SlurmUnreachable", Message: c.failure.Error()}
		}
		return info
	}
	if _, err := findPartition(c.known, c.settings.Partition); err != nil {
		info.Unreachable = &provider.Problem{Reason: "PartitionNotFound", Message: err.Error()}
		return info
	}
	info.Capacity = capacityOf(c.known, append([]string{c.settings.Partition}, c.settings.AllowedPartitions...))
	return info
}

// findPartition explains a name that Slurm does not know.
func findPartition(partitions batch.Partitions, name string) (batch.Partition, error) {
	if partition, ok := partitions.Find(name); ok {
		return partition, nil
	}
	var names []string
	for _, partition := range partitions {
		names = append(names, partition.Name)
	}
	if name == "" {
		return batch.Partition{}, fmt.Errorf("VKUBELET_SLURM_PARTITION is not set, and none of Slurm's partitions is the default; it has %q", names)
	}
	return batch.Partition{}, fmt.Errorf("no partition is named %q; Slurm has %q", name, names)
}

// capacityOf takes each resource from the partition that has most of it, as partitions may
// share nodes. Nodes that are down or busy count, since a job can wait for them.
func capacityOf(partitions batch.Partitions, names []string) v1.ResourceList {
	var cpus, memoryMiB, gpus int64
	for _, name := range names {
		partition, _ := partitions.Find(name)
		cpus = max(cpus, partition.CPUs)
		memoryMiB = max(memoryMiB, partition.MemoryMiB)
		gpus = max(gpus, partition.GPUs)
	}
	list := v1.ResourceList{
		v1.ResourceCPU:    *resource.NewQuantity(cpus, resource.DecimalSI),
		v1.ResourceMemory: *resource.NewQuantity(memoryMiB<<20, resource.BinarySI),
		v1.ResourcePods:   *resource.NewQuantity(min(max(cpus, minPods), maxPods), resource.DecimalSI),
	}
	if gpus > 0 {
		list[resourceGPU] = *resource.NewQuantity(gpus, resource.DecimalSI)
	}
	return list
}
