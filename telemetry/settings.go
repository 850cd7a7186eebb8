package telemetry

import (
	"errors"
	"slices"
	"strconv"
	"strings"
	"time"

	sdktrace "go.opentelemetry.io/otel/sdk/trace"
)

// settings is what the OTEL_* variables ask for.
type settings struct {
	// A signal that is not exported has no destination.
	traces, metrics, logs *destination

	attributes                    map[string]string
	sampler                       sdktrace.Sampler
	spanBatch, logBatch           batching
	metricInterval, metricTimeout time.Duration
}

// batching bounds what waits for a collector; the rest is dropped.
type batching struct {
	delay, timeout time.Duration
	queue, size    int
}

func readSettings(environ map[string]string) (settings, error) {
	v := &variables{environ: environ}
	if v.flag("OTEL_SDK_DISABLED") {
		return settings{}, nil
	}
	s := settings{
		traces:         v.destination(traces),
		metrics:        v.destination(metrics),
		logs:           v.destination(logs),
		attributes:     v.pairs("OTEL_RESOURCE_ATTRIBUTES"),
		sampler:        v.sampler(),
		spanBatch:      v.batching("OTEL_BSP_", 5*time.Second),
		logBatch:       v.batching("OTEL_BLRP_", time.Second),
		metricInterval: v.millis("OTEL_METRIC_EXPORT_INTERVAL", time.Minute),
		metricTimeout:  v.millis("OTEL_METRIC_EXPORT_TIMEOUT", 30*time.Second),
	}
	// The exporter reads this one itself.
	v.choice("OTEL_EXPORTER_OTLP_METRICS_TEMPORALITY_PREFERENCE", "cumulative", "delta", "lowmemory")
	if name := v.text("OTEL_SERVICE_NAME"); name != "" {
		s.attributes[serviceName] = name
	}
	return s, errors.Join(v.mistakes...)
}

func (s settings) destinations() []*destination {
	return slices.DeleteFunc([]*destination{s.traces, s.metrics, s.logs}, func(to *destination) bool { return to == nil })
}

func (v *variables) batching(prefix string, delay time.Duration) batching {
	queue := v.count(prefix+"MAX_QUEUE_SIZE", 2048)
	return batching{
		delay:   v.millis(prefix+"SCHEDULE_DELAY", delay),
		timeout: v.millis(prefix+"EXPORT_TIMEOUT", 30*time.Second),
		queue:   queue,
		size:    min(queue, v.count(prefix+"MAX_EXPORT_BATCH_SIZE", 512)),
	}
}

func (v *variables) sampler() sdktrace.Sampler {
	name := v.choice("OTEL_TRACES_SAMPLER", "always_on", "always_off", "traceidratio",
		"parentbased_always_on", "parentbased_always_off", "parentbased_traceidratio")
	kind, parentBased := strings.CutPrefix(name, "parentbased_")
	sampler := sdktrace.AlwaysSample()
	switch kind {
	case "always_off":
		sampler = sdktrace.NeverSample()
	case "traceidratio":
		sampler = sdktrace.TraceIDRatioBased(v.ratio("OTEL_TRACES_SAMPLER_ARG"))
	}
	if parentBased || name == "" {
		return sdktrace.ParentBased(sampler)
	}
	return sampler
}

func (v *variables) ratio(name string) float64 {
	if v.text(name) == "" {
		return 1
	}
	ratio, err := strconv.ParseFloat(v.text(name), 64)
	if err == nil && ratio >= 0 && ratio <= 1 {
		return ratio
	}
	v.refuse(name, "%q is not a number from 0 to 1", v.text(name))
	return 1
}
