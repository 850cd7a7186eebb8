package join

import (
	"context"
	"crypto/tls"
	"crypto/x509"
	"errors"
	"fmt"
	"log/slog"
	"os"
	"sync"
	"time"

	apierrors "k8s.io/apimachinery/pkg/api/errors"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"

	"k8s.io/client-go/rest"

	"github.com/vkubelet/vkubelet/kube"
)

// Member is a node that has joined.
type Member struct {
	// Client always uses the newest certificate.
	Client *kube.Client

	settings *Settings
	options  kube.ClientOptions
	log      *slog.Logger
	throttle csrThrottle
	received time.Time
	// metrics is set by Run.
	metrics renewalMetrics
}

// Join returns once the API server accepts the node's certificate, which is that
// of an earlier join if possible. It retries every failure except a denied CSR and
// a *SettingError. The caller must hold the lock of the settings' folder.
func Join(ctx context.Context, settings *Settings, options kube.ClientOptions, log *slog.Logger) (*Member, error) {
	m := &Member{settings: settings, options: options, log: log}
	creds, mismatch := settings.joined()
	if mismatch != nil {
		log.Warn("joining afresh, as the earlier join does not fit the settings", "variable", mismatch.Variable)
	} else if creds != nil {
		if err := m.use(creds); err != nil {
			return nil, err
		}
	}
	if err := m.ensureAccepted(ctx, m.reload); err != nil {
		return nil, err
	}
	return m, m.rememberServer()
}

func (m *Member) use(creds *kube.Credentials) (err error) {
	m.Client, err = kube.NewClient(creds, m.options)
	return err
}

func (m *Member) reload(kube.Cluster, *tls.Certificate) error {
	creds, err := kube.LoadCredentials([]string{m.settings.kubeconfig()}, "")
	if err != nil {
		return err
	}
	return m.use(creds)
}

// rememberServer stores the server's address, if the settings give another than the stored one.
func (m *Member) rememberServer() error {
	creds := m.Client.Credentials
	stored, err := kube.LoadCredentials([]string{m.settings.kubeconfig()}, "")
	if err != nil || stored.Server == creds.Server {
		return err
	}
	config := creds.RESTConfig()
	if err := rest.LoadTLSFiles(config); err != nil {
		return err
	}
	return m.store(creds.Cluster, config.CertData, config.KeyData)
}

func (m *Member) store(cluster kube.Cluster, cert, key []byte) error {
	content, err := cluster.Kubeconfig(cert, key)
	if err != nil {
		return err
	}
	return writePrivate(m.settings.kubeconfig(), content)
}

// ensureAccepted joins unless the current certificate works, and gives the new one to
// adopt. The API server decides whether a certificate has expired, since this host's clock may be wrong.
func (m *Member) ensureAccepted(ctx context.Context, adopt func(kube.Cluster, *tls.Certificate) error) error {
	return kube.Await(ctx, m.log, "the cluster to accept this node", func(ctx context.Context) error {
		for fresh := false; ; fresh = true {
			var why string
			if m.Client != nil {
				if err := m.probe(ctx); !apierrors.IsUnauthorized(err) {
					return err
				}
				if fresh {
					return errors.New("the API server refuses the certificate that was just signed; " +
						"its --client-ca-file must hold the controller manager's signing authority, and their clocks must agree")
				}
				why = m.refusal() + ", and "
			}
			cluster, cert, err := m.join(ctx)
			if err != nil {
				return finalIfPermanent(fmt.Errorf("%s%w", why, err))
			}
			if err := adopt(cluster, cert); err != nil {
				return kube.Final(err)
			}
		}
	})
}

// probe returns nil if the API server knows who the node is, whatever it may do.
func (m *Member) probe(ctx context.Context) error {
	_, err := m.Client.Heartbeat.CoreV1().Nodes().Get(ctx, m.settings.NodeName, metav1.GetOptions{})
	if apierrors.IsNotFound(err) || apierrors.IsForbidden(err) {
		return nil
	}
	if _, otherCluster := errors.AsType[x509.UnknownAuthorityError](err); otherCluster {
		return fmt.Errorf("%w; this is not the cluster that the node joined: correct %s or, to join it, %w", err, serverVar, makeToken)
	}
	return err
}

