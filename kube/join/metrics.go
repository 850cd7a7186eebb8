package join

import (
	"context"
	"crypto/tls"
	"errors"
	"time"

	"go.opentelemetry.io/otel"
	"go.opentelemetry.io/otel/metric"
)

// renewalMetrics exist only for a certificate that the agent renews itself, as under the
// kubelet. One that comes from a file may be meant to be short-lived, and must raise no alert.
type renewalMetrics struct {
	failures metric.Int64Counter
	ttl      metric.Registration
}

// measureRenewal publishes the time that the current certificate has left, if there is one.
func measureRenewal(ctx context.Context, ttlName, failuresName string, current func() *tls.Certificate) renewalMetrics {
	meter := otel.Meter("kubelet")
	failures, failuresErr := meter.Int64Counter(failuresName, metric.WithDescription("Tries to renew the certificate that failed."))
	ttl, ttlErr := meter.Float64ObservableGauge(ttlName, metric.WithDescription("Seconds until the certificate expires."))
	registration, err := meter.RegisterCallback(func(_ context.Context, o metric.Observer) error {
		if cert := current(); cert != nil {
			o.ObserveFloat64(ttl, time.Until(cert.Leaf.NotAfter).Truncate(time.Second).Seconds())
		}
		return nil
	}, ttl)
	if err := errors.Join(failuresErr, ttlErr, err); err != nil {
		otel.Handle(err)
	}
	failures.Add(ctx, 0)
	return renewalMetrics{failures, registration}
}

// failed counts an error, unless the end of ctx caused it.
func (m renewalMetrics) failed(ctx context.Context) {
	if ctx.Err() == nil {
		m.failures.Add(ctx, 1)
	}
}

func (m renewalMetrics) close() {
	if m.ttl != nil {
		_ = m.ttl.Unregister() // The SDK's never fails.
	}
}
