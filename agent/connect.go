package agent

import (
	"context"
	"crypto/tls"
	"errors"
	"fmt"
	"os"
	"time"

	"go.opentelemetry.io/otel"
	"go.opentelemetry.io/otel/attribute"
	"go.opentelemetry.io/otel/metric"

	"github.com/vkubelet/vkubelet/agent/config"
	"github.com/vkubelet/vkubelet/agent/reload"
	"github.com/vkubelet/vkubelet/kube"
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
	server, err := client.WaitForServer(ctx, a.Config.NodeNames()[0], a.Log)
	return client, server, err
}

func (a *agent) newClient(ctx context.Context) (*kube.Client, error) {
	options := kube.ClientOptions{Version: a.Config.Program.Version, QPS: a.Config.KubeQPS, Burst: a.Config.KubeBurst, ManyNodes: a.Config.NodeCount > 1}
	if a.Config.Joining == nil {
		creds, err := a.awaitCredentials(ctx)
		if err != nil {
			return nil, err
		}
		if creds.CertFile != "" && creds.KeyFile != "" {
			a.reloadPair("client", creds.CertFile, creds.KeyFile, creds.Certificate, creds.Rotate)
		}
		return kube.NewClient(creds, options)
	}

	for {
		member, err := join.Join(ctx, a.Config.Joining, options, a.Log)
		if err == nil {
			a.launch("certificate renewal", member.Run)
			return member.Client, nil
		}
		if wrong, ok := errors.AsType[*join.SettingError](err); ok {
			return nil, &config.Error{Mistakes: []string{wrong.Error()}}
		}
		// An agent that exited would leave the pods on this host with no supervision.
		if a.link.standalone.Load() == nil || ctx.Err() != nil {
			return nil, err
		}
		a.Log.Error("cannot join the cluster; the pods go on", "error", err, "retryIn", rejoinPeriod)
		if !kube.Sleep(ctx, rejoinPeriod) {
			return nil, err
		}
	}
}

// rejoinPeriod spaces out the CSRs of a node whose last one was denied.
const rejoinPeriod = 5 * time.Minute

// awaitCredentials returns the kubeconfig's credentials. With static pods, that file may have yet to be written.
func (a *agent) awaitCredentials(ctx context.Context) (*kube.Credentials, error) {
	creds := a.Config.Credentials
	if creds != nil {
		return creds, nil
	}
	err := kube.Await(ctx, a.Log, "credentials", func(context.Context) (err error) {
		creds, err = a.Config.LoadLateCredentials()
		return err
	})
	if err == nil && a.Config.Kind.Capabilities.HostFiles && len(creds.SecretFiles) > 0 {
		return nil, fmt.Errorf("the new kubeconfig names %s, which can be hidden from pods only at a start; start the agent again", creds.SecretFiles[0])
	}
	return creds, err
}

// warnOfPublicSecrets warns if a root agent's pods, which are host processes of
// other users, could read its credentials.
func (a *agent) warnOfPublicSecrets() {
	if !a.Config.Kind.Capabilities.HostFiles || os.Geteuid() != 0 {
		return
	}
	for _, path := range a.Config.PublicSecrets() {
		a.Log.Warn("a file with the agent's credentials is readable by everyone, so pods could read it and act as this node",
			"command", "chmod 600 "+path)
	}
}

// reloadPair follows a certificate and its key for the rest of the agent's life. which is "client" or "serving".
func (a *agent) reloadPair(which, certFile, keyFile string, current func() *tls.Certificate, use func(*tls.Certificate)) {
	a.launch(which+" certificate reload", func(ctx context.Context) error {
		reload.KeyPair(ctx, a.Log.With("certificate", which), certFile, keyFile, current, use)
		return nil
	})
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
