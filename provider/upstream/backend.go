package upstream

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"log/slog"
	"runtime/debug"
	"sync"
	"sync/atomic"
	"time"

	"github.com/virtual-kubelet/virtual-kubelet/errdefs"
	"github.com/virtual-kubelet/virtual-kubelet/node/nodeutil"
	"golang.org/x/sync/singleflight"
	v1 "k8s.io/api/core/v1"
	apierrors "k8s.io/apimachinery/pkg/api/errors"
	"k8s.io/apimachinery/pkg/types"
)

const (
	// readTimeout bounds a call that reads one thing.
	readTimeout = time.Minute
	// longTimeout bounds one that may wait for an image or a machine, or read every pod.
	longTimeout = 10 * time.Minute
	// defaultWorkers is the most calls that are made at once, unless NumWorkers is set.
	defaultWorkers = 16
	// slowCall is the time after which a call stops counting towards defaultWorkers.
	slowCall = 2 * time.Second
)

// backend makes the calls to the provider, with deadlines and safe from its panics.
type backend struct {
	provider nodeutil.Provider
	// notifies is false for a provider whose pods must be polled.
	notifies bool
	log      *slog.Logger
	// limiter has an element for each call that counts towards the limit.
	limiter     chan struct{}
	strictLimit bool
	// listing is the call of GetPods that is shared by all who need one.
	listing sharedCall[[]*v1.Pod]
	// saysNotFound is set once GetPod has reported a missing pod as such. Its other errors
	// are then failures.
	saysNotFound atomic.Bool
}

func newBackend(p nodeutil.Provider, notifies bool, workers int, log *slog.Logger) *backend {
	return &backend{
		provider:    p,
		notifies:    notifies,
		log:         log,
		limiter:     make(chan struct{}, cmp.Or(max(workers, 0), defaultWorkers)),
		strictLimit: workers > 0,
	}
}

// call runs one call about a pod, and returns only when that does.
//
// The context that f gets is cancelled by ctx and by the timeout during the call, but
// never after it: upstream leaves it alive, and providers hand it to their goroutines.
func (b *backend) call(ctx context.Context, timeout time.Duration, f func(context.Context) error) error {
	select {
	case b.limiter <- struct{}{}:
	case <-ctx.Done():
		return ctx.Err()
	}
	release := sync.OnceFunc(func() { <-b.limiter })
	defer release()
	if !b.strictLimit {
		defer time.AfterFunc(slowCall, release).Stop()
	}

	callCtx, cancel := context.WithCancelCause(context.WithoutCancel(ctx))
	defer context.AfterFunc(ctx, func() { cancel(context.Cause(ctx)) })()
	defer time.AfterFunc(timeout, func() {
		b.log.Warn("cancelling a call that the provider has not answered", "timeout", timeout.String())
		cancel(context.DeadlineExceeded)
	}).Stop()
	return recovering(b.log, func() error { return f(callCtx) })
}

// getPod returns a copy of the provider's pod, or nil if it has none.
func (b *backend) getPod(ctx context.Context, name types.NamespacedName) (*v1.Pod, error) {
	var pod *v1.Pod
	err := b.call(ctx, readTimeout, func(ctx context.Context) error {
		found, err := b.provider.GetPod(ctx, name.Namespace, name.Name)
		pod = found.DeepCopy()
		return err
	})
	switch {
	case pod != nil:
		// A name that the provider gives is kept, as its DeletePod may expect it.
		pod.Namespace = cmp.Or(pod.Namespace, name.Namespace)
		pod.Name = cmp.Or(pod.Name, name.Name)
		return pod, nil
	case err == nil || isNotFound(err):
		b.saysNotFound.Store(true)
		return nil, nil
	}
	return nil, fmt.Errorf("GetPod failed: %w", err)
}

// findPod is getPod for every provider. Upstream takes any error of GetPod for "not found",
// so some providers report a missing pod with a plain error, and GetPods must decide. It is
// not asked of the others, since some leave out of it the pods that they fail to read.
func (b *backend) findPod(ctx context.Context, name types.NamespacedName) (*v1.Pod, error) {
	pod, err := b.getPod(ctx, name)
	if err == nil || b.saysNotFound.Load() {
		return pod, err
	}
	// A list that was begun before the pod's last change would be out of date.
	b.listing.group.Forget("")
	pods, listErr := b.getPods(ctx)
	if listErr != nil {
		return nil, err
	}
	for _, pod := range pods {
		if nameOf(pod) == name {
			return pod.DeepCopy(), nil
		}
	}
	return nil, nil
}

// getPods returns the provider's pods that have a name. They are shared.
func (b *backend) getPods(ctx context.Context) ([]*v1.Pod, error) {
	return b.listing.do(ctx, longTimeout, func() (pods []*v1.Pod, err error) {
		err = b.call(context.WithoutCancel(ctx), longTimeout, func(ctx context.Context) error {
			listed, err := b.provider.GetPods(ctx)
			for _, pod := range listed {
				if pod != nil && pod.Name != "" {
					pods = append(pods, pod.DeepCopy())
				}
			}
			return err
		})
		return pods, err
	})
}

// getStatus returns a copy of the pod's status, or nil if the provider has no such pod.
func (b *backend) getStatus(ctx context.Context, name types.NamespacedName) (*v1.PodStatus, error) {
	var status *v1.PodStatus
	err := b.call(ctx, readTimeout, func(ctx context.Context) error {
		found, err := b.provider.GetPodStatus(ctx, name.Namespace, name.Name)
		status = found.DeepCopy()
		return err
	})
	switch {
	case err == nil && status != nil && (status.Phase != "" || !b.notifies):
		return status, nil
	case !b.notifies && (err == nil || isNotFound(err)):
		return nil, nil
	case !b.notifies:
		return nil, fmt.Errorf("GetPodStatus failed: %w", err)
	}
	// Upstream never calls GetPodStatus of a provider that notifies, so it may be a stub.
	pod, err := b.findPod(ctx, name)
	if pod == nil {
		return nil, err
	}
	return &pod.Status, nil
}

// isNotFound also sees through %w, which errdefs does not, and knows a lister's error.
func isNotFound(err error) bool {
	wrapped, ok := errors.AsType[errdefs.ErrNotFound](err)
	return ok && wrapped.NotFound() || errdefs.IsNotFound(err) || apierrors.IsNotFound(err)
}

func isInvalidInput(err error) bool {
	wrapped, ok := errors.AsType[errdefs.ErrInvalidInput](err)
	return ok && wrapped.InvalidInput() || errdefs.IsInvalidInput(err)
}

// recovering turns a panic of the provider's into an error.
func recovering(log *slog.Logger, f func() error) (err error) {
	defer func() {
		if cause := recover(); cause != nil {
			err = fmt.Errorf("the provider panicked: %v", cause)
			log.Error("the provider panicked", "error", cause, "stack", string(debug.Stack()))
		}
	}()
	return f()
}

// sharedCall lets callers give up on a call that hangs, without another being made
// before it returns.
type sharedCall[T any] struct {
	group singleflight.Group
}

func (c *sharedCall[T]) do(ctx context.Context, timeout time.Duration, f func() (T, error)) (T, error) {
	var zero T
	select {
	case result := <-c.group.DoChan("", func() (any, error) { return f() }):
		return result.Val.(T), result.Err
	case <-time.After(timeout):
		return zero, fmt.Errorf("the provider has not answered in %s", timeout)
	case <-ctx.Done():
		return zero, ctx.Err()
	}
}
