package telemetry

import (
	"context"
	"io"
	"log/slog"
	"maps"
	"slices"

	"github.com/sirupsen/logrus"
)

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
	h.log.LogAttrs(context.Background(), level, entry.Message, attrs...)
	return nil
}
