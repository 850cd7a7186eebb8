package plugin

import (
	"bytes"
	"context"
	"errors"
	"fmt"
	"io"
	"net/http"
	"slices"
	"time"

	v1 "k8s.io/api/core/v1"

	"github.com/vkubelet/vkubelet/provider"
)

const (
	maxLog = 1 << 30
	// maxTail is what is held in memory to count lines from the end.
	maxTail = 16 << 20
	// logTimeouts is how many times the usual time-out a log may take, as its client may read slowly.
	logTimeouts = 10
)

// Logs implements provider.LogReader.
func (p *plugin) Logs(ctx context.Context, ref provider.ContainerRef, opts provider.LogOptions, w io.Writer) error {
	request, limit, err := p.logRequest(ref, opts)
	if err != nil {
		return err
	}
	err = p.client.logs(ctx, request, opts, w)
	switch {
	case statusCode(err) == http.StatusNotFound:
		return provider.ErrNotFound
	case statusCode(err) != 0:
		return errors.New(describe(err, limit))
	case errors.Is(err, errNotSent):
		return fmt.Errorf("%w: %w", provider.ErrUnreachable, err)
	}
	return err
}

func (p *plugin) logRequest(ref provider.ContainerRef, opts provider.LogOptions) (request logRequest, limit textLimit, err error) {
	p.mu.Lock()
	defer p.mu.Unlock()
	j := p.jobs[ref.Pod]
	if j == nil || j.state.removed() || opts.Previous {
		return request, noText, provider.ErrNotFound
	}
	all := j.containers.all()
	i := slices.IndexFunc(all, func(c v1.ContainerStatus) bool { return c.Name == ref.Name })
	switch {
	case i < 0:
		return request, noText, provider.ErrNotFound
	case !hasRun(all[i]):
		return request, noText, provider.ErrNotStarted
	case p.backend.dialect == Kubernetes && i < len(j.containers.Init):
		return request, noText, errors.New("the kubernetes plugin cannot read an init container's log")
	case opts.Stream != "":
		return request, noText, errors.New("a plugin does not keep stdout and stderr apart")
	}

	request = logRequest{Namespace: j.outline.Namespace, PodUID: j.uid, PodName: j.outline.Name, ContainerName: ref.Name}
	request.Opts = logOptions{Timestamps: opts.Timestamps, Follow: opts.Follow && !hasEnded(all[i])}
	// Plugins expect one option of each pair.
	if opts.TailLines != nil {
		request.Opts.Tail = *opts.TailLines
	} else {
		request.Opts.Bytes, request.Opts.LimitBytes = opts.LimitBytes, opts.LimitBytes
	}
	// Those in Go filter only lines with timestamps, and rightly only by SinceTime.
	if opts.Timestamps {
		request.Opts.SinceTime = opts.Since
	} else if !opts.Since.IsZero() {
		request.Opts.SinceSeconds = max(1, int64(time.Since(opts.Since).Round(time.Second)/time.Second))
	}
	return request, j.textLimit, nil
}

// logs enforces the limit and the tail itself, since a plugin may ignore them.
func (c *client) logs(ctx context.Context, request logRequest, opts provider.LogOptions, w io.Writer) error {
	var skip int64
	if opts.TailLines != nil && *opts.TailLines == 0 {
		if !request.Opts.Follow {
			return nil
		}
		// The protocol cannot ask for new lines only, so measure the old ones.
		past := request
		past.Opts.Follow = false
		if err := c.readLog(ctx, past, func(log io.Reader) (err error) {
			skip, err = io.Copy(io.Discard, log)
			return err
		}); err != nil {
			return err
		}
	}
	return c.readLog(ctx, request, func(log io.Reader) error {
		if _, err := io.Copy(io.Discard, io.LimitReader(log, skip)); err != nil {
			return err
		}
		if request.Opts.Tail > 0 && !request.Opts.Follow {
			text, err := io.ReadAll(bounded(log, maxTail))
			if err != nil {
				return err
			}
			log = bytes.NewReader(lastLines(text, request.Opts.Tail))
		}
		if opts.LimitBytes > 0 {
			log = io.LimitReader(log, opts.LimitBytes)
		}
		_, err := io.Copy(w, log)
		return err
	})
}

func (c *client) readLog(ctx context.Context, request logRequest, read func(io.Reader) error) error {
	ctx, cancel := context.WithCancelCause(ctx)
	defer cancel(nil)
	limit := time.AfterFunc(c.settings.Timeout, func() { cancel(errors.New("timed out")) })
	defer limit.Stop()
	if request.Opts.Follow {
		// A plugin may hold its headers back until the container writes something.
		limit.Stop()
	}
	body, err := c.open(ctx, http.MethodGet, "/getLogs", request)
	if err != nil {
		return err
	}
	defer body.Close()
	if !request.Opts.Follow {
		limit.Reset(logTimeouts * c.settings.Timeout)
	}
	return read(bounded(body, maxLog))
}

// lastLines does not count an empty last line, which the plugins in Go add to a tail.
func lastLines(text []byte, count int64) []byte {
	start := len(bytes.TrimSuffix(bytes.TrimSuffix(text, []byte("\n")), []byte("\n")))
	for ; count > 0 && start >= 0; count-- {
		start = bytes.LastIndexByte(text[:start], '\n')
	}
	return text[start+1:]
}
