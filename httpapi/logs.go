package httpapi

import (
	"errors"
	"fmt"
	"io"
	"math"
	"net/http"
	"time"

	v1 "k8s.io/api/core/v1"

	"github.com/vkubelet/vkubelet/provider"
)

func (k *kubelet) containerLogs(w http.ResponseWriter, r *http.Request) error {
	reader, ok := k.Provider.(provider.LogReader)
	if !ok {
		return unsupported("logs")
	}
	opts, err := logOptions(parseQuery(r))
	if err != nil {
		return err
	}
	pod, container, err := k.findContainer(r)
	if err != nil {
		return err
	}

	setPlainText(w)
	out := &flushWriter{w: w}
	if opts.Follow {
		// The headers must be sent even if the container writes nothing, and no error
		// status can follow them. So a request for zero lines first checks for errors.
		nothing := provider.LogOptions{Previous: opts.Previous, TailLines: new(int64), LimitBytes: 1}
		if err = reader.Logs(r.Context(), container, nothing, io.Discard); err == nil {
			err = out.flush()
		}
	}
	if err == nil {
		err = reader.Logs(r.Context(), container, opts, out)
	}
	if k.stopping.Err() != nil {
		err = errShuttingDown // a provider may take cancellation for a clean end
	}
	switch {
	case err == nil:
		return nil
	case out.started:
		// The API server hides a broken stream from kubectl, so say it in the text too.
		k.logFailure(r, err)
		_, _ = fmt.Fprintf(out, "\nunable to read the rest of the log: %v\n", err)
		panic(http.ErrAbortHandler)
	case errors.Is(err, provider.ErrLogRemoved):
		return refusef(http.StatusBadRequest, "container %q in pod %q: %v", container.Name, pod.Name, err)
	case errors.Is(err, provider.ErrNotStarted), errors.Is(err, provider.ErrNotFound):
		return refusef(http.StatusBadRequest, "%s", whyNoLog(pod, container.Name, opts.Previous, err))
	}
	return err
}

func logOptions(q *query) (provider.LogOptions, error) {
	opts := provider.LogOptions{
		Follow:     q.flag("follow"),
		Previous:   q.flag("previous"),
		Timestamps: q.flag("timestamps"),
		Since:      q.time("sinceTime"),
		TailLines:  q.number("tailLines", 0),
	}
	if limit := q.number("limitBytes", 1); limit != nil {
		opts.LimitBytes = *limit
	}
	if seconds := q.number("sinceSeconds", 1); seconds != nil {
		if q.Has("sinceTime") {
			q.reject("sinceSeconds", "cannot be given with sinceTime")
		}
		opts.SinceSeconds = *seconds
		opts.Since = time.Now().Add(-time.Duration(min(*seconds, int64(math.MaxInt64/time.Second))) * time.Second)
	}
	switch q.Get("stream") {
	case "", v1.LogStreamAll:
	case v1.LogStreamStdout:
		opts.Stream = provider.Stdout
	case v1.LogStreamStderr:
		opts.Stream = provider.Stderr
	default:
		q.reject("stream", "must be All, Stdout or Stderr")
	}
	return opts, q.err
}

// whyNoLog words a missing log as the kubelet does; clients match on these texts.
func whyNoLog(pod *v1.Pod, name string, previous bool, err error) string {
	subject := fmt.Sprintf("container %q in pod %q", name, pod.Name)
	if previous {
		return "previous terminated " + subject + " not found"
	}
	var state v1.ContainerState
	for _, status := range containerStatuses(pod) {
		if status.Name == name {
			state = status.State
		}
	}
	switch {
	case state.Terminated != nil:
		return subject + " is terminated"
	case state.Waiting == nil && errors.Is(err, provider.ErrNotFound):
		return subject + " is not available"
	case state.Waiting == nil:
		return subject + " is waiting to start - no logs yet"
	case state.Waiting.Reason == "ErrImagePull":
		return subject + " is waiting to start: image can't be pulled"
	case state.Waiting.Reason == "ImagePullBackOff":
		return subject + " is waiting to start: trying and failing to pull image"
	}
	return subject + " is waiting to start: " + state.Waiting.Reason
}

// flushWriter sends each write on at once.
type flushWriter struct {
	w       http.ResponseWriter
	started bool
}

func (f *flushWriter) Write(p []byte) (int, error) {
	f.started = true
	n, err := f.w.Write(p)
	if err != nil {
		return n, err
	}
	return n, f.flush()
}

func (f *flushWriter) flush() error {
	f.started = true
	return http.NewResponseController(f.w).Flush()
}
