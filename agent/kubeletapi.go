package agent

import (
	"context"
	"crypto/tls"
	"encoding/json"
	"errors"
	"fmt"
	"net"
	"net/netip"
	"sync/atomic"
	"syscall"

	"github.com/vkubelet/vkubelet/agent/reload"
	"github.com/vkubelet/vkubelet/httpapi"
	"github.com/vkubelet/vkubelet/kube"
	"github.com/vkubelet/vkubelet/kube/auth"
	"github.com/vkubelet/vkubelet/kube/join"
)

func (n *servedNode) serveKubeletAPI(context.Context) error {
	config := n.agent.Config
	delegate, err := n.agent.kubeletAuth(n.client)
	if err != nil {
		return err
	}
	certificate, err := n.agent.servingCertificate(n.client, n.ip)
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

	n.agent.launch("kubelet API", func(ctx context.Context) error {
		return httpapi.ServeKubelet(ctx, listener, httpapi.KubeletOptions{
			NodeName:    config.NodeName,
			Provider:    n.agent.openedProvider(),
			Pods:        n.pods,
			Auth:        delegate,
			Certificate: certificate,
			Health:      &n.agent.health,
			Config:      settings,
			Log:         n.agent.Log,
		})
	})
	return nil
}

// servingCertificate returns the source of the kubelet API's current certificate.
// It waits for no approval.
func (a *agent) servingCertificate(client *kube.Client, ip netip.Addr) (func(*tls.ClientHelloInfo) (*tls.Certificate, error), error) {
	config := a.Config
	var ips []net.IP
	for _, address := range config.NodeIPs(ip) {
		ips = append(ips, address.AsSlice())
	}
	signed := join.Serving{Client: client, Dir: config.PKIDir(), NodeName: config.NodeName, IPs: ips, Log: a.Log}
	first := config.ServingCert
	if config.ServingCertCSR {
		first = signed.Stored()
	}
	if first == nil {
		var err error
		if first, err = httpapi.SelfSigned(config.PKIDir(), config.NodeName, ips); err != nil {
			return nil, err
		}
	}

	var current atomic.Pointer[tls.Certificate]
	current.Store(first)
	switch {
	case config.ServingCertCSR:
		a.launch("serving certificate", func(ctx context.Context) error { signed.Run(ctx, current.Store); return nil })
	case config.CertFile != "":
		a.reloadPair("serving", string(config.CertFile), string(config.KeyFile), current.Load, current.Store)
	}
	return func(*tls.ClientHelloInfo) (*tls.Certificate, error) { return current.Load(), nil }, a.publishExpiry("serving", current.Load)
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
