package kube

import (
	"context"
	"errors"
	"math"
	"time"

	apierrors "k8s.io/apimachinery/pkg/api/errors"
	"k8s.io/apimachinery/pkg/util/wait"
)

const (
	// RequestTimeout bounds one request with its quick retries.
	RequestTimeout = 10 * time.Second
	// bindingLag is how long the API server may take to learn that a pod is this node's.
	bindingLag = 3 * time.Second
)

// Request calls the API server. The server's authoriser and its admission plugins
// may learn of a new pod later than the agent does, so their refusals are retried briefly.
func Request[T any](ctx context.Context, call func(context.Context) (T, error)) (T, error) {
	ctx, cancel := context.WithTimeout(ctx, RequestTimeout)
	defer cancel()
	giveUp := time.Now().Add(bindingLag)
	backoff := wait.Backoff{Duration: 10 * time.Millisecond, Factor: 1.5, Cap: 250 * time.Millisecond, Steps: math.MaxInt}
	for {
		result, err := call(ctx)
		if !mayBeBindingLag(err) || time.Now().After(giveUp) || !Sleep(ctx, backoff.Step()) {
			return result, err
		}
	}
}

func mayBeBindingLag(err error) bool {
	status, ok := errors.AsType[*apierrors.StatusError](err)
	if !ok {
		return false
	}
	details := status.ErrStatus.Details
	podUnknown := apierrors.IsNotFound(err) && details != nil && (details.Kind == "pod" || details.Kind == "pods")
	return podUnknown || apierrors.IsForbidden(err)
}
