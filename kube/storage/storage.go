// Package storage is the cluster's side of CSI: the node's CSINode, and what its drivers' calls
// take from the API server. It needs only the rights of a node.
package storage

import (
	"context"
	"fmt"
	"log/slog"
	"sync/atomic"

	v1 "k8s.io/api/core/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	storagev1client "k8s.io/client-go/kubernetes/typed/storage/v1"

	"github.com/vkubelet/vkubelet/kube"
	"github.com/vkubelet/vkubelet/kube/node"
)

// Client has the API groups of volumes and their drivers.
type Client interface {
	kube.CoreClient
	StorageV1() storagev1client.StorageV1Interface
}

// Node is the part of a node.Controller that a Controller needs.
type Node interface {
	Flush(ctx context.Context) error
	Watched() (*v1.Node, <-chan struct{})
}

// Options configure a Controller.
type Options struct {
	Client   Client
	NodeName string
	Node     Node
	Log      *slog.Logger
}

// Controller keeps the CSINode, and has the methods of provider.Storage but Token.
type Controller struct {
	opts    Options
	drivers *driverCache
	// state is nil until the Node is registered.
	state atomic.Pointer[node.CSIState]
	wake  kube.Signal
}

// New returns a Controller that has yet to make a request.
func New(opts Options) *Controller {
	return &Controller{opts: opts, drivers: newDriverCache(opts.Client), wake: kube.NewSignal()}
}

// Run keeps the CSINode until ctx ends, and then ends the watch of CSIDrivers.
func (c *Controller) Run(ctx context.Context) error {
	defer c.drivers.stop()
	c.keepCSINode(ctx)
	return nil
}

// Secret implements provider.Storage. As under the kubelet, each call reads it and nothing keeps it.
func (c *Controller) Secret(ctx context.Context, ref v1.SecretReference) (map[string]string, error) {
	secret, err := kube.Request(ctx, func(ctx context.Context) (*v1.Secret, error) {
		return c.opts.Client.CoreV1().Secrets(ref.Namespace).Get(ctx, ref.Name, metav1.GetOptions{})
	})
	if err != nil {
		return nil, fmt.Errorf("failed to find the secret %s in the namespace %s with error: %w", ref.Name, ref.Namespace, err)
	}
	data := make(map[string]string, len(secret.Data))
	for key, value := range secret.Data {
		data[key] = string(value)
	}
	return data, nil
}
