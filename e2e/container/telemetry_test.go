package container

import (
	"context"
	"errors"
	"io"
	"net/http"
	"net/http/httptest"
	"slices"
	"sync"
	"testing"

	traceservice "go.opentelemetry.io/proto/otlp/collector/trace/v1"
	tracepb "go.opentelemetry.io/proto/otlp/trace/v1"
	"google.golang.org/protobuf/proto"
	v1 "k8s.io/api/core/v1"

	"github.com/vkubelet/vkubelet/e2e/expect"
)

func TestTraceShowsThePull(t *testing.T) {
	t.Parallel()
	var mu sync.Mutex
	spans := map[string]*tracepb.Span{}
	collector := httptest.NewServer(http.HandlerFunc(func(_ http.ResponseWriter, r *http.Request) {
		var request traceservice.ExportTraceServiceRequest
		body, err := io.ReadAll(r.Body)
		if err := errors.Join(err, proto.Unmarshal(body, &request)); err != nil {
			t.Error(err)
		}
		mu.Lock()
		defer mu.Unlock()
		for _, resource := range request.GetResourceSpans() {
			for _, scope := range resource.GetScopeSpans() {
				for _, span := range scope.GetSpans() {
					spans[string(span.GetSpanId())] = span
				}
			}
		}
	}))
	t.Cleanup(collector.Close)
	n := newNode(t, "OTEL_EXPORTER_OTLP_TRACES_ENDPOINT="+collector.URL, "OTEL_BSP_SCHEDULE_DELAY=20")
	n.Start()
	n.prints(n.pulling(push(t, marked(t, "traced")), v1.PullIfNotPresent), "traced")

	var paths []string
	expect.Eventually(t, "the pod's trace", func(context.Context) error {
		mu.Lock()
		defer mu.Unlock()
		paths = nil
		for _, span := range spans {
			path := span.GetName()
			for parent := spans[string(span.GetParentSpanId())]; parent != nil; parent = spans[string(parent.GetParentSpanId())] {
				path = parent.GetName() + "/" + path
			}
			paths = append(paths, path)
		}
		if !slices.Contains(paths, "pod start") {
			return errors.New("no root yet")
		}
		return nil
	})
	slices.Sort(paths)
	expect.Equal(t, "spans", slices.Compact(paths), []string{
		"pod start", "pod start/admission", "pod start/sandbox", "pod start/start", "pod start/start/pull", "pod start/status write", "pod start/volumes",
	})
}
