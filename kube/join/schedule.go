package join

import (
	"context"
	"crypto/x509"
	"math"
	"math/rand/v2"
	"time"

	"k8s.io/apimachinery/pkg/util/wait"

	"github.com/vkubelet/vkubelet/kube"
)

const (
	firstPause, longestPause = time.Second, 5 * time.Minute
	// longestSleep bounds how late a suspended host, or one whose clock was set, renews.
	longestSleep = time.Hour
)

// renewalTime falls at 70 to 90% of a certificate's life, as the kubelet's does.
// Signers backdate, so the life of one that was just received counts from then.
func renewalTime(cert *x509.Certificate, received time.Time) time.Time {
	start := cert.NotBefore
	if received.After(start) {
		start = received.Round(0) // compared by the wall clock
	}
	return start.Add(time.Duration(float64(cert.NotAfter.Sub(start)) * (0.7 + 0.2*rand.Float64())))
}

// sleepUntil reports whether the time came before ctx ended.
func sleepUntil(ctx context.Context, when time.Time) bool {
	for ctx.Err() == nil && time.Until(when) > 0 {
		kube.Sleep(ctx, min(time.Until(when), longestSleep))
	}
	return ctx.Err() == nil
}

// csrThrottle backs off when CSRs follow each other closely, as when a signer's
// certificates are refused or the clock is wrong. The zero value allows one at once.
type csrThrottle struct {
	backoff wait.Backoff
	// next is when the next CSR may be made. One that is answered after resetAt restarts the back-off.
	next, resetAt time.Time
}

func (t *csrThrottle) wait(ctx context.Context) { sleepUntil(ctx, t.next) }

func (t *csrThrottle) answered() {
	if time.Now().After(t.resetAt) {
		t.backoff = wait.Backoff{Duration: firstPause, Factor: 2, Cap: longestPause, Steps: math.MaxInt}
	}
	pause := t.backoff.Step()
	t.next = time.Now().Add(pause)
	t.resetAt = t.next.Add(pause + firstPause)
}
