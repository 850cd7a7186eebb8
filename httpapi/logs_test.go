package httpapi_test

import (
	"context"
	"errors"
	"io"
	"net/http"
	"strings"
	"testing"
	"time"

	"github.com/google/go-cmp/cmp"

	"github.com/vkubelet/vkubelet/provider"
)

func TestLogOptionsReachTheProvider(t *testing.T) {
	asked := make(chan provider.LogOptions, 1)
	n := startNode(t, backend{logs: func(_ context.Context, c provider.ContainerRef, opts provider.LogOptions, w io.Writer) error {
		asked <- opts
		_, err := io.WriteString(w, string(c.Pod)+"/"+c.Name)
		return err
	}})
	n.get("/containerLogs/default/web/debug?previous=true&timestamps=true&tailLines=0&limitBytes=9&stream=Stderr&sinceTime=2026-01-02T15:04:05Z", 200, "uid-1/debug")
	want := provider.LogOptions{
		Previous: true, Timestamps: true, TailLines: new(int64), LimitBytes: 9, Stream: provider.Stderr,
		Since: time.Date(2026, 1, 2, 15, 4, 5, 0, time.UTC),
	}
	if diff := cmp.Diff(want, <-asked); diff != "" {
		t.Error(diff)
	}

	earliest := time.Now().Add(-time.Minute)
	n.get("/containerLogs/default/web/setup?sinceSeconds=60", 200, "uid-1/setup")
	if got := <-asked; got.TailLines != nil || got.Since.Before(earliest) || time.Since(got.Since) < time.Minute {
		t.Errorf("sinceSeconds=60 gave %+v", got)
	}
	n.get("/containerLogs/default/web/app?sinceSeconds=9223372036854775807", 200, "")
	if got := <-asked; got.Since.Year() > 1970 {
		t.Errorf("the largest sinceSeconds gave %v", got.Since)
	}
}

func TestMissingLogsAreWordedAsByTheKubelet(t *testing.T) {
	n := startNode(t, backend{logs: func(_ context.Context, _ provider.ContainerRef, opts provider.LogOptions, _ io.Writer) error {
		if opts.Previous {
			return provider.ErrNotFound
		}
		return provider.ErrNotStarted
	}})
	for path, text := range map[string]string{
		"app":                           `container "app" in pod "web" is waiting to start: PodInitializing`,
		"app?follow=true":               `container "app" in pod "web" is waiting to start: PodInitializing`,
		"setup":                         `container "setup" in pod "web" is waiting to start: trying and failing to pull image`,
		"debug":                         `container "debug" in pod "web" is waiting to start - no logs yet`,
		"app?previous=true&follow=true": `previous terminated container "app" in pod "web" not found`,
	} {
		n.get("/containerLogs/default/web/"+path, 400, text)
	}
}

func TestFollowedLogs(t *testing.T) {
	for name, http2 := range map[string]bool{"HTTP1": false, "HTTP2": true} {
		t.Run(name, func(t *testing.T) {
			lines, cancelled := make(chan string), make(chan struct{}, 1)
			n := startNode(t, backend{logs: func(ctx context.Context, _ provider.ContainerRef, opts provider.LogOptions, w io.Writer) error {
				for opts.Follow {
					select {
					case <-ctx.Done():
						cancelled <- struct{}{}
						return nil
					case line := <-lines:
						if line == "" {
							return errors.New("the disk broke")
						}
						_, _ = io.WriteString(w, line)
					}
				}
				return nil
			}})
			n.client.Transport.(*http.Transport).ForceAttemptHTTP2 = http2
			// The headers come before any line does, and each line as it is written.
			follow := func() io.ReadCloser {
				body := n.open("admin", "GET", "/containerLogs/default/web/app?follow=true").Body
				lines <- "one\n"
				_, err := io.ReadFull(body, make([]byte, 4))
				must(t, err)
				return body
			}
			wantBroken := func(body io.ReadCloser, text string) {
				defer func() { _ = body.Close() }()
				if rest, err := io.ReadAll(body); err == nil || !strings.Contains(string(rest), text) {
					t.Errorf("got %q and error %v, want %q and an error", rest, err, text)
				}
			}

			must(t, follow().Close())
			await(t, cancelled)

			body := follow()
			lines <- ""
			wantBroken(body, "the disk broke")

			body = follow()
			n.stop()
			wantBroken(body, "shutting down")
		})
	}
}
