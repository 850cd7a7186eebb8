package telemetry

import (
	"context"
	"io"
	"log/slog"
	"strings"
	"testing"

	"github.com/sirupsen/logrus"
	"k8s.io/klog/v2"
)

func TestLibraryDetailNeedsTrace(t *testing.T) {
	defer klog.ClearLogger()
	for level, want := range map[slog.Level]int{slog.LevelWarn: 0, slog.LevelDebug: 1, slog.LevelDebug - 4: 3} {
		var out strings.Builder
		klog.SetSlogLogger(libraryLogger(NewLogger(&out, LogOptions{Level: level, JSON: true})))
		for _, verbosity := range []int{0, 4, 6, 7, 8} {
			klog.Background().WithValues("k", "v").V(verbosity).Info("line")
		}
		if got := strings.Count(out.String(), `"msg":"line"`); got != want || strings.Contains(out.String(), "DEBUG-") {
			t.Errorf("at level %v, want %d lines with plain levels:\n%s", level, want, &out)
		}
	}
}

func TestLogrusGoesToTheLog(t *testing.T) {
	var own, out strings.Builder
	library := logrus.New()
	library.SetOutput(&own)
	routeLogrus(library, NewLogger(&out, LogOptions{Level: slog.LevelDebug}))
	library.Debug("detail")
	library.WithField("path", "/a").Warn("odd")
	if got := out.String(); own.Len() > 0 || strings.Count(got, "\n") != 1 || !strings.Contains(got, "level=WARN msg=odd path=/a") {
		t.Errorf("logrus wrote %q itself, and the log got %q", &own, got)
	}
}

func TestCancelledWatchIsNoError(t *testing.T) {
	defer klog.ClearLogger()
	var out strings.Builder
	klog.SetSlogLogger(libraryLogger(NewLogger(&out, LogOptions{})))
	for _, err := range []error{context.Canceled, io.ErrUnexpectedEOF} {
		klog.Background().WithValues("k", "v").Error(err, "Unexpected error when reading response body")
	}
	if got := out.String(); strings.Count(got, "level=ERROR") != 1 || strings.Contains(got, "canceled") {
		t.Errorf("want the unexpected EOF alone, got:\n%s", got)
	}
}
