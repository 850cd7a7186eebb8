package telemetry

import (
	"context"
	"errors"
	"io"
	"log/slog"
	"maps"
	"slices"
	"strconv"

	"github.com/sirupsen/logrus"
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

// nameLevel spells the levels that lie between slog's own, as klog's do.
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
