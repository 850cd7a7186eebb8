package pods

import (
	"errors"
	"fmt"
	"testing"
	"time"

	"github.com/google/go-cmp/cmp"
	"go.opentelemetry.io/otel"
	"go.opentelemetry.io/otel/attribute"
	sdktrace "go.opentelemetry.io/otel/sdk/trace"
	"go.opentelemetry.io/otel/sdk/trace/tracetest"
	"go.opentelemetry.io/otel/trace/noop"
)

func TestEveryStartTraceEnds(t *testing.T) {
	spans := tracetest.NewSpanRecorder()
	otel.SetTracerProvider(sdktrace.NewTracerProvider(sdktrace.WithSpanProcessor(spans)))
	defer otel.SetTracerProvider(noop.NewTracerProvider())
	withRig(t, func(r *rig) {
		r.setBackend(errors.New("away"), false)
		stuck := r.create("stuck")
		r.create("refused")
		r.pass(time.Hour)
		r.setBackend(nil, false)
		r.pass(time.Minute)
		r.exit(stuck, 0)

		r.setBackend(nil, true)
		r.create("deleted")
		r.pass(time.Second)
		r.forceDelete("deleted")

		r.create("interrupted")
		r.pass(2 * time.Second)
		r.stopAgent()
		r.setBackend(nil, false)
		r.startAgent()
		r.exit(r.pod("interrupted").UID, 0)
		r.create("ready")
	})

	var got []string
	for _, span := range spans.Ended() {
		if attrs := attribute.NewSet(span.Attributes()...); !span.Parent().IsValid() {
			name, _ := attrs.Value("k8s.pod.name")
			how, _ := attrs.Value("vkubelet.outcome")
			got = append(got, fmt.Sprintf("%s: %s after %s, %s", name.AsString(), how.AsString(), span.EndTime().Sub(span.StartTime()), span.Status().Code))
		}
	}
	want := []string{
		"refused: failed after 0s, Error", "stuck: timeout after 10m0s, Error", "deleted: deleted after 1s, Unset",
		"interrupted: agent stopped after 2s, Unset", "ready: ready after 0s, Unset",
	}
	if diff := cmp.Diff(want, got); diff != "" || len(spans.Started()) != len(spans.Ended()) {
		t.Errorf("%d spans started and %d ended:\n%s", len(spans.Started()), len(spans.Ended()), diff)
	}
}
