package telemetry

import (
	"context"
	"errors"
	"io"
	"log/slog"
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
	floor := slog.LevelInfo
	if log.Enabled(context.Background(), clientTraceLevel) {
		floor = clientTraceLevel
	}
	return slog.New(floorHandler{calmHandler{log.Handler()}, floor})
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

// floorHandler drops the records below a level.
type floorHandler struct {
	slog.Handler
	floor slog.Level
}

func (h floorHandler) Enabled(ctx context.Context, level slog.Level) bool {
	return level >= h.floor && h.Handler.Enabled(ctx, level)
}

func (h floorHandler) WithAttrs(attrs []slog.Attr) slog.Handler {
	return floorHandler{h.Handler.WithAttrs(attrs), h.floor}
}

func (h floorHandler) WithGroup(name string) slog.Handler {
	return floorHandler{h.Handler.WithGroup(name), h.floor}
}

// calmHandler lowers client-go's error about a request that the agent cancelled
// itself, as it does with each watch that it no longer needs.
type calmHandler struct{ slog.Handler }

func (h calmHandler) Handle(ctx context.Context, record slog.Record) error {
	if record.Message == "Unexpected error when reading response body" {
		for attr := range record.Attrs {
			if err, ok := attr.Value.Any().(error); ok && errors.Is(err, context.Canceled) {
				record.Level = slog.LevelDebug
			}
		}
	}
	if !h.Enabled(ctx, record.Level) {
		return nil
	}
	return h.Handler.Handle(ctx, record)
}

func (h calmHandler) WithAttrs(attrs []slog.Attr) slog.Handler {
	return calmHandler{h.Handler.WithAttrs(attrs)}
}

func (h calmHandler) WithGroup(name string) slog.Handler {
	return calmHandler{h.Handler.WithGroup(name)}
}
