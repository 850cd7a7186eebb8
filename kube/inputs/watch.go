package inputs

import (
	"context"
	"log/slog"
	"time"

	apierrors "k8s.io/apimachinery/pkg/api/errors"
	"k8s.io/apimachinery/pkg/api/meta"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/runtime"
	"k8s.io/apimachinery/pkg/util/wait"
	"k8s.io/apimachinery/pkg/watch"

	"github.com/vkubelet/vkubelet/kube"
)

const (
	// watchLifetime, and up to as much again, bounds how long a dead connection can hide a change.
	watchLifetime = 10 * time.Minute
	// steadyWatch is how long a watch must last for the back-off to start again.
	steadyWatch = 10 * time.Second
)

// sourceWatch reports each state of one source. A client-go reflector would do, but
// its first list may be older than what a pod has read, and it has no quick retry.
type sourceWatch struct {
	source sourceKey
	client kube.CoreClient
	log    *slog.Logger
	report func(*content)
}

func (w *sourceWatch) run(ctx context.Context) {
	backoff, warned := outageBackoff(), false
	for {
		version, err := w.list(ctx)
		if err == nil {
			warned = false
			began := time.Now()
			err = w.watchFrom(ctx, version)
			if time.Since(began) > steadyWatch {
				backoff = outageBackoff()
			}
		}
		if ctx.Err() != nil {
			return
		}
		if err != nil && !warned && !apierrors.IsResourceExpired(err) {
			w.log.Warn("cannot watch a pod's source; retrying", "object", w.source.String(), "error", err)
			warned = true
		}
		if !kube.Sleep(ctx, backoff.Step()) {
			return
		}
	}
}

// list reports the present state, and returns the version at which a watch takes over without a gap.
func (w *sourceWatch) list(ctx context.Context) (string, error) {
	list, err := request(ctx, func(ctx context.Context) (runtime.Object, error) {
		return w.source.listWatch(w.client).ListWithContext(ctx, metav1.ListOptions{})
	})
	if err != nil {
		return "", err
	}
	items, err := meta.ExtractList(list)
	if err != nil {
		return "", err
	}
	present := &content{}
	if len(items) > 0 {
		present = contentOf(items[0])
	}
	w.report(present)
	return meta.NewAccessor().ResourceVersion(list)
}

func (w *sourceWatch) watchFrom(ctx context.Context, version string) error {
	lifetime := wait.Jitter(watchLifetime, 1)
	ctx, cancel := context.WithTimeout(ctx, lifetime+requestTimeout)
	defer cancel()
	opts := metav1.ListOptions{ResourceVersion: version, TimeoutSeconds: new(int64(lifetime.Seconds()))}
	stream, err := w.source.listWatch(w.client).WatchWithContext(ctx, opts)
	if err != nil {
		return err
	}
	defer stream.Stop()
	for {
		select {
		case <-ctx.Done():
			return ctx.Err()
		case event, open := <-stream.ResultChan():
			switch {
			case !open:
				return nil
			case event.Type == watch.Error:
				return apierrors.FromObject(event.Object)
			case event.Type == watch.Deleted:
				w.report(&content{})
			case event.Type == watch.Added || event.Type == watch.Modified:
				w.report(contentOf(event.Object))
			}
		}
	}
}
