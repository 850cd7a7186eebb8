// Package telemetry sets up where the agent's logs, metrics and traces go. Other
// packages use the slog and OpenTelemetry APIs only.
//
// The OpenTelemetry SDK and its exporters read the OTEL_* variables, except these:
//   - The exporter and the protocol, which the SDK leaves to its caller.
//   - The endpoint and TLS. The exporters take no gRPC endpoint without a scheme, let
//     INSECURE turn off TLS for an https:// URL, and never reload a client certificate.
//
// The SDK carries on after a bad value, while the agent must exit. So each variable is
// first tried on the SDK, and checked here only where the SDK would accept anything.
package telemetry

import (
	"context"
	"errors"
	"fmt"
	"io"
	"log/slog"
	"net/http"
	"slices"
	"sync"
	"time"

	"github.com/prometheus/client_golang/prometheus"
	"github.com/prometheus/client_golang/prometheus/promhttp"
	"github.com/prometheus/otlptranslator"
	"go.opentelemetry.io/contrib/bridges/otelslog"
	"go.opentelemetry.io/otel"
	"go.opentelemetry.io/otel/attribute"
	sdklog "go.opentelemetry.io/otel/sdk/log"
	sdkmetric "go.opentelemetry.io/otel/sdk/metric"
	"go.opentelemetry.io/otel/sdk/resource"
	sdktrace "go.opentelemetry.io/otel/sdk/trace"
)

const (
	scope = "vkubelet"
	// flushTimeout is the longest that a collector can hold up the agent's exit.
	flushTimeout = time.Second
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
	// Log has no node attribute, which its users add. The libraries' lines have it.
	Log *slog.Logger
	// Metrics serves the metrics in Prometheus' format.
	Metrics http.Handler
	// KubeletMetrics has those of the meter "kubelet", and of the process.
	KubeletMetrics prometheus.Gatherer

	// local writes to stderr alone, so that a warning about a failed export is not exported in turn.
	local   *slog.Logger
	flushes []func(context.Context) error
}

// Setup installs the global OpenTelemetry providers and routes the libraries'
// logs. Call it once, before any goroutine that logs is started. It never waits
// for a collector; an error is a mistake in the configuration.
func Setup(ctx context.Context, opts Options) (*Telemetry, error) {
	s, err := readSettings(opts.Environ)
	if err != nil {
		return nil, err
	}
	defer s.forSDK.showToSDK()()

	stderr := NewLogger(opts.Stderr, opts.Log)
	t := &Telemetry{Log: stderr, local: stderr.With("node", opts.Node)}
	res, overridden := newResource(opts)
	if err := t.startLogs(ctx, s, res, opts.Log.Level); err != nil {
		return nil, fmt.Errorf("OTEL_LOGS_EXPORTER: %w", err)
	}
	if err := t.startTraces(ctx, s, res); err != nil {
		return nil, fmt.Errorf("OTEL_TRACES_EXPORTER: %w", err)
	}
	if err := t.startMetrics(ctx, s, res, opts); err != nil {
		return nil, fmt.Errorf("OTEL_METRICS_EXPORTER: %w", err)
	}
	otel.SetErrorHandler(newFailureLog(t.local, s))

	log := t.Log.With("node", opts.Node)
	RouteLibraries(log)
	for _, attr := range overridden {
		log.Warn("ignoring an attribute in OTEL_RESOURCE_ATTRIBUTES, as the agent sets it", "attribute", string(attr.Key), "value", attr.Value.AsString())
	}
	for _, to := range s.destinations() {
		log.Info("exporting over OTLP", "signal", to.signal.path(), "protocol", string(to.protocol), "endpoint", to.url.String())
	}
	return t, nil
}

// newResource describes the agent. It also returns the agent's attributes that the user tried to change.
func newResource(opts Options) (res *resource.Resource, overridden []attribute.KeyValue) {
	defaults := []attribute.KeyValue{
		attribute.String("service.name", scope),
		attribute.String("service.version", opts.Version),
		attribute.String("service.instance.id", opts.Node),
	}
	fixed := []attribute.KeyValue{
		attribute.String("k8s.node.name", opts.Node),
		attribute.String("vkubelet.provider", opts.Provider),
		attribute.String("os.type", opts.OS),
	}
	users := resource.Environment()
	for _, attr := range fixed {
		if value, set := users.Set().Value(attr.Key); set && value != attr.Value {
			overridden = append(overridden, attr)
		}
	}
	// Of two attributes with one key, the later counts.
	return resource.NewSchemaless(slices.Concat(defaults, users.Attributes(), fixed)...), overridden
}

func (t *Telemetry) startLogs(ctx context.Context, s settings, res *resource.Resource, level slog.Level) error {
	if s.logs == nil {
		return nil
	}
	exporter, err := s.logs.logExporter(ctx)
	if err != nil {
		return err
	}
	logs := sdklog.NewLoggerProvider(sdklog.WithResource(res), sdklog.WithProcessor(sdklog.NewBatchProcessor(exporter)))
	t.flushes = append(t.flushes, logs.Shutdown)
	exported := exportHandler{Handler: otelslog.NewHandler(scope, otelslog.WithLoggerProvider(logs)), minLevel: level}
	t.Log = slog.New(slog.NewMultiHandler(t.Log.Handler(), exported))
	return nil
}

func (t *Telemetry) startTraces(ctx context.Context, s settings, res *resource.Resource) error {
	if s.traces == nil {
		return nil
	}
	exporter, err := s.traces.spanExporter(ctx)
	if err != nil {
		return err
	}
	traces := sdktrace.NewTracerProvider(sdktrace.WithResource(res), sdktrace.WithBatcher(exporter))
	t.flushes = append(t.flushes, traces.Shutdown)
	otel.SetTracerProvider(traces)
	return nil
}

func (t *Telemetry) startMetrics(ctx context.Context, s settings, res *resource.Resource, opts Options) error {
	scraped, registry, err := newPrometheus(otlptranslator.UnderscoreEscapingWithSuffixes)
	if err != nil {
		return err
	}
	kubelet, kubeletRegistry, err := newKubeletMeter()
	if err != nil {
		return err
	}
	options := []sdkmetric.Option{sdkmetric.WithResource(res), sdkmetric.WithReader(scraped)}
	if s.metrics != nil {
		exporter, err := s.metrics.metricExporter(ctx)
		if err != nil {
			return err
		}
		pushed := sdkmetric.NewPeriodicReader(exporter)
		t.flushes = append(t.flushes, pushed.Shutdown)
		options = append(options, sdkmetric.WithReader(pushed))
	}
	meters := sdkmetric.NewMeterProvider(options...)
	otel.SetMeterProvider(splitMeters{meters, kubelet})
	t.Metrics = promhttp.HandlerFor(registry, promhttp.HandlerOpts{ErrorHandling: promhttp.ContinueOnError})
	t.KubeletMetrics = kubeletRegistry
	return measureProcess(ctx, meters.Meter(scope), kubelet, opts)
}

// Shutdown sends what is waiting, for a second at most. The log still works
// afterwards, on stderr.
func (t *Telemetry) Shutdown() {
	ctx, cancel := context.WithTimeout(context.Background(), flushTimeout)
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
