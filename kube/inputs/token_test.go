package inputs

import (
	"sync"
	"testing"
	"time"

	v1 "k8s.io/api/core/v1"
)

func tokenVolume(audience string, seconds int64) v1.VolumeSource {
	return v1.VolumeSource{Projected: &v1.ProjectedVolumeSource{Sources: []v1.VolumeProjection{{
		ServiceAccountToken: &v1.ServiceAccountTokenProjection{Path: "token", Audience: audience, ExpirationSeconds: &seconds},
	}}}}
}

func TestTokenIsRenewedOnTime(t *testing.T) {
	for _, test := range []struct {
		asked, granted int64
		renewAt        time.Duration
		lifetime       string
	}{
		{asked: 3600, renewAt: 48 * time.Minute, lifetime: "3600s"},
		{asked: 3600, granted: 600, renewAt: 8 * time.Minute, lifetime: "600s"},
		{asked: 1 << 32, renewAt: 24 * time.Hour, lifetime: "4294967296s"},
	} {
		inCluster(t, nil, func(t *testing.T, c *cluster) {
			c.grantSeconds.Store(test.granted)
			in, volume := c.For(testPod("p")), tokenVolume("vault", test.asked)
			c.wantChange(in, false, func() {
				c.wantFiles(in, volume, "token=#1 robot p/p-uid [vault] "+test.lifetime)
				time.Sleep(test.renewAt - renewalJitter)
			})
			c.wantChange(in, true, func() { time.Sleep(renewalJitter) })
			c.wantFiles(in, volume, "token=#2 robot p/p-uid [vault] "+test.lifetime)

			c.Release("p-uid")
			time.Sleep(48 * time.Hour)
			equal(t, 2, c.tokensIssued.Load())
		})
	}
}

func TestFailedRenewalKeepsTheTokenWhileItIsValid(t *testing.T) {
	inCluster(t, nil, func(_ *testing.T, c *cluster) {
		in, volume := c.For(testPod("p")), tokenVolume("", 600)
		c.wantFiles(in, volume, "token=#1 robot p/p-uid [] 600s")
		c.failure.Store(&errAway)
		c.wantChange(in, false, func() { time.Sleep(599 * time.Second) })
		c.wantFiles(in, volume, "token=#1 robot p/p-uid [] 600s")
		time.Sleep(2 * time.Second)
		c.wantFiles(in, volume, "failed to fetch token: connection refused")

		c.failure.Store(nil)
		c.wantChange(in, true, func() { time.Sleep(time.Minute) })
		c.wantFiles(in, volume, "token=#2 robot p/p-uid [] 600s")
	})
}

func TestOnlyIdenticalRequestsShareAToken(t *testing.T) {
	inCluster(t, nil, func(t *testing.T, c *cluster) {
		in := c.For(testPod("p"))
		var readers sync.WaitGroup
		for range 20 {
			readers.Go(func() {
				if _, err := in.Files(t.Context(), &v1.Volume{VolumeSource: tokenVolume("", 600)}); err != nil {
					t.Error(err)
				}
			})
		}
		readers.Wait()
		c.wantFiles(in, tokenVolume("vault", 600), "token=#2 robot p/p-uid [vault] 600s")
		c.wantFiles(c.For(testPod("q")), tokenVolume("", 600), "token=#3 robot q/q-uid [] 600s")
	})
}
