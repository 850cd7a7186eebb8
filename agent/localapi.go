package agent

import (
	"context"
	"errors"
	"fmt"
	"io"
	"net"

	v1 "k8s.io/api/core/v1"

	"github.com/vkubelet/vkubelet/httpapi"
	"github.com/vkubelet/vkubelet/kube"
	"github.com/vkubelet/vkubelet/provider"
)

// serveLocalAPI serves the commands that an operator runs on this host. The node does
// without them for as long as their socket cannot be made, as on a full disk.
func (a *agent) serveLocalAPI(ctx context.Context) error {
	var listener net.Listener
	listen := func(context.Context) (err error) {
		listener, err = httpapi.ListenLocal(a.state.Path())
		return err
	}
	if kube.Await(ctx, a.Log, "the local commands' socket", listen) != nil {
		return nil //nolint:nilerr // The only error is the end of ctx.
	}
	options := httpapi.LocalOptions{Pods: localPods{&a.link}, Provider: a.openedProvider, Log: a.Log}
	if a.Config.Kind.Capabilities.Images {
		options.Images = localImages{a}
	}
	return httpapi.ServeLocal(ctx, listener, options)
}

// localImages is the provider.ImageStore of the local API. On a node that has yet to join, only an import
// opens the provider, since that changes the host and binds the state directory to the node's name.
type localImages struct{ agent *agent }

// neverOpened reports whether the provider has yet to write to the state directory, and so has no images.
// If it had, the start-up would have opened it before the local API.
func (i localImages) neverOpened() bool {
	return i.agent.canOpenOffline() && i.agent.openedProvider() == nil
}

func (i localImages) store() (provider.ImageStore, error) {
	if store, ok := i.agent.openedProvider().(provider.ImageStore); ok {
		return store, nil
	}
	return nil, errors.New("the provider is not open yet: the agent is waiting for the API server")
}

func (i localImages) Images(ctx context.Context) ([]provider.Image, error) {
	if i.neverOpened() {
		return nil, nil
	}
	store, err := i.store()
	if err != nil {
		return nil, err
	}
	return store.Images(ctx)
}

func (i localImages) RemoveImage(ctx context.Context, nameOrID string) (provider.RemovedImage, error) {
	if i.neverOpened() {
		return provider.RemovedImage{}, fmt.Errorf("%w: %q", provider.ErrImageNotFound, nameOrID)
	}
	store, err := i.store()
	if err != nil {
		return provider.RemovedImage{}, err
	}
	return store.RemoveImage(ctx, nameOrID)
}

func (i localImages) ImportImages(ctx context.Context, archive io.Reader, options provider.ImportOptions) ([]provider.Image, error) {
	if i.neverOpened() {
		// The client's leaving must not leave the provider half open.
		if _, err := i.agent.openProvider(i.agent.running, string(i.agent.Config.ClusterID)); err != nil {
			return nil, err
		}
	}
	store, err := i.store()
	if err != nil {
		return nil, err
	}
	return store.ImportImages(ctx, archive, options)
}

// localPods is the httpapi.Pods of the local API. Offline, it includes the pods that wait for the API server.
type localPods struct{ link *providerLink }

func (p localPods) Pods() []*v1.Pod {
	if s := p.link.standalone.Load(); s != nil {
		return s.allPods()
	}
	return p.link.pods()
}

// Pod prefers a pod's successor to the pod that it replaces.
func (p localPods) Pod(namespace, name string) (*v1.Pod, bool) {
	var found *v1.Pod
	for _, pod := range p.Pods() {
		if pod.Namespace == namespace && pod.Name == name && (found == nil || found.DeletionTimestamp != nil) {
			found = pod
		}
	}
	return found, found != nil
}
