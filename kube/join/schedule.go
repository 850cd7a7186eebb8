package join

import (
	"context"
	"crypto/x509"
	"math/rand/v2"
	"time"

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

// pace spaces requests that follow each other closely, as when a signer's
// certificates are refused or the clock is wrong.
type pace struct {
	last  time.Time
	pause time.Duration
}

// wait returns when the next request may be made, or ctx has ended.
func (p *pace) wait(ctx context.Context) { sleepUntil(ctx, p.last.Add(p.pause)) }

// note records a request that was answered.
func (p *pace) note() {
	if time.Since(p.last) > 2*p.pause+firstPause {
		p.pause = 0
	}
	p.last, p.pause = time.Now(), min(max(2*p.pause, firstPause), longestPause)
}
