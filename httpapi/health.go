package httpapi

import (
	"context"
	"errors"
	"fmt"
	"io"
	"log/slog"
	"net"
	"net/http"
	"strings"
	"time"
)

const checkTimeout = 5 * time.Second

// Check is one named part of the agent's health. Its error is shown to anyone who
// can reach the health listener, so it must hold no pod data.
type Check struct {
	Name string
	Run  func(context.Context) error
}

// Health holds the checks of /healthz and of /readyz. It must not change while it is served.
type Health struct {
	Live, Ready []Check
}

// CheckLive runs the checks of /healthz.
func (h *Health) CheckLive(ctx context.Context) error { return errors.Join(runChecks(ctx, h.Live)...) }

// ServeHealth serves /healthz, /readyz and /metrics over plain HTTP until ctx
// ends, and then returns nil. It closes the listener.
func ServeHealth(ctx context.Context, listener net.Listener, health *Health, metrics http.Handler) error {
	mux := http.NewServeMux()
	mux.Handle("GET /metrics", metrics)
	mux.Handle("GET /healthz", checksHandler("healthz", health.Live))
	mux.Handle("GET /readyz", checksHandler("readyz", health.Ready))
	server := newServer(ctx, mux, slog.Default())
	return serveUntil(ctx, server, func() error { return server.Serve(listener) }, server.Shutdown)
}

func checksHandler(name string, checks []Check) http.HandlerFunc {
	return func(w http.ResponseWriter, r *http.Request) {
		verbose := r.URL.Query().Has("verbose")
		var report strings.Builder
		failed := false
		for i, err := range runChecks(r.Context(), checks) {
			if err != nil {
				failed = true
				fmt.Fprintf(&report, "[-]%s failed: %v\n", checks[i].Name, err)
			} else if verbose {
				fmt.Fprintf(&report, "[+]%s ok\n", checks[i].Name)
			}
		}
		if failed {
			http.Error(w, report.String()+name+" check failed", http.StatusInternalServerError)
			return
		}
		body := "ok"
		if verbose {
			body = report.String() + name + " check passed\n"
		}
		setPlainText(w)
		_, _ = io.WriteString(w, body)
	}
}

// runChecks answers in time even if a check is stuck, which is when it matters most.
func runChecks(ctx context.Context, checks []Check) []error {
	ctx, cancel := context.WithTimeoutCause(ctx, checkTimeout, fmt.Errorf("no answer in %s", checkTimeout))
	defer cancel()
	answers := make([]chan error, len(checks))
	for i, check := range checks {
		answers[i] = make(chan error, 1)
		go func() { answers[i] <- check.Run(ctx) }()
	}
	results := make([]error, len(checks))
	for i, answer := range answers {
		select {
		case results[i] = <-answer:
		case <-ctx.Done():
			results[i] = context.Cause(ctx)
			if len(answer) > 0 {
				results[i] = <-answer
			}
		}
	}
	return results
}
