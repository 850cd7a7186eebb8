package agent

import (
	"context"
	"crypto/tls"
	"errors"
	"net"
	"net/netip"
	"os"
	"sync/atomic"

	"go.opentelemetry.io/otel"
	"go.opentelemetry.io/otel/attribute"
	"go.opentelemetry.io/otel/metric"
	"k8s.io/apiserver/pkg/authentication/authenticator"
	"k8s.io/apiserver/pkg/authorization/authorizer"

	"github.com/vkubelet/vkubelet/httpapi"
	"github.com/vkubelet/vkubelet/kube"
	"github.com/vkubelet/vkubelet/kube/auth"
	"github.com/vkubelet/vkubelet/kube/join"
)

// connect returns once the API server accepts the agent, whose certificate is
// kept current from then on.
func (a *agent) connect(ctx context.Context) (*kube.Client, kube.Server, error) {
	a.warnOfPublicSecrets()
	client, err := a.newClient(ctx)
	if err == nil && client.Credentials.Certificate() != nil {
		err = a.publishExpiry("client", client.Credentials.Certificate)
	}
	if err != nil {
		return nil, kube.Server{}, err
	}
	server, err := client.WaitForServer(ctx, a.Config.nodeNames()[0], a.Log)
	return client, server, err
}

func (a *agent) newClient(ctx context.Context) (*kube.Client, error) {
	options := kube.ClientOptions{Version: a.Version, QPS: a.Config.KubeQPS, Burst: a.Config.KubeBurst}
	if a.Config.joining == nil {
		creds := a.Config.credentials
		if creds.CertFile != "" && creds.KeyFile != "" {
			a.reloadPair("client certificate", creds.CertFile, creds.KeyFile, creds.Certificate, creds.Rotate)
		}
		return kube.NewClient(creds, options)
	}

	member, err := join.Join(ctx, a.Config.joining, options, a.Log)
	if wrong, ok := errors.AsType[*join.SettingError](err); ok {
		return nil, &ConfigError{[]string{wrong.Error()}}
	} else if err != nil {
		return nil, err
	}
	a.launch("certificate renewal", member.Run)
	return member.Client, nil
}

// warnOfPublicSecrets is for a root agent whose pods are host processes, which
// run as other users so as to be kept from these files.
func (a *agent) warnOfPublicSecrets() {
	config := a.Config
	if config.Provider != Process || os.Geteuid() != 0 {
		return
	}
	secrets := []string{string(config.KeyFile), string(config.BootstrapKubeconfig)}
	if config.credentials != nil {
		secrets = append(secrets, config.credentials.SecretFiles...)
	}
	for _, path := range secrets {
		if info, err := os.Stat(path); err == nil && info.Mode().Perm()&0o004 != 0 {
			a.Log.Warn("a file with the agent's credentials is readable by everyone, so pods could read it and act as this node",
				"command", "chmod 600 "+path)
		}
	}
}

// servingCertificate returns the source of the kubelet API's current certificate.
// It waits for no approval.
func (a *agent) servingCertificate(client *kube.Client, ip netip.Addr) (func(*tls.ClientHelloInfo) (*tls.Certificate, error), error) {
	config := a.Config
	signed := join.Serving{Client: client, Dir: config.pkiDir(), NodeName: config.NodeName, IP: ip, Log: a.Log}
	first := config.servingCert
	if config.ServingCertCSR {
		first = signed.Stored()
	}
	if first == nil {
		var err error
		if first, err = httpapi.SelfSigned(config.pkiDir(), config.NodeName, []net.IP{ip.AsSlice()}); err != nil {
			return nil, err
		}
	}

	var current atomic.Pointer[tls.Certificate]
	current.Store(first)
	switch {
	case config.ServingCertCSR:
		a.launch("serving certificate", func(ctx context.Context) error { signed.Run(ctx, current.Store); return nil })
	case config.CertFile != "":
		a.reloadPair("serving certificate", string(config.CertFile), string(config.KeyFile), current.Load, current.Store)
	}
	return func(*tls.ClientHelloInfo) (*tls.Certificate, error) { return current.Load(), nil }, a.publishExpiry("serving", current.Load)
}

// kubeletAuth returns the guards of the kubelet API.
func (a *agent) kubeletAuth(ctx context.Context, client *kube.Client) (authenticator.Request, authorizer.Authorizer, error) {
	bundle, file := a.Config.clientCA, string(a.Config.ClientCAFile)
	if file == "" {
		bundle, file = client.Credentials.CA, client.Credentials.CAFile
	}
	if len(bundle) == 0 {
		a.Log.Warn("the kubeconfig names no certificate authority, so the kubelet API accepts only tokens; " +
			"set APISERVER_CA_CERT_LOCATION for kubectl logs and exec to work")
		return auth.New(ctx, client, nil)
	}
	clientCA, err := auth.NewClientCA(bundle)
	if err != nil {
		return nil, nil, err
	}
	if file != "" {
		a.reloadClientCA(file, clientCA)
	}
	return auth.New(ctx, client, clientCA)
}

func (a *agent) publishExpiry(which string, current func() *tls.Certificate) error {
	meter := otel.Meter("vkubelet")
	expiry, err := meter.Int64ObservableGauge("vkubelet.certificate.expiry.timestamp", metric.WithUnit("s"),
		metric.WithDescription("When the certificate in use expires, in seconds since 1970."))
	if err != nil {
		return err
	}
	registration, err := meter.RegisterCallback(func(_ context.Context, observer metric.Observer) error {
		observer.ObserveInt64(expiry, current().Leaf.NotAfter.Unix(), metric.WithAttributes(attribute.String("certificate", which)))
		return nil
	}, expiry)
	if err == nil {
		context.AfterFunc(a.running, func() { _ = registration.Unregister() })
	}
	return err
}
