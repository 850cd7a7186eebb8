package agent

import (
	"context"
	"crypto/tls"
	"net"
	"net/netip"
	"os"
	"path/filepath"

	"k8s.io/apiserver/pkg/authentication/authenticator"
	"k8s.io/apiserver/pkg/authorization/authorizer"

	"github.com/vkubelet/vkubelet/httpapi"
	"github.com/vkubelet/vkubelet/kube"
	"github.com/vkubelet/vkubelet/kube/auth"
)

// connect returns once the API server accepts the agent.
func (a *agent) connect(ctx context.Context) (*kube.Client, kube.Server, error) {
	creds := a.Config.credentials
	if a.Config.Provider == Process && os.Geteuid() == 0 {
		a.warnIfPublic(creds.SecretFiles...)
		if a.Config.KeyFile != "" {
			a.warnIfPublic(string(a.Config.KeyFile))
		}
	}
	client, err := kube.NewClient(creds, kube.ClientOptions{Version: a.Version, QPS: a.Config.KubeQPS, Burst: a.Config.KubeBurst})
	if err != nil {
		return nil, kube.Server{}, err
	}
	server, err := client.WaitForServer(ctx, a.Config.NodeName, a.Log)
	return client, server, err
}

func (a *agent) warnIfPublic(secrets ...string) {
	for _, path := range secrets {
		if info, err := os.Stat(path); err == nil && info.Mode().Perm()&0o004 != 0 {
			a.Log.Warn("a file with the agent's credentials is readable by everyone, so pods could read it and act as this node",
				"command", "chmod 600 "+path)
		}
	}
}

func (a *agent) servingCertificate(_ *kube.Client, ip netip.Addr) (func(*tls.ClientHelloInfo) (*tls.Certificate, error), error) {
	certificate := a.Config.servingCert
	var err error
	if certificate == nil {
		certificate, err = httpapi.SelfSigned(filepath.Join(a.state.Path(), "pki"), a.Config.NodeName, []net.IP{ip.AsSlice()})
	}
	return func(*tls.ClientHelloInfo) (*tls.Certificate, error) { return certificate, nil }, err
}

func (a *agent) kubeletAuth(ctx context.Context, client *kube.Client) (authenticator.Request, authorizer.Authorizer, error) {
	clientCA := a.Config.clientCA
	if clientCA == nil {
		clientCA = a.Config.credentials.CA
	}
	if len(clientCA) == 0 {
		a.Log.Warn("the kubeconfig names no certificate authority, so the kubelet API accepts only tokens; " +
			"set APISERVER_CA_CERT_LOCATION for kubectl logs and exec to work")
	}
	return auth.New(ctx, client, clientCA)
}
