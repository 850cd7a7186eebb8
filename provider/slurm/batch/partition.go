package batch

import (
	"context"
	"fmt"
	"regexp"
	"slices"
	"strconv"
	"strings"
	"time"

	"github.com/vkubelet/vkubelet/provider"
)

// Partition is one of Slurm's, with the sums over all its nodes, whatever their state.
type Partition struct {
	Name    string
	Default bool
	// State is up, down, drain or inactive.
	State string
	// DefaultTime and MaxTime are zero if there is none.
	DefaultTime, MaxTime time.Duration

	Nodes, CPUs, MemoryMiB, GPUs int64
}

// Partitions are those of a cluster.
type Partitions []Partition

// Find returns the partition of that name, or for no name the default one.
func (all Partitions) Find(name string) (Partition, bool) {
	for _, partition := range all {
		if partition.Name == name || name == "" && partition.Default {
			return partition, true
		}
	}
	return Partition{}, false
}

// Partitions returns the cluster's, hidden ones included. Each error wraps provider.ErrUnreachable.
func (c *Client) Partitions(ctx context.Context) (Partitions, error) {
	separator := newSeparator()
	columns := []string{"%P", "%a", "%L", "%l", "%D", "%c", "%m", "%G"}
	// With --exact, each line is of nodes that are alike.
	output, err := c.run(ctx, commandTimeout, "", "sinfo", "--all", "--local", "--exact", "--noheader", "--format="+strings.Join(columns, separator)+separator)
	if err != nil {
		return nil, fmt.Errorf("%w: %w", provider.ErrUnreachable, err)
	}
	records, err := splitRecords(output, separator, len(columns))
	if err != nil {
		return nil, fmt.Errorf("%w: sinfo: %w", provider.ErrUnreachable, err)
	}
	all := Partitions{}
	for _, record := range records {
		name, isDefault := strings.CutSuffix(record[0], "*")
		i := slices.IndexFunc(all, func(p Partition) bool { return p.Name == name })
		if i < 0 {
			i = len(all)
			all = append(all, Partition{Name: name, Default: isDefault, State: record[1]})
			all[i].DefaultTime, _ = parseSlurmTime(record[2])
			all[i].MaxTime, _ = parseSlurmTime(record[3])
		}
		nodes := parseCount(record[4])
		all[i].Nodes += nodes
		all[i].CPUs += nodes * parseCount(record[5])
		all[i].MemoryMiB += nodes * parseCount(record[6])
		all[i].GPUs += nodes * countGPUs(record[7])
	}
	return all, nil
}

// parseCount reads a number, which has a plus after it if it is the least of several.
func parseCount(text string) int64 {
	count, _ := strconv.ParseInt(strings.TrimSuffix(strings.TrimSpace(text), "+"), 10, 64)
	return count
}

// countGPUs reads a node's generic resources, such as "gpu:a100:4(S:0,2),gpu:t4:1,shard:8".
func countGPUs(resources string) (count int64) {
	for resource := range strings.SplitSeq(regexp.MustCompile(`\([^)]*\)`).ReplaceAllString(resources, ""), ",") {
		if parts := strings.Split(resource, ":"); parts[0] == "gpu" {
			count += parseCount(parts[len(parts)-1])
		}
	}
	return count
}
