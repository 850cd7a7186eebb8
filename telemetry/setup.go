// Package telemetry sets up where the agent's logs, metrics and traces go. Other
// packages use the slog and OpenTelemetry APIs only.
package telemetry

import (
	"context"
	"errors"
	"fmt"
	"io"
	"log/slog"
	"net/http"
	"sync"
	"time"

	"github.com/go-logr/logr"
	"go.opentelemetry.io/contrib/bridges/otelslog"
	"go.opentelemetry.io/otel"
	sdklog "go.opentelemetry.io/otel/sdk/log"
	sdkmetric "go.opentelemetry.io/otel/sdk/metric"
	"go.opentelemetry.io/otel/sdk/resource"
	sdktrace "go.opentelemetry.io/otel/sdk/trace"
)

const (
	scope = "vkubelet"
	// flushTime is the longest that a collector can hold up the agent's exit.
	flushTime = time.Second
)

// Options configures Setup.
type Options struct {
	Log    LogOptions
	Stderr io.Writer
	// Environ has the OTEL_* variables.
	Environ map[string]string

	Node, Provider, OS, Version string
}

// Telemetry is the agent's log and metrics, and their exporters.
type Telemetry struct {
	// Log does not name the node; the libraries' lines do.
	Log *slog.Logger
	// Metrics answers Prometheus.
	Metrics http.Handler

	// local writes to stderr alone, so that news of a failed export causes no other.
	local   *slog.Logger
	flushes []func(context.Context) error
}

// Check returns the mistakes in the OTEL_* variables, and changes nothing.
func Check(environ map[string]string) error {
	_, err := readSettings(environ)
	return err
}

// Setup installs the global OpenTelemetry providers and routes the libraries'
// logs. Call it once, before any goroutine that logs is started. It never waits
// for a collector; an error is a mistake in the configuration.
func Setup(ctx context.Context, opts Options) (*Telemetry, error) {
	s, err := readSettings(opts.Environ)
	if err != nil {
		return nil, err
	}
	// The SDK reads the variables again, less leniently, and its complaints quote
	// them, headers included. What it is given below has the last word.
	otel.SetLogger(logr.Discard())
	otel.SetErrorHandler(otel.ErrorHandlerFunc(func(error) {}))

	stderr := NewLogger(opts.Stderr, opts.Log)
	t := &Telemetry{Log: stderr, local: stderr.With("node", opts.Node)}
	described, overruled := describe(opts, s.attributes)
	if err := t.startLogs(ctx, s, described, opts.Log.Level); err != nil {
		return nil, fmt.Errorf("OTEL_LOGS_EXPORTER: %w", err)
	}
	if err := t.startTraces(ctx, s, described); err != nil {
		return nil, fmt.Errorf("OTEL_TRACES_EXPORTER: %w", err)
	}
	if err := t.startMetrics(ctx, s, described, opts); err != nil {
		return nil, fmt.Errorf("OTEL_METRICS_EXPORTER: %w", err)
	}
	otel.SetErrorHandler(newFailureLog(t.local, s))

	log := t.Log.With("node", opts.Node)
	RouteLibraries(log)
	for _, kept := range overruled {
		log.Warn("ignoring an attribute in OTEL_RESOURCE_ATTRIBUTES, as the agent sets it", "attribute", string(kept.Key), "value", kept.Value.AsString())
	}
	for _, to := range s.destinations() {
		log.Info("exporting over OTLP", "signal", to.signal.path(), "protocol", string(to.protocol), "endpoint", to.url.String())
	}
	return t, nil
}

func (t *Telemetry) startLogs(ctx context.Context, s settings, described *resource.Resource, level slog.Level) error {
	if s.logs == nil {
		return nil
	}
	exporter, err := s.logs.logExporter(ctx)
	if err != nil {
		return err
	}
	logs := sdklog.NewLoggerProvider(sdklog.WithResource(described), sdklog.WithProcessor(sdklog.NewBatchProcessor(exporter,
		sdklog.WithExportInterval(s.logBatch.delay), sdklog.WithExportTimeout(s.logBatch.timeout),
		sdklog.WithMaxQueueSize(s.logBatch.queue), sdklog.WithExportMaxBatchSize(s.logBatch.size))))
	t.flushes = append(t.flushes, logs.Shutdown)
	exported := exportHandler{Handler: otelslog.NewHandler(scope, otelslog.WithLoggerProvider(logs))}
	t.Log = slog.New(slog.NewMultiHandler(t.Log.Handler(), floorHandler{exported, level}))
	return nil
}

func (t *Telemetry) startTraces(ctx context.Context, s settings, described *resource.Resource) error {
	if s.traces == nil {
		return nil
	}
	exporter, err := s.traces.spanExporter(ctx)
	if err != nil {
		return err
	}
	traces := sdktrace.NewTracerProvider(sdktrace.WithResource(described), sdktrace.WithSampler(s.sampler), sdktrace.WithBatcher(exporter,
		sdktrace.WithBatchTimeout(s.spanBatch.delay), sdktrace.WithExportTimeout(s.spanBatch.timeout),
		sdktrace.WithMaxQueueSize(s.spanBatch.queue), sdktrace.WithMaxExportBatchSize(s.spanBatch.size)))
	t.flushes = append(t.flushes, traces.Shutdown)
	otel.SetTracerProvider(traces)
	return nil
}

func (t *Telemetry) startMetrics(ctx context.Context, s settings, described *resource.Resource, opts Options) error {
	scraped, handler, err := newPrometheus()
	if err != nil {
		return err
	}
	options := []sdkmetric.Option{sdkmetric.WithResource(described), sdkmetric.WithReader(scraped)}
	if s.metrics != nil {
		exporter, err := s.metrics.metricExporter(ctx)
		if err != nil {
			return err
		}
		pushed := sdkmetric.NewPeriodicReader(exporter, sdkmetric.WithInterval(s.metricInterval), sdkmetric.WithTimeout(s.metricTimeout))
		t.flushes = append(t.flushes, pushed.Shutdown)
		options = append(options, sdkmetric.WithReader(pushed))
	}
	meters := sdkmetric.NewMeterProvider(options...)
	otel.SetMeterProvider(meters)
	t.Metrics = handler
	return measureProcess(ctx, meters.Meter(scope), opts)
}

// Shutdown sends what is waiting, for a second at most. The log still works
// afterwards, on stderr.
func (t *Telemetry) Shutdown() {
	ctx, cancel := context.WithTimeout(context.Background(), flushTime)
	defer cancel()
	var flushing sync.WaitGroup
	for _, flush := range t.flushes {
		flushing.Go(func() {
			if err := flush(ctx); err != nil && ctx.Err() == nil {
				otel.Handle(err)
			}
		})
	}
	go func() {
		flushing.Wait()
		cancel()
	}()
	<-ctx.Done()
	if errors.Is(ctx.Err(), context.DeadlineExceeded) {
		t.local.Warn("not waiting any longer for the OTLP collector; the last telemetry is lost")
	}
}
