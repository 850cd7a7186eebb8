package agent

import (
	"context"
	"encoding/json"
	"errors"
	"fmt"
	"net"
	"syscall"

	"github.com/vkubelet/vkubelet/agent/reload"
	"github.com/vkubelet/vkubelet/httpapi"
	"github.com/vkubelet/vkubelet/kube"
	"github.com/vkubelet/vkubelet/kube/auth"
)

func (n *servedNode) serveKubeletAPI(context.Context) error {
	config := n.agent.Config
	delegate, err := n.agent.kubeletAuth(n.client)
	if err != nil {
		return err
	}
	certificate, err := n.newServingCertificate()
	if err != nil {
		return err
	}

	settings, err := json.Marshal(config.Settings())
	if err != nil {
		return err
	}
	listener, err := net.Listen("tcp", config.ListenOn(config.KubeletPort))
	if errors.Is(err, syscall.EADDRINUSE) {
		return fmt.Errorf("cannot serve the kubelet API: %w; set KUBELET_PORT to a free port, or to 0 for any", err)
	} else if err != nil {
		return fmt.Errorf("cannot serve the kubelet API: %w; check KUBELET_PORT and VKUBELET_LISTEN_ADDRESS", err)
	}
	n.port = int32(listener.Addr().(*net.TCPAddr).Port)
	n.agent.Log.Info("serving the kubelet API", "address", listener.Addr().String())

	options := httpapi.KubeletOptions{
		NodeName:    config.NodeName,
		Provider:    n.agent.openedProvider(),
		Pods:        n.pods,
		Auth:        delegate,
		Certificate: certificate.get,
		Health:      &n.agent.health,
		Config:      settings,
		Metrics:     n.agent.KubeletMetrics,
		Version:     n.nodes.First().Node().Status.NodeInfo.KubeletVersion,
		ManyNodes:   config.NodeCount > 1,
		Log:         n.agent.Log,
	}
	if n.gateway != nil {
		options.Gateway = n.gateway.KubeletAPI()
	}
	stopLinks := n.startLinks()
	n.agent.launch("kubelet API", func(ctx context.Context) error {
		defer stopLinks()
		return httpapi.ServeKubelet(ctx, listener, options)
	})
	return nil
}

// kubeletAuth returns the authenticator and authorizer of the kubelet API.
func (a *agent) kubeletAuth(client *kube.Client) (*auth.Delegate, error) {
	bundle, file := a.Config.ClientCA, string(a.Config.ClientCAFile)
	if file == "" {
		bundle, file = client.Credentials.CA, client.Credentials.CAFile
	}
	if len(bundle) == 0 {
		a.Log.Warn("the kubeconfig names no certificate authority, so the kubelet API accepts only tokens; " +
			"set APISERVER_CA_CERT_LOCATION for kubectl logs and exec to work")
		return auth.New(client.AuthenticationV1(), client.AuthorizationV1(), nil), nil
	}
	clientCA, err := auth.NewClientCA(bundle)
	if err != nil {
		return nil, err
	}
	if file != "" {
		a.launch("client CA reload", func(ctx context.Context) error {
			reload.Authorities(ctx, a.Log.With("certificate", "client CA"), file, bundle, clientCA.Set)
			return nil
		})
	}
	return auth.New(client.AuthenticationV1(), client.AuthorizationV1(), clientCA), nil
}
