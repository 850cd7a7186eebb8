package cluster

import (
	"testing"

	v1 "k8s.io/api/core/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/types"
	utilcache "k8s.io/apimachinery/pkg/util/cache"
	"k8s.io/client-go/tools/cache"
	"k8s.io/client-go/util/workqueue"
)

func TestNodeGuessesNoPlatformWhileTheRemoteClusterIsAway(t *testing.T) {
	for _, arch := range []string{"", "s390x"} {
		c := &cluster{}
		if arch != "" {
			c.options.NodeSelector = map[string]string{v1.LabelArchStable: arch}
		}
		info, err := c.Node(t.Context())
		equal(t, nil, err)
		equal(t, []string{"", arch}, []string{info.OS, info.Architecture})
	}
}

func TestSecretOfAPodThatWasForgottenDuringAnOutageIsFoundWithoutAList(t *testing.T) {
	c := &cluster{
		pods: map[types.UID]*record{}, deleted: utilcache.NewExpiring(), session: &session{},
		queue: workqueue.NewTypedRateLimitingQueue(workqueue.DefaultTypedControllerRateLimiter[task]()),
	}
	defer c.queue.ShutDown()
	secrets := cache.NewStore(cache.MetaNamespaceKeyFunc)
	equal(t, nil, secrets.Add(&seenMirror{ObjectMeta: metav1.ObjectMeta{Name: "files", Labels: map[string]string{uidKey: "forgotten"}}}))

	c.reviewMirrors(&space{name: "remote", mirrors: mirrorStores{secretKind: secrets}})
	listed, err := c.List(t.Context())
	equal(t, nil, err)
	equal(t, []types.UID{"forgotten"}, listed)
}

func TestPodThatNamesAMirrorDuringItsReleaseHasItMadeAgain(t *testing.T) {
	c := &cluster{
		pods: map[types.UID]*record{}, deleted: utilcache.NewExpiring(),
		queue: workqueue.NewTypedRateLimitingQueue(workqueue.DefaultTypedControllerRateLimiter[task]()),
	}
	defer c.queue.ShutDown()
	key, released := objectKey{secretKind, "remote", "shared"}, &seenMirror{ObjectMeta: metav1.ObjectMeta{UID: "released"}}
	c.deleted.Set(released.UID, nil, tombstoneLife)
	user := c.recordOf("user")
	user.uses.Insert(key)

	c.sawMirror(key, released, true)
	equal(t, true, user.stale)
	equal(t, 1, c.queue.Len())
}
