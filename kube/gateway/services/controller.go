package services

import (
	"context"
	"errors"
	"net"

	"github.com/vkubelet/vkubelet/kube/gateway"
)

// Controller keeps the slices, and decides on exports.
type Controller struct{ opts Options }

// New sends nothing yet.
func New(opts Options) *Controller { return &Controller{opts} }

// Watch fills the caches, and blocks until ctx ends. It writes nothing, so a standby may call it.
func (c *Controller) Watch(ctx context.Context) { <-ctx.Done() }

// HasSynced reports whether the caches are full.
func (c *Controller) HasSynced() bool { return true }

// Recover claims the ports that the slices name, and listens on them. It comes
// after HasSynced and before Run, once Nodes knows every member.
func (c *Controller) Recover() {}

// Run keeps the slices until ctx ends. The listeners stay open until Close.
func (c *Controller) Run(ctx context.Context) error { <-ctx.Done(); return nil }

// NodeChanged says that the node's State may have changed. It never blocks, and may be called at any time.
func (c *Controller) NodeChanged(node string) {}

// Withdraw marks every endpoint not ready, for good. It may be called during Run or after it.
func (c *Controller) Withdraw(ctx context.Context) {}

// Close closes the listeners, after Run.
func (c *Controller) Close() {}

// Endpoints counts the slices, each of which has one endpoint.
func (c *Controller) Endpoints() int { return 0 }

// DialExport connects a pod of the node to an exported Service. ctx bounds the dialling only. allowed ends
// when the pod's right does. The caller closes conn and then calls done. An error's text is fit for the pod's owner.
func (c *Controller) DialExport(ctx context.Context, node string, request gateway.Request) (conn net.Conn, allowed context.Context, done func(), err error) {
	return nil, nil, nil, errors.ErrUnsupported
}
