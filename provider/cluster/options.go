// Package cluster runs each pod as a pod of another Kubernetes cluster.
//
// The agent's cluster is called home, and the other one remote. Nothing is kept on
// disk: the remote objects' labels and the home pod's status say all there is.
package cluster

import (
	"context"
	"errors"
	"fmt"
	"net"
	"time"

	"k8s.io/apimachinery/pkg/runtime"
	"k8s.io/client-go/kubernetes"
	"k8s.io/client-go/rest"
	"k8s.io/client-go/util/connrotation"

	"github.com/vkubelet/vkubelet/provider"
)

const remoteQPS, remoteBurst = 500, 1000

// Options configures the provider.
type Options struct {
	Remote *rest.Config
	// AllowHostAccess lets pods reach into the remote nodes: hostPath, host
	// namespaces, privileged containers and the like.
	AllowHostAccess bool
	// NodeSelector picks the remote nodes that are used and counted.
	NodeSelector map[string]string
	// LoadBalancers has Probe check the rights to mirror Services too.
	LoadBalancers bool
	// LoadBalancerClass is that of new remote Services; empty means the remote cluster's default.
	LoadBalancerClass string
}

// Opener returns the provider's Open, which succeeds while the remote cluster is away.
func Opener(options Options) provider.Open {
	return func(ctx context.Context, host provider.Host) (provider.Provider, error) {
		return open(ctx, options, host)
	}
}

// client talks to the remote cluster. Requests take their time limits from their
// contexts, as one for the whole client would cut watches and logs short.
type client struct {
	kubernetes.Interface
	config *rest.Config
	// hangUp closes every connection, so that none that has stalled is used again.
	hangUp func()
}

func (o Options) client() (*client, error) {
	if o.Remote == nil {
		return nil, errors.New("no remote cluster is given: set VKUBELET_REMOTE_KUBECONFIG")
	}
	config := rest.CopyConfig(o.Remote)
	config.ContentType = runtime.ContentTypeProtobuf
	config.AcceptContentTypes = runtime.ContentTypeProtobuf + "," + runtime.ContentTypeJSON
	config.QPS, config.Burst, config.Timeout = remoteQPS, remoteBurst, 0
	config.WarningHandlerWithContext = rest.NoWarnings{}
	if config.Dial == nil {
		config.Dial = (&net.Dialer{Timeout: 10 * time.Second}).DialContext
	}
	dialer := connrotation.NewDialer(config.Dial)
	config.Dial = dialer.DialContext
	clientset, err := kubernetes.NewForConfig(config)
	if err != nil {
		return nil, fmt.Errorf("cannot use VKUBELET_REMOTE_KUBECONFIG: %w", err)
	}
	return &client{Interface: clientset, config: config, hangUp: dialer.CloseAll}, nil
}
