package podsync

import (
	"context"
	"log/slog"

	"go.opentelemetry.io/otel"
	"go.opentelemetry.io/otel/trace"
	"go.opentelemetry.io/otel/trace/noop"
	v1 "k8s.io/api/core/v1"
)

// LogFor returns a logger whose lines name the pod, and the trace of its start if it has one.
func LogFor(log *slog.Logger, pod *v1.Pod, start trace.SpanContext) *slog.Logger {
	if pod.Name == "" {
		return log.With("uid", pod.UID)
	}
	log = log.With("pod", pod.Namespace+"/"+pod.Name, "uid", pod.UID)
	if start.IsSampled() {
		log = log.With("trace_id", start.TraceID().String(), "span_id", start.SpanID().String()) //nolint:sloglint // OpenTelemetry names these keys.
	}
	return log
}

// StepSpan begins a child of a pod's start. Outside a traced start it does nothing.
func StepSpan(ctx context.Context, start trace.SpanContext, name string) trace.Span {
	if !start.IsSampled() {
		return noop.Span{}
	}
	_, span := otel.Tracer("vkubelet").Start(trace.ContextWithSpanContext(ctx, start), name)
	return span
}

func (s *Syncer) logFor(pod *v1.Pod) *slog.Logger {
	return LogFor(s.opts.Log, pod, s.opts.Handler.StartSpan(pod.UID))
}
