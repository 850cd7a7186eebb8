package inputs

import (
	"errors"
	"testing"
	"time"

	v1 "k8s.io/api/core/v1"
	apierrors "k8s.io/apimachinery/pkg/api/errors"
)

var errAway = errors.New("connection refused")

func TestVolumeFollowsItsSource(t *testing.T) {
	inCluster(t, nil, func(_ *testing.T, c *cluster) {
		in, volume := c.For(testPod("p")), secretVolume("s", false)
		c.wantChange(in, false, func() { c.wantFiles(in, volume, `secret "s" not found`) })
		c.wantChange(in, true, func() { c.put(secret("s", "k", "1")) })
		c.wantFiles(in, volume, "k=1")
		c.wantChange(in, true, func() { c.put(secret("s", "k", "2")) })
		c.wantFiles(in, volume, "k=2")

		relabelled := secret("s", "k", "2")
		relabelled.Labels = map[string]string{"x": "y"}
		c.wantChange(in, false, func() { c.put(relabelled) })
		c.wantChange(in, false, func() { c.put(secret("other", "k", "3")) })

		c.wantChange(in, true, func() { c.remove("s") })
		c.wantFiles(in, secretVolume("s", true))
	})
}

func TestChangeBetweenReadAndWatchIsSeen(t *testing.T) {
	for want, change := range map[string]func(*cluster){
		"k=2":                  func(c *cluster) { c.put(secret("s", "k", "2")) },
		`secret "s" not found`: func(c *cluster) { c.remove("s") },
	} {
		inCluster(t, nil, func(_ *testing.T, c *cluster) {
			c.put(secret("s", "k", "1"))
			c.afterGet.Store(new(func() { change(c) }))
			in, volume := c.For(testPod("p")), secretVolume("s", false)
			c.wantChange(in, true, func() { c.wantFiles(in, volume, "k=1") })
			c.wantFiles(in, volume, want)
		})
	}
}

func TestPodsShareAWatchUntilTheLastIsReleased(t *testing.T) {
	inCluster(t, nil, func(t *testing.T, c *cluster) {
		c.put(secret("s", "k", "1"))
		volume, pod := secretVolume("s", false), testPod("a")
		pod.Spec.Volumes = []v1.Volume{{Name: "volume", VolumeSource: volume}}
		a, b := c.For(pod), c.For(testPod("b"))
		c.wantWatches(0)
		c.wantFiles(a, volume, "k=1")
		c.wantFiles(b, volume, "k=1")
		c.wantWatches(1)

		c.Release("a-uid")
		c.Release("a-uid")
		c.wantChange(b, true, func() { c.put(secret("s", "k", "2")) })
		c.Release("b-uid")
		c.wantFiles(b, volume, errReleased.Error())
		c.wantWatches(0)
		equal(t, 0, len(c.sources.entries))
	})
}

func TestImmutableSourceIsNotWatchedAndCanBeReplaced(t *testing.T) {
	inCluster(t, nil, func(_ *testing.T, c *cluster) {
		put := func(key, value string) {
			s := secret("s", key, value)
			s.Immutable = new(true)
			c.put(s)
		}
		a, volume := c.For(testPod("a")), secretVolume("s", false, v1.KeyToPath{Key: "k", Path: "k"})
		c.wantFiles(a, volume, `secret "s" not found`)
		c.wantChange(a, true, func() { put("wrong", "1") })
		c.wantFiles(a, volume, "references non-existent secret key: k")
		put("k", "1")
		c.wantFiles(a, volume, "k=1")
		put("k", "2")
		c.wantFiles(c.For(testPod("b")), volume, "k=2")
		c.wantWatches(0)
	})
}

func TestEnvSourceIsWatchedOnlyWhileItBlocks(t *testing.T) {
	inCluster(t, nil, func(_ *testing.T, c *cluster) {
		in, container := c.For(testPod("p")), withEnv(secretVar("s", "k", false))
		c.wantVars(in, container, `secret "s" not found`)
		c.wantChange(in, true, func() { c.put(secret("s", "other", "0")) })
		c.wantVars(in, container, "couldn't find key k in Secret ns/s")
		c.wantChange(in, true, func() { c.put(secret("s", "k", "1")) })
		c.wantVars(in, container, "V=1")
		c.wantWatches(0)
		c.put(secret("s", "k", "2"))
		c.wantVars(in, container, "V=2")
	})
}

func TestOutageServesWhatIsKnownAndCatchesUp(t *testing.T) {
	inCluster(t, sampleSources(), func(_ *testing.T, c *cluster) {
		c.put(secret("s", "k", "1"))
		in, volume, container := c.For(testPod("p")), secretVolume("s", false), withEnv(secretVar("login", "a", false))
		c.wantFiles(in, volume, "k=1")
		c.wantVars(in, container, "V=hunter2")

		c.failure.Store(&errAway)
		c.put(secret("s", "k", "2"))
		time.Sleep(time.Hour)
		c.wantFiles(in, volume, "k=1")
		c.wantVars(in, container, "V=hunter2")
		c.wantFiles(in, secretVolume("nul", true), "couldn't get Secret ns/nul: connection refused")

		c.failure.Store(nil)
		c.wantChange(in, true, func() { time.Sleep(time.Minute) })
		c.wantFiles(in, volume, "k=2")
	})
}

func TestRefusalJustAfterBindingIsRetriedInTheCall(t *testing.T) {
	inCluster(t, sampleSources(), func(t *testing.T, c *cluster) {
		var forbidden error = apierrors.NewForbidden(v1.Resource("secrets"), "s", errors.New("no relationship found"))
		var podUnknown error = apierrors.NewNotFound(v1.Resource("pods"), "p")
		in := c.For(testPod("p"))
		lag := func(err error, call func()) {
			c.failure.Store(&err)
			time.AfterFunc(20*time.Millisecond, func() { c.failure.Store(nil) })
			began := time.Now()
			call()
			equal(t, 25*time.Millisecond, time.Since(began))
		}
		lag(forbidden, func() { c.wantFiles(in, secretVolume("login", false), "a=hunter2") })
		lag(podUnknown, func() { c.wantFiles(in, tokenVolume("", 600), "token=#1 robot p/p-uid [] 600s") })

		c.failure.Store(&forbidden)
		c.wantFiles(in, secretVolume("s", true), "couldn't get Secret ns/s: "+forbidden.Error())
	})
}
