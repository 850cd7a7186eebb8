// Package httpapi serves the kubelet's HTTPS API, the admission webhook, the agent's plain health checks,
// and the socket of the local commands.
package httpapi

import (
	"context"
	"fmt"
	"log/slog"
	"net"
	"net/http"
	"time"
)

const (
	requestReadTimeout = 30 * time.Second
	keepAliveTimeout   = 90 * time.Second
	// maxHeaderBytes also bounds an exec's command, which travels in the URL.
	maxHeaderBytes = 1 << 20
	// maxBodyBytes is lenient: no route reads a body.
	maxBodyBytes = 64 << 10
	// shutdownGrace is the time that requests have to tell their clients of a shutdown.
	shutdownGrace = time.Second
)

// newServer sets no write timeout, because streams last as long as their clients like.
func newServer(ctx context.Context, handler http.Handler, log *slog.Logger) *http.Server {
	return &http.Server{
		Handler:           withSmallBody(handler),
		BaseContext:       func(net.Listener) context.Context { return ctx },
		ReadHeaderTimeout: requestReadTimeout,
		ReadTimeout:       requestReadTimeout,
		IdleTimeout:       keepAliveTimeout,
		MaxHeaderBytes:    maxHeaderBytes,
		ErrorLog:          slog.NewLogLogger(log.Handler(), slog.LevelWarn),
	}
}

func withSmallBody(next http.Handler) http.HandlerFunc {
	return func(w http.ResponseWriter, r *http.Request) {
		if r.ContentLength > maxBodyBytes {
			w.Header().Set("Connection", "close") // or the server would wait for the body first
			http.Error(w, fmt.Sprintf("a request's body may have at most %d bytes", maxBodyBytes), http.StatusRequestEntityTooLarge)
			return
		}
		next.ServeHTTP(w, r)
	}
}

// serveUntil runs serve until it fails or ctx ends. In the second case, shutdown has
// shutdownGrace to wait for requests before their connections are closed.
func serveUntil(ctx context.Context, server *http.Server, serve func() error, shutdown func(context.Context) error) error {
	defer func() { _ = server.Close() }()
	served := make(chan error, 1)
	go func() { served <- serve() }()
	select {
	case err := <-served:
		return err
	case <-ctx.Done():
	}
	grace, cancel := context.WithTimeout(context.WithoutCancel(ctx), shutdownGrace)
	defer cancel()
	_ = shutdown(grace) // a client that is too slow is cut off, which is no failure of ours
	<-served
	return nil
}
