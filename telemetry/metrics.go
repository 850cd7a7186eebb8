package telemetry

import (
	"context"
	"errors"
	"net/http"
	"strconv"

	"github.com/prometheus/client_golang/prometheus"
	"github.com/prometheus/client_golang/prometheus/collectors"
	"github.com/prometheus/otlptranslator"
	"go.opentelemetry.io/otel/attribute"
	otelprometheus "go.opentelemetry.io/otel/exporters/prometheus"
	"go.opentelemetry.io/otel/metric"
	sdkmetric "go.opentelemetry.io/otel/sdk/metric"
	utilruntime "k8s.io/apimachinery/pkg/util/runtime"
	clientmetrics "k8s.io/client-go/tools/metrics"
)

// noAnswer is client-go's code for a request that got no response.
const noAnswer = "<error>"

func newPrometheus(naming otlptranslator.TranslationStrategyOption) (sdkmetric.Reader, *prometheus.Registry, error) {
	registry := prometheus.NewRegistry()
	registry.MustRegister(collectors.NewGoCollector(), collectors.NewProcessCollector(collectors.ProcessCollectorOpts{}))
	reader, err := otelprometheus.New(otelprometheus.WithRegisterer(registry), otelprometheus.WithoutScopeInfo(), otelprometheus.WithoutTargetInfo(),
		otelprometheus.WithTranslationStrategy(naming))
	return reader, registry, err
}

// measureProcess adds the metrics that belong to no one part of the agent.
func measureProcess(ctx context.Context, meter, kubelet metric.Meter, opts Options) error {
	build := metric.WithAttributes(attribute.String("version", opts.Version), attribute.String("provider", opts.Provider))
	_, buildErr := meter.Int64ObservableGauge("vkubelet.build.info", metric.WithDescription("Always 1; the labels describe the agent."),
		metric.WithInt64Callback(func(_ context.Context, o metric.Int64Observer) error {
			o.Observe(1, build)
			return nil
		}))
	failed, failedErr := meter.Int64Counter("vkubelet.api.errors", metric.WithDescription("Requests to the API server that failed, by HTTP status."))
	unhandled, unhandledErr := meter.Int64Counter("vkubelet.unhandled.errors", metric.WithDescription("Errors that the Kubernetes libraries could only log."))
	requests, requestsErr := newRESTClientMetrics(kubelet, apiErrorCounter{failed})
	if err := errors.Join(buildErr, failedErr, unhandledErr, requestsErr); err != nil {
		return err
	}

	// A rate misses the first error of a series that did not exist before it.
	for _, code := range []string{noAnswer, "401", "403", "429", "500", "502", "503", "504"} {
		failed.Add(ctx, 0, withCode(code))
	}
	unhandled.Add(ctx, 0)

	clientmetrics.Register(clientmetrics.RegisterOpts{RequestResult: requests, RequestLatency: requests})
	utilruntime.ErrorHandlers = append(utilruntime.ErrorHandlers, func(ctx context.Context, err error, _ string, _ ...any) {
		if !errors.Is(err, context.Canceled) {
			unhandled.Add(ctx, 1)
		}
	})
	return nil
}

// apiErrorCounter is called for each request that client-go makes, and counts those that failed.
type apiErrorCounter struct{ failed metric.Int64Counter }

func (r apiErrorCounter) Increment(ctx context.Context, code, _, _ string) {
	status, err := strconv.Atoi(code)
	switch {
	case err != nil && errors.Is(ctx.Err(), context.Canceled), err == nil && status < http.StatusBadRequest:
		return
	case err == nil && http.StatusText(status) == "":
		code = "other"
	}
	r.failed.Add(ctx, 1, withCode(code))
}

func withCode(code string) metric.AddOption {
	return metric.WithAttributes(attribute.String("code", code))
}
