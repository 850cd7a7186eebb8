package join

import (
	"context"
	"crypto/tls"
	"log/slog"
	"net"
	"path/filepath"
	"slices"
	"sync/atomic"
	"time"

	"github.com/vkubelet/vkubelet/kube"
)

// Serving gets the kubelet API's certificate from the cluster.
type Serving struct {
	Client *kube.Client
	// Dir holds the keys and certificates.
	Dir      string
	NodeName string
	IPs      []net.IP
	Log      *slog.Logger
}

func servingFile(dir string) string { return filepath.Join(dir, "serving.pem") }

// Stored returns the certificate that Run last got, if it is for the node's name
// and addresses, or else nil.
func (s Serving) Stored() *tls.Certificate {
	pair, err := tls.LoadX509KeyPair(servingFile(s.Dir), servingFile(s.Dir))
	if err != nil || !slices.Contains(pair.Leaf.DNSNames, s.NodeName) {
		return nil
	}
	for _, ip := range s.IPs {
		if pair.Leaf.VerifyHostname(ip.String()) != nil {
			return nil
		}
	}
	return &pair
}

// Run gets a certificate and renews it until ctx ends, and gives each to use.
func (s Serving) Run(ctx context.Context, use func(*tls.Certificate)) {
	r := certificateRequest{purpose: serving, dir: s.Dir, nodeName: s.NodeName, ips: s.IPs, replaces: s.Stored(), log: s.Log}
	r.keep = func(cert, key []byte) error {
		return writePrivate(servingFile(s.Dir), slices.Concat(cert, []byte("\n"), key))
	}
	var current atomic.Pointer[tls.Certificate]
	current.Store(r.replaces)
	metrics := measureRenewal(ctx, "kubelet_certificate_manager_server_ttl_seconds", "kubelet_server_expiration_renew_errors", current.Load)
	defer metrics.close()
	var due time.Time
	if r.replaces != nil {
		due = renewalTime(r.replaces.Leaf, time.Time{})
	}
	for throttle := (csrThrottle{}); sleepUntil(ctx, due); throttle.wait(ctx) {
		err := kube.Await(ctx, s.Log, "the serving certificate", func(ctx context.Context) error {
			cert, err := r.obtain(ctx, s.Client)
			if err != nil {
				metrics.failed(ctx)
				return finalIfPermanent(err)
			}
			use(cert)
			current.Store(cert)
			r.replaces, due = cert, renewalTime(cert.Leaf, time.Now())
			s.Log.Info("got a serving certificate", "expires", cert.Leaf.NotAfter)
			return nil
		})
		if err != nil && ctx.Err() == nil {
			s.Log.Error("cannot get a serving certificate", "error", err)
		}
		throttle.answered()
	}
}
