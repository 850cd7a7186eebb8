package pods

import (
	"context"
	"errors"

	"go.opentelemetry.io/otel/attribute"
	"go.opentelemetry.io/otel/metric"
	v1 "k8s.io/api/core/v1"
)

// operation is a method of the provider.
type operation string

const (
	opList   operation = "list"
	opSync   operation = "sync"
	opStop   operation = "stop"
	opRemove operation = "remove"
)

type instruments struct {
	meter          metric.Meter
	startDuration  metric.Float64Histogram
	providerErrors metric.Int64Counter
	// These two add up over the controllers of one process, as a gauge would not.
	pods, queueDepth metric.Int64ObservableUpDownCounter
}

// newInstruments returns usable instruments even with an error.
func newInstruments(meter metric.Meter) (instruments, error) {
	m := instruments{meter: meter}
	var errs [4]error
	m.startDuration, errs[0] = meter.Float64Histogram("vkubelet.pod.start.duration", metric.WithUnit("s"),
		metric.WithDescription("Time from first seeing a pod until the API server has it Ready."),
		metric.WithExplicitBucketBoundaries(0.025, 0.05, 0.1, 0.25, 0.5, 1, 2.5, 5, 10, 30, 60, 120, 300, 600))
	m.providerErrors, errs[1] = meter.Int64Counter("vkubelet.provider.errors", metric.WithDescription("Calls to the provider that failed, and are retried."))
	m.pods, errs[2] = meter.Int64ObservableUpDownCounter("vkubelet.pods", metric.WithDescription("Pods bound to the node, by phase."))
	m.queueDepth, errs[3] = meter.Int64ObservableUpDownCounter("vkubelet.queue.depth", metric.WithDescription("Pods that wait for a worker, or for a write of their status."))
	// A rate misses the first error of a series that did not exist before it.
	for _, op := range []operation{opList, opSync, opStop, opRemove} {
		m.providerErrors.Add(context.Background(), 0, label("operation", op))
	}
	return m, errors.Join(errs[:]...)
}

func label[T ~string](key string, value T) metric.MeasurementOption {
	return metric.WithAttributes(attribute.String(key, string(value)))
}

// providerFailed counts an error, unless the agent's own exit caused it.
func (c *Controller) providerFailed(ctx context.Context, op operation) {
	if ctx.Err() == nil {
		c.metrics.providerErrors.Add(ctx, 1, label("operation", op))
	}
}

func (c *Controller) observe(_ context.Context, o metric.Observer) error {
	counts := c.api.Phases()
	for _, phase := range []v1.PodPhase{v1.PodPending, v1.PodRunning, v1.PodSucceeded, v1.PodFailed, v1.PodUnknown} {
		o.ObserveInt64(c.metrics.pods, int64(counts[phase]), label("phase", phase))
	}
	o.ObserveInt64(c.metrics.queueDepth, int64(c.queue.Len()), label("queue", "pods"))
	o.ObserveInt64(c.metrics.queueDepth, int64(c.api.Queued()), label("queue", "status"))
	return nil
}
