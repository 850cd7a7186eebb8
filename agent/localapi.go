package agent

import (
	"context"
	"errors"

	v1 "k8s.io/api/core/v1"

	"github.com/vkubelet/vkubelet/httpapi"
	"github.com/vkubelet/vkubelet/provider"
)

// serveLocalAPI serves the commands that an operator runs on this host.
func (a *agent) serveLocalAPI() error {
	listener, err := httpapi.ListenLocal(a.state.Path())
	if err != nil {
		return err
	}
	a.launch("local API", func(ctx context.Context) error {
		return httpapi.ServeLocal(ctx, listener, httpapi.LocalOptions{
			Pods: localPods{&a.link}, Provider: a.openedProvider, OpenProvider: a.openForImages, Log: a.Log,
		})
	})
	return nil
}

// openForImages lets images be imported on a node that has yet to join.
func (a *agent) openForImages(ctx context.Context) (provider.Provider, error) {
	if a.canOpenOffline() {
		return a.openProvider(ctx, string(a.Config.ClusterID))
	}
	if opened := a.openedProvider(); opened != nil {
		return opened, nil
	}
	return nil, errors.New("the provider is not open yet: the agent is starting, or is a standby")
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
