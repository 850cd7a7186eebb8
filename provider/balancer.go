package provider

import (
	"context"
	"errors"

	v1 "k8s.io/api/core/v1"
	"k8s.io/apimachinery/pkg/types"
)

// Balancer is a provider whose backend has load balancers of its own. It keeps a
// mirror there of each Service that it is given. Calls are idempotent and serial
// for each Service; an error that is ErrUnreachable says nothing of the mirror.
type Balancer interface {
	// CheckBalancer says which rights the backend denies. An unreachable backend is no error.
	CheckBalancer(ctx context.Context) error
	// WatchMirrors is called once, and returns at once. Until Run returns, the observer is
	// notified of every existing mirror, those of earlier agents included, and of each change.
	WatchMirrors(observer MirrorObserver)
	// Mirror creates or updates the Service's mirror, and returns its ingress
	// addresses. These may come with an error, and are nil if they are not known.
	Mirror(ctx context.Context, service *v1.Service) (*v1.LoadBalancerStatus, error)
	// Unmirror begins to remove the mirror. It is gone once the backend has said so.
	Unmirror(ctx context.Context, service types.NamespacedName) (gone bool, err error)
}

// MirrorObserver is notified of mirrors, by the names of their Services. Its methods never block.
type MirrorObserver interface {
	MirrorChanged(service types.NamespacedName)
	// MirrorsChanged says that changes may have been missed.
	MirrorsChanged()
	// MirrorWarning passes on a warning from the backend.
	MirrorWarning(service types.NamespacedName, reason, message string)
}

// ErrAgain asks for another call soon, and gets no event on the Service.
var ErrAgain = errors.New("not settled yet")
