package telemetry

import (
	"context"
	"errors"
	"net/url"
	"time"

	"github.com/prometheus/client_golang/prometheus"
	"github.com/prometheus/otlptranslator"
	"go.opentelemetry.io/otel/attribute"
	"go.opentelemetry.io/otel/metric"
	sdkmetric "go.opentelemetry.io/otel/sdk/metric"
	"go.opentelemetry.io/otel/sdk/metric/exemplar"
)

// kubeletScope names the meter for metrics that the kubelet has too. They keep its
// spelling, and are served on the kubelet API alone.
const kubeletScope = "kubelet"

// splitMeters keeps the instruments of kubeletScope from the readers of the agent's own.
type splitMeters struct {
	metric.MeterProvider
	kubelet metric.Meter
}

func (m splitMeters) Meter(name string, opts ...metric.MeterOption) metric.Meter {
	if name == kubeletScope {
		return m.kubelet
	}
	return m.MeterProvider.Meter(name, opts...)
}

func newKubeletMeter() (metric.Meter, prometheus.Gatherer, error) {
	reader, registry, err := newPrometheus(otlptranslator.UnderscoreEscapingWithoutSuffixes)
	if err != nil {
		return nil, nil, err
	}
	meters := sdkmetric.NewMeterProvider(sdkmetric.WithReader(reader), sdkmetric.WithExemplarFilter(exemplar.AlwaysOffFilter))
	return meters.Meter(kubeletScope), registry, nil
}

// restClientMetrics is called for each request that client-go makes.
type restClientMetrics struct {
	apiErrors apiErrorCounter
	requests  metric.Int64Counter
	duration  metric.Float64Histogram
}

func newRESTClientMetrics(kubelet metric.Meter, apiErrors apiErrorCounter) (restClientMetrics, error) {
	requests, requestsErr := kubelet.Int64Counter("rest_client_requests_total", metric.WithDescription("Requests to an API server, by their outcome."))
	duration, durationErr := kubelet.Float64Histogram("rest_client_request_duration_seconds", metric.WithDescription("Time that requests to an API server took."),
		metric.WithExplicitBucketBoundaries(0.005, 0.025, 0.1, 0.25, 0.5, 1, 2, 4, 8, 15, 30, 60))
	return restClientMetrics{apiErrors, requests, duration}, errors.Join(requestsErr, durationErr)
}

func (m restClientMetrics) Increment(ctx context.Context, code, method, host string) {
	m.apiErrors.Increment(ctx, code, method, host)
	m.requests.Add(ctx, 1, metric.WithAttributes(attribute.String("code", code), attribute.String("host", host), attribute.String("method", method)))
}

func (m restClientMetrics) Observe(ctx context.Context, verb string, to url.URL, took time.Duration) {
	m.duration.Record(ctx, took.Seconds(), metric.WithAttributes(attribute.String("host", to.Host), attribute.String("verb", verb)))
}
