package agent

import (
	"context"
	"crypto/tls"
	"errors"
	"os"
	"path/filepath"
	"slices"

	"go.opentelemetry.io/otel"
	"go.opentelemetry.io/otel/attribute"
	"go.opentelemetry.io/otel/metric"
	"golang.org/x/sys/unix"

	"github.com/vkubelet/vkubelet/agent/systemd"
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
	server, err := client.WaitForServer(ctx, a.Config.nodeNames()[0], a.Log)
	return client, server, err
}

func (a *agent) newClient(ctx context.Context) (*kube.Client, error) {
	options := kube.ClientOptions{Version: a.Version, QPS: a.Config.KubeQPS, Burst: a.Config.KubeBurst, ManyNodes: a.Config.NodeCount > 1}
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
	if a.Config.Provider != Process || os.Geteuid() != 0 {
		return
	}
	for _, path := range a.Config.publicSecrets() {
		a.Log.Warn("a file with the agent's credentials is readable by everyone, so pods could read it and act as this node",
			"command", "chmod 600 "+path)
	}
}

// CredentialFiles returns every file from which the agent may take a key or a token, but for
// those in its state directory. Certificates count if the agent's user could replace them.
func (c *Config) CredentialFiles() []string {
	files := slices.Concat([]string{string(c.KeyFile), string(c.BootstrapKubeconfig)}, c.Kubeconfig)
	// Hiding a file costs pods what is later put in the folders above it, which here is /etc.
	if _, err := os.Stat(systemd.EnvFile); err == nil {
		files = append(files, systemd.EnvFile)
	}
	all := []*kube.Credentials{c.credentials}
	if c.BootstrapKubeconfig != "" {
		// A node that has joined does without it.
		bootstrap, _ := kube.LoadCredentials([]string{string(c.BootstrapKubeconfig)}, string(c.Server))
		all = append(all, bootstrap)
	}
	certificates := []string{string(c.CertFile), string(c.ClientCAFile)}
	for _, creds := range all {
		if creds != nil {
			files = append(files, creds.SecretFiles...)
			certificates = append(certificates, creds.CAFile, creds.CertFile)
		}
	}
	certificates = slices.DeleteFunc(certificates, func(path string) bool {
		return unix.Access(path, unix.W_OK) != nil && unix.Access(filepath.Dir(path), unix.W_OK) != nil
	})
	return slices.DeleteFunc(append(files, certificates...), func(path string) bool { return path == "" })
}

// publicSecrets returns the files with keys or tokens that everyone can read.
func (c *Config) publicSecrets() []string {
	secrets := []string{string(c.KeyFile), string(c.BootstrapKubeconfig), string(c.PluginKeyFile), string(c.PluginTokenFile)}
	if c.remote != nil {
		secrets = append(secrets, c.remote.SecretFiles...)
	}
	// A pod's token has the mode that its kubelet gave it, which matters only beside host processes.
	if c.credentials != nil && (len(c.Kubeconfig) > 0 || c.Provider == Process) {
		secrets = append(secrets, c.credentials.SecretFiles...)
	}
	return slices.DeleteFunc(secrets, func(path string) bool {
		info, err := os.Stat(path)
		return err != nil || info.Mode().Perm()&0o004 == 0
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
