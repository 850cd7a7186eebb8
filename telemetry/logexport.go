package telemetry

import (
	"context"
	"fmt"
	"log/slog"
	"strings"

	"go.opentelemetry.io/otel/trace"
)

// exportHandler prepares records for the OTLP bridge. A logger that has the
// attributes trace_id and span_id gets its records tied to that span.
type exportHandler struct {
	slog.Handler
	minLevel slog.Level
	span     trace.SpanContextConfig
}

func (h exportHandler) Enabled(_ context.Context, level slog.Level) bool { return level >= h.minLevel }

func (h exportHandler) Handle(ctx context.Context, record slog.Record) error {
	if h.span.TraceID.IsValid() {
		ctx = trace.ContextWithSpanContext(ctx, trace.NewSpanContext(h.span))
	}
	plain := slog.NewRecord(record.Time, record.Level, validText(record.Message), record.PC)
	for attr := range record.Attrs {
		plain.AddAttrs(plainAttr(attr))
	}
	return h.Handler.Handle(ctx, plain)
}

func (h exportHandler) WithAttrs(attrs []slog.Attr) slog.Handler {
	var plain []slog.Attr
	for _, attr := range attrs {
		// A malformed ID leaves the zero one, which ties nothing.
		switch attr.Key {
		case "trace_id":
			h.span.TraceID, _ = trace.TraceIDFromHex(attr.Value.String())
			h.span.TraceFlags = trace.FlagsSampled
		case "span_id":
			h.span.SpanID, _ = trace.SpanIDFromHex(attr.Value.String())
		default:
			plain = append(plain, plainAttr(attr))
		}
	}
	return exportHandler{h.Handler.WithAttrs(plain), h.minLevel, h.span}
}

func (h exportHandler) WithGroup(name string) slog.Handler {
	return exportHandler{h.Handler.WithGroup(name), h.minLevel, h.span}
}

// plainAttr spells a value as stderr does. The bridge knows few types.
func plainAttr(attr slog.Attr) slog.Attr {
	value := attr.Value.Resolve()
	switch value.Kind() {
	case slog.KindAny, slog.KindString, slog.KindDuration:
		return slog.String(attr.Key, validText(fmt.Sprintf("%+v", value.Any())))
	case slog.KindGroup:
		var members []slog.Attr
		for _, member := range value.Group() {
			members = append(members, plainAttr(member))
		}
		return slog.GroupAttrs(attr.Key, members...)
	default:
		return slog.Attr{Key: attr.Key, Value: value}
	}
}

// validText replaces invalid UTF-8, for which protobuf would refuse the whole batch.
func validText(text string) string { return strings.ToValidUTF8(text, "\uFFFD") }
