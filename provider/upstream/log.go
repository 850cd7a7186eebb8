package upstream

import (
	"context"
	"fmt"
	"log/slog"
	"maps"
	"slices"

	"github.com/virtual-kubelet/virtual-kubelet/log"
)

// logger is upstream's log.Logger on the agent's log. Upstream's own bridge to slog
// panics unless the first argument is a string, as in Error(err), and drops the others.
type logger struct {
	out *slog.Logger
}

func (l logger) write(level slog.Level, message string) {
	l.out.Log(context.Background(), level, message) //nolint:sloglint // The message is the provider's.
}

func (l logger) Debug(args ...any)                 { l.write(slog.LevelDebug, fmt.Sprint(args...)) }
func (l logger) Info(args ...any)                  { l.write(slog.LevelInfo, fmt.Sprint(args...)) }
func (l logger) Warn(args ...any)                  { l.write(slog.LevelWarn, fmt.Sprint(args...)) }
func (l logger) Error(args ...any)                 { l.write(slog.LevelError, fmt.Sprint(args...)) }
func (l logger) Debugf(format string, args ...any) { l.Debug(fmt.Sprintf(format, args...)) }
func (l logger) Infof(format string, args ...any)  { l.Info(fmt.Sprintf(format, args...)) }
func (l logger) Warnf(format string, args ...any)  { l.Warn(fmt.Sprintf(format, args...)) }
func (l logger) Errorf(format string, args ...any) { l.Error(fmt.Sprintf(format, args...)) }
func (l logger) Fatalf(format string, args ...any) { l.Fatal(fmt.Sprintf(format, args...)) }

// Fatal must not return. It panics, so that within a call from the adapter only that call fails.
func (l logger) Fatal(args ...any) {
	l.Error(args...)
	panic(fmt.Sprint(args...))
}

func (l logger) WithField(key string, value any) log.Logger { return logger{l.out.With(key, value)} }
func (l logger) WithError(err error) log.Logger             { return l.WithField("error", err) }

func (l logger) WithFields(fields log.Fields) log.Logger {
	for _, key := range slices.Sorted(maps.Keys(fields)) {
		l.out = l.out.With(key, fields[key])
	}
	return l
}
