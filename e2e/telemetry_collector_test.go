package e2e

import (
	"compress/gzip"
	"context"
	"io"
	"maps"
	"net/http"
	"slices"
	"strings"
	"sync"
	"testing"

	logservice "go.opentelemetry.io/proto/otlp/collector/logs/v1"
	metricservice "go.opentelemetry.io/proto/otlp/collector/metrics/v1"
	traceservice "go.opentelemetry.io/proto/otlp/collector/trace/v1"
	commonpb "go.opentelemetry.io/proto/otlp/common/v1"
	logpb "go.opentelemetry.io/proto/otlp/logs/v1"
	metricpb "go.opentelemetry.io/proto/otlp/metrics/v1"
	tracepb "go.opentelemetry.io/proto/otlp/trace/v1"
	"google.golang.org/grpc"
	_ "google.golang.org/grpc/encoding/gzip"
	"google.golang.org/grpc/metadata"
	"google.golang.org/protobuf/encoding/prototext"
	"google.golang.org/protobuf/proto"

	"github.com/vkubelet/vkubelet/e2e/harness"
)

// collector is an OTLP receiver that keeps all it is sent.
type collector struct {
	// env points an agent at it, and has spans and logs sent at once.
	env []string

	mu  sync.Mutex
	got received
}

type received struct {
	spans   []*tracepb.Span
	logs    []*logpb.LogRecord
	metrics []*metricpb.Metric
	// resources and credentials hold each signal's latest attributes and Authorization header.
	resources   map[string]map[string]string
	credentials map[string]string
	requests    []proto.Message
}

func newCollector(t *testing.T, protocol string) *collector {
	listener := harness.Listen(t)
	c := &collector{
		env: []string{
			"OTEL_EXPORTER_OTLP_ENDPOINT=http://" + listener.Addr().String(), "OTEL_EXPORTER_OTLP_PROTOCOL=" + protocol,
			"OTEL_BSP_SCHEDULE_DELAY=20", "OTEL_BLRP_SCHEDULE_DELAY=20",
		},
		got: received{resources: map[string]map[string]string{}, credentials: map[string]string{}},
	}
	if protocol == "grpc" {
		server := grpc.NewServer()
		traceservice.RegisterTraceServiceServer(server, traceReceiver{c: c})
		metricservice.RegisterMetricsServiceServer(server, metricReceiver{c: c})
		logservice.RegisterLogsServiceServer(server, logReceiver{c: c})
		go func() { _ = server.Serve(listener) }()
		t.Cleanup(server.Stop)
		return c
	}
	mux := http.NewServeMux()
	mux.Handle("POST /v1/traces", c.overHTTP(t, &traceservice.ExportTraceServiceRequest{}))
	mux.Handle("POST /v1/metrics", c.overHTTP(t, &metricservice.ExportMetricsServiceRequest{}))
	mux.Handle("POST /v1/logs", c.overHTTP(t, &logservice.ExportLogsServiceRequest{}))
	serveOn(t, listener, mux)
	return c
}

func (c *collector) overHTTP(t *testing.T, kind proto.Message) http.HandlerFunc {
	return func(_ http.ResponseWriter, r *http.Request) {
		var body io.Reader = r.Body
		var err error
		if r.Header.Get("Content-Encoding") == "gzip" {
			if body, err = gzip.NewReader(body); err != nil {
				return
			}
		}
		data, err := io.ReadAll(body)
		if err != nil {
			return // The agent left.
		}
		request := proto.Clone(kind)
		if err := proto.Unmarshal(data, request); err != nil {
			t.Errorf("%s: %v", r.URL, err)
		}
		c.take(request, r.Header.Get("Authorization"))
	}
}

type (
	traceReceiver struct {
		traceservice.UnimplementedTraceServiceServer
		c *collector
	}
	metricReceiver struct {
		metricservice.UnimplementedMetricsServiceServer
		c *collector
	}
	logReceiver struct {
		logservice.UnimplementedLogsServiceServer
		c *collector
	}
)

func (r traceReceiver) Export(ctx context.Context, request *traceservice.ExportTraceServiceRequest) (*traceservice.ExportTraceServiceResponse, error) {
	r.c.take(request, credentialOf(ctx))
	return &traceservice.ExportTraceServiceResponse{}, nil
}

func (r metricReceiver) Export(ctx context.Context, request *metricservice.ExportMetricsServiceRequest) (*metricservice.ExportMetricsServiceResponse, error) {
	r.c.take(request, credentialOf(ctx))
	return &metricservice.ExportMetricsServiceResponse{}, nil
}

func (r logReceiver) Export(ctx context.Context, request *logservice.ExportLogsServiceRequest) (*logservice.ExportLogsServiceResponse, error) {
	r.c.take(request, credentialOf(ctx))
	return &logservice.ExportLogsServiceResponse{}, nil
}

func credentialOf(ctx context.Context) string {
	return strings.Join(metadata.ValueFromIncomingContext(ctx, "authorization"), ",")
}

func (c *collector) take(request proto.Message, credential string) {
	c.mu.Lock()
	defer c.mu.Unlock()
	c.got.requests = append(c.got.requests, request)
	from := func(signal string, resource []*commonpb.KeyValue) {
		c.got.resources[signal], c.got.credentials[signal] = attributesOf(resource), credential
	}
	switch request := request.(type) {
	case *traceservice.ExportTraceServiceRequest:
		for _, resource := range request.GetResourceSpans() {
			from("traces", resource.GetResource().GetAttributes())
			for _, scope := range resource.GetScopeSpans() {
				c.got.spans = append(c.got.spans, scope.GetSpans()...)
			}
		}
	case *metricservice.ExportMetricsServiceRequest:
		for _, resource := range request.GetResourceMetrics() {
			from("metrics", resource.GetResource().GetAttributes())
			for _, scope := range resource.GetScopeMetrics() {
				c.got.metrics = append(c.got.metrics, scope.GetMetrics()...)
			}
		}
	case *logservice.ExportLogsServiceRequest:
		for _, resource := range request.GetResourceLogs() {
			from("logs", resource.GetResource().GetAttributes())
			for _, scope := range resource.GetScopeLogs() {
				c.got.logs = append(c.got.logs, scope.GetLogRecords()...)
			}
		}
	}
}

func (c *collector) received() received {
	c.mu.Lock()
	defer c.mu.Unlock()
	got := c.got
	got.resources, got.credentials = maps.Clone(got.resources), maps.Clone(got.credentials)
	return got
}

// roots returns the traces of a pod's start.
func (r received) roots(pod string) []*tracepb.Span {
	return slices.DeleteFunc(slices.Clone(r.spans), func(span *tracepb.Span) bool {
		return len(span.GetParentSpanId()) > 0 || attributesOf(span.GetAttributes())["k8s.pod.name"] != pod
	})
}

func (r received) text() string {
	var all strings.Builder
	for _, request := range r.requests {
		all.WriteString(prototext.Format(request))
	}
	return all.String()
}

func attributesOf(list []*commonpb.KeyValue) map[string]string {
	attributes := map[string]string{}
	for _, attribute := range list {
		attributes[attribute.GetKey()] = attribute.GetValue().GetStringValue()
	}
	return attributes
}
