package supervisor

import (
	"context"
	"log/slog"
	"strings"
	"sync/atomic"

	"go.opentelemetry.io/otel"
	"go.opentelemetry.io/otel/attribute"
	"go.opentelemetry.io/otel/codes"
	"go.opentelemetry.io/otel/trace"
)

// startTrace holds the span of a pod's start, and nil outside a traced one. Operations
// read it with the worker unlocked.
type startTrace struct {
	atomic.Pointer[trace.SpanContext]
}

// follow keeps the span of a Sync's context, but not the context: operations outlive the call.
func (t *startTrace) follow(ctx context.Context) {
	if span := trace.SpanContextFromContext(ctx); span.IsSampled() {
		t.Store(new(span))
	} else {
		t.Store(nil)
	}
}

// withSpan gives a span to each try of an operation that is part of the start.
func (t *startTrace) withSpan(key opKey, do opFunc) opFunc {
	root, name := t.Load(), key.kind.spanName()
	if root == nil || name == "" {
		return do
	}
	return func(ctx context.Context) (func(), error) {
		ctx, span := otel.Tracer("vkubelet").Start(trace.ContextWithSpanContext(ctx, *root), name)
		defer span.End()
		if key.container != "" {
			span.SetAttributes(attribute.String("k8s.container.name", key.container))
		}
		commit, err := do(ctx)
		if err != nil {
			// Other bytes would cost the whole batch of spans.
			span.SetStatus(codes.Error, strings.ToValidUTF8(err.Error(), "?"))
		}
		return commit, err
	}
}

func (k opKind) spanName() string {
	switch k {
	case opMount:
		return "volumes"
	case opStartSandbox:
		return "sandbox"
	case opStart:
		return "start"
	case opPostStart:
		return "postStart"
	default:
		return ""
	}
}

// tracedHandler adds the trace to a pod's log lines while its start lasts.
type tracedHandler struct {
	slog.Handler
	start *startTrace
}

func (h tracedHandler) Handle(ctx context.Context, line slog.Record) error {
	root := h.start.Load()
	if root == nil {
		return h.Handler.Handle(ctx, line)
	}
	ids := []slog.Attr{slog.String("trace_id", root.TraceID().String()), slog.String("span_id", root.SpanID().String())} //nolint:sloglint // OpenTelemetry names these keys.
	return h.Handler.WithAttrs(ids).Handle(ctx, line)
}

func (h tracedHandler) WithAttrs(attrs []slog.Attr) slog.Handler {
	return tracedHandler{h.Handler.WithAttrs(attrs), h.start}
}

func (h tracedHandler) WithGroup(name string) slog.Handler {
	return tracedHandler{h.Handler.WithGroup(name), h.start}
}
