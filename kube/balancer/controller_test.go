package balancer

import (
	"testing"
	"testing/synctest"
	"time"

	"k8s.io/apimachinery/pkg/types"
)

// A remote refusal whose text differs each time is a write each time.
func TestItsOwnWriteDoesNotHurryAMirrorsRetry(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		c := &controller{queue: newQueue()}
		defer c.queue.ShutDown()
		claimed := withClaim((&cluster{}).service("web", 80), "r")
		refused := withStatus(claimed, serviceStatus{reason: remoteError, message: "request 17 is refused"})
		refused.ResourceVersion = "2"
		mended := setPorts(refused.DeepCopy(), 81)
		mended.ResourceVersion = "3"
		key := types.NamespacedName{Namespace: "ns", Name: "web"}

		c.enqueue(plan{key: {service: claimed, action: mirror}}, plan{key: {service: refused, action: mirror}})
		equal(t, "queued at once for a new status", 0, c.queue.Len())
		time.Sleep(lastRetry)
		equal(t, "queued in the end", 1, c.queue.Len())
		c.queue.Get()
		c.queue.Done(key)
		c.enqueue(plan{key: {service: refused, action: mirror}}, plan{key: {service: mended, action: mirror}})
		equal(t, "queued at once for a new spec", 1, c.queue.Len())
	})
}
