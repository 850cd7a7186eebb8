package telemetry

import (
	"context"
	"errors"
	"fmt"
	"io"
	"log/slog"
	"maps"
	"slices"
	"strconv"
	"strings"

	"github.com/sirupsen/logrus"
	"go.opentelemetry.io/otel/trace"
	"k8s.io/klog/v2"
)

// clientTraceLevel is klog's verbosity 6: one line for each request. Higher
// ones would add headers and bodies, and with them Secrets.
const clientTraceLevel = slog.Level(-6)

// LogOptions says what to log and how. A level below debug is called trace, and
// adds the detail of the Kubernetes libraries.
type LogOptions struct {
	Level slog.Level
	JSON  bool
}

// NewLogger returns a logger that writes to w.
func NewLogger(w io.Writer, opts LogOptions) *slog.Logger {
	handlerOpts := &slog.HandlerOptions{Level: opts.Level, ReplaceAttr: nameLevel}
	if opts.JSON {
		return slog.New(slog.NewJSONHandler(w, handlerOpts))
	}
	return slog.New(slog.NewTextHandler(w, handlerOpts))
}

// RouteLibraries sends the output of klog, logrus and the standard log package to
// log. Call it once, before any goroutine that logs is started.
func RouteLibraries(log *slog.Logger) {
	slog.SetDefault(log)
	klog.SetSlogLogger(libraryLogger(log))
	routeLogrus(logrus.StandardLogger(), log)
	if log.Enabled(context.Background(), clientTraceLevel) {
		// client-go asks klog's own verbosity whether to log requests at all.
		_ = new(klog.Level).Set(strconv.Itoa(-int(clientTraceLevel))) // any number is accepted
	}
}

func libraryLogger(log *slog.Logger) *slog.Logger {
	minLevel := slog.LevelInfo
	if log.Enabled(context.Background(), clientTraceLevel) {
		minLevel = clientTraceLevel
	}
	return slog.New(libraryHandler{log.Handler(), minLevel})
}

// nameLevel shows klog's verbosity levels, which lie between slog's own, as TRACE.
func nameLevel(groups []string, attr slog.Attr) slog.Attr {
	if attr.Key != slog.LevelKey || len(groups) > 0 {
		return attr
	}
	if level, ok := attr.Value.Any().(slog.Level); ok && level < slog.LevelInfo && level != slog.LevelDebug {
		return slog.String(slog.LevelKey, "TRACE")
	}
	return attr
}

// libraryHandler drops klog's records below a level.
type libraryHandler struct {
	slog.Handler
	minLevel slog.Level
}

func (h libraryHandler) Enabled(ctx context.Context, level slog.Level) bool {
	return level >= h.minLevel && h.Handler.Enabled(ctx, level)
}

func (h libraryHandler) WithAttrs(attrs []slog.Attr) slog.Handler {
	return libraryHandler{h.Handler.WithAttrs(attrs), h.minLevel}
}

func (h libraryHandler) WithGroup(name string) slog.Handler {
	return libraryHandler{h.Handler.WithGroup(name), h.minLevel}
}

// Handle lowers to debug client-go's error about a request that the agent
// cancelled itself, as it does with each watch that it no longer needs.
func (h libraryHandler) Handle(ctx context.Context, record slog.Record) error {
	if record.Message == "Unexpected error when reading response body" {
		for attr := range record.Attrs {
			if err, ok := attr.Value.Any().(error); ok && errors.Is(err, context.Canceled) {
				record.Level = slog.LevelDebug
			}
		}
	}
	if !h.Handler.Enabled(ctx, record.Level) {
		return nil
	}
	return h.Handler.Handle(ctx, record)
}

// routeLogrus is for the container libraries, which log through it.
func routeLogrus(from *logrus.Logger, to *slog.Logger) {
	from.SetOutput(io.Discard)
	from.AddHook(logrusHook{to})
	if to.Enabled(context.Background(), clientTraceLevel) {
		from.SetLevel(logrus.DebugLevel)
	}
}

type logrusHook struct{ log *slog.Logger }

func (logrusHook) Levels() []logrus.Level { return logrus.AllLevels }

func (h logrusHook) Fire(entry *logrus.Entry) error {
	level := clientTraceLevel
	switch {
	case entry.Level <= logrus.ErrorLevel:
		level = slog.LevelError
	case entry.Level == logrus.WarnLevel:
		level = slog.LevelWarn
	case entry.Level == logrus.InfoLevel:
		level = slog.LevelInfo
	}
	var attrs []slog.Attr
	for _, key := range slices.Sorted(maps.Keys(entry.Data)) {
		attrs = append(attrs, slog.Any(key, entry.Data[key]))
	}
	h.log.LogAttrs(context.Background(), level, entry.Message, attrs...) //nolint:sloglint // The message is the library's.
	return nil
}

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

// plainAttr formats a value as the log on stderr does, since the bridge handles few types.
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