func (m *Member) refusal() string {
	if end := m.Client.Credentials.Certificate().Leaf.NotAfter; time.Now().After(end) {
		return "the node's certificate expired at " + end.UTC().Format(time.RFC3339)
	}
	return "the API server refuses the node's certificate"
}

func finalIfPermanent(err error) error {
	_, denied := errors.AsType[*deniedError](err)
	if _, misconfigured := errors.AsType[*SettingError](err); misconfigured || denied {
		return kube.Final(err)
	}
	return err
}

func (m *Member) join(ctx context.Context) (kube.Cluster, *tls.Certificate, error) {
	client, err := m.settings.bootstrapClient(ctx, m.options)
	if err != nil {
		return kube.Cluster{}, nil, err
	}
	cluster := client.Credentials.Cluster
	cert, err := m.obtain(ctx, joining, client)
	if err != nil {
		return cluster, nil, m.settings.explain(err)
	}
	m.log.Info("joined the cluster", "server", cluster.Server, "expires", cert.Leaf.NotAfter)
	return cluster, cert, nil
}

func (m *Member) obtain(ctx context.Context, why purpose, client *kube.Client) (*tls.Certificate, error) {
	cluster := client.Credentials.Cluster
	r := certificateRequest{purpose: why, dir: m.settings.Dir, nodeName: m.settings.NodeName, log: m.log}
	r.keep = func(cert, key []byte) error {
		if m.Client == nil || !shareAuthority(m.Client.Credentials.CA, cluster.CA) {
			// A serving certificate from before is another cluster's or another node's.
			if err := os.Remove(servingFile(r.dir)); err != nil && !errors.Is(err, os.ErrNotExist) {
				return err
			}
		}
		return m.store(cluster, cert, key)
	}
	if m.Client != nil {
		r.replaces = m.Client.Credentials.Certificate()
	}
	m.throttle.wait(ctx)
	cert, err := r.obtain(ctx, client)
	if err == nil {
		m.received = time.Now()
		m.throttle.answered()
	}
	return cert, err
}

// errMoved ends the agent so that it is restarted, because its clients cannot change their server.
var errMoved = errors.New("the node has joined afresh with another server or authority; start the agent again")

// Run renews the certificate, and joins afresh if it is refused, until ctx ends.
func (m *Member) Run(ctx context.Context) error {
	creds := m.Client.Credentials
	m.metrics = measureRenewal(ctx, "kubelet_certificate_manager_client_ttl_seconds", "kubelet_certificate_manager_client_expiration_renew_errors", creds.Certificate)
	defer m.metrics.close()
	for ctx.Err() == nil {
		err := m.renewWhenDue(ctx)
		if errors.Is(err, errRefused) {
			err = m.ensureAccepted(ctx, func(cluster kube.Cluster, cert *tls.Certificate) error {
				if cluster.Server != creds.Server || !shareAuthority(cluster.CA, creds.CA) {
					return errMoved
				}
				creds.Rotate(cert)
				return nil
			})
		}
		if errors.Is(err, errMoved) {
			return err
		}
		if err != nil && ctx.Err() == nil {
			m.log.Error("cannot renew the node's certificate", "error", err, "expires", creds.Certificate().Leaf.NotAfter)
			m.throttle.answered()
		}
	}
	return nil
}

var errRefused = errors.New("the certificate was refused")

// renewWhenDue gives up with errRefused as soon as any request is refused.
func (m *Member) renewWhenDue(ctx context.Context) error {
	creds := m.Client.Credentials
	ctx, cancel := context.WithCancelCause(ctx)
	var listener sync.WaitGroup
	defer listener.Wait()
	defer cancel(nil)
	listener.Go(func() {
		select {
		case <-creds.Refused():
			cancel(errRefused)
		case <-ctx.Done():
		}
	})

	if !sleepUntil(ctx, renewalTime(creds.Certificate().Leaf, m.received)) {
		return context.Cause(ctx)
	}
	return kube.Await(ctx, m.log, "the renewal of the node's certificate", func(ctx context.Context) error {
		cert, err := m.obtain(ctx, renewing, m.Client)
		if err != nil {
			m.metrics.failed(ctx)
			return finalIfPermanent(err)
		}
		creds.Rotate(cert)
		m.log.Info("renewed the node's certificate", "expires", cert.Leaf.NotAfter)
		return nil
	})
}
