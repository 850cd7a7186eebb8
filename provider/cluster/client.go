package cluster

import (
	"errors"
	"fmt"
	"net"
	"time"

	"k8s.io/apimachinery/pkg/runtime"
	"k8s.io/client-go/kubernetes"
	"k8s.io/client-go/rest"
	"k8s.io/client-go/util/connrotation"
)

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
	throttle := newThrottle()
	config.RateLimiter, config.Timeout = throttle, 0
	config.Wrap(throttle.observe)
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
