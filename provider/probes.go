package provider

import (
	"time"

	stats "k8s.io/kubelet/pkg/apis/stats/v1alpha1"
)

// ProbeReader serves /metrics/probes, which is empty for any other provider.
type ProbeReader interface {
	// Probes returns those of the pods that have not finished. It never blocks, and the caller owns the result.
	Probes() []ProbeStats
}

// ProbeStats counts the tries of one probe, over all runs of its container.
type ProbeStats struct {
	Pod       stats.PodReference
	Container string
	// Type is Startup, Readiness or Liveness.
	Type string
	// Successful holds the time that each such try took.
	Successful ProbeDurations
	// Unknown counts the tries that the node could not carry out.
	Failed, Unknown uint64
}

// ProbeDurations is a histogram. Its zero value is empty.
type ProbeDurations struct {
	Count uint64
	Sum   time.Duration
	// Buckets counts the tries that took at most each of ProbeBounds.
	Buckets [11]uint64
}

// ProbeBounds returns the upper bounds of the kubelet's buckets, in seconds.
func ProbeBounds() [11]float64 {
	return [...]float64{0.005, 0.01, 0.025, 0.05, 0.1, 0.25, 0.5, 1, 2.5, 5, 10}
}

// Observe adds a try.
func (d *ProbeDurations) Observe(took time.Duration) {
	d.Count++
	d.Sum += took
	for i, bound := range ProbeBounds() {
		if took.Seconds() <= bound {
			d.Buckets[i]++
		}
	}
}
