package cluster

import (
	"net/http"
	"net/http/httptest"
	"sync/atomic"
	"testing"
	"time"

	"golang.org/x/time/rate"
	v1 "k8s.io/api/core/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	utilcache "k8s.io/apimachinery/pkg/util/cache"
	"k8s.io/client-go/rest"
	"k8s.io/client-go/tools/cache"
	"k8s.io/client-go/util/workqueue"
	"k8s.io/utils/keymutex"
)

// countingCluster has a remote server that answers every request with an empty object.
func countingCluster(t *testing.T) (c *cluster, requests *atomic.Int32) {
	t.Helper()
	requests = new(atomic.Int32)
	server := httptest.NewServer(http.HandlerFunc(func(w http.ResponseWriter, _ *http.Request) {
		requests.Add(1)
		w.Header().Set("Content-Type", "application/json")
		_, _ = w.Write([]byte("{}"))
	}))
	t.Cleanup(server.Close)
	remote, err := Options{Remote: &rest.Config{Host: server.URL}}.client()
	if err != nil {
		t.Fatal(err)
	}
	c = &cluster{
		client: remote, owner: testOwner(), objectLocks: keymutex.NewHashed(1), replaced: utilcache.NewExpiring(),
		queue: workqueue.NewTypedRateLimitingQueue(workqueue.DefaultTypedControllerRateLimiter[task]()),
	}
	t.Cleanup(c.queue.ShutDown)
	return c, requests
}

func TestPodsThatKeepChangingShareABudgetOfRefreshes(t *testing.T) {
	c, requests := countingCluster(t)
	c.refreshBudget = rate.NewLimiter(0, 3)
	refresh := func(sinceLast time.Duration) {
		pod := homePod(t, "{}")
		r := &record{home: pod, sighting: sighting{remote: pod}, volumesVersion: "changed", refreshedAt: time.Now().Add(-sinceLast)}
		equal(t, nil, (&job{cluster: c, record: *r, live: r}).refreshVolumes(t.Context()))
	}
	for range 10 {
		refresh(refreshPause)
	}
	equal(t, 3, requests.Load())
	refresh(busyRefreshPause)
	equal(t, 4, requests.Load())
}

func TestNewPodAsksForAMirrorOnlyIfTheWatchMayBeBehind(t *testing.T) {
	c, requests := countingCluster(t)
	key := objectKey{configMapKind, "remote", "shared"}
	shared := &mirror{ObjectMeta: metav1.ObjectMeta{Namespace: key.namespace, Name: key.name, ResourceVersion: "7"}, text: map[string]string{"a": "b"}}
	watched := cache.NewStore(cache.MetaNamespaceKeyFunc)
	equal(t, nil, watched.Add(summarize(shared)))
	j := &job{cluster: c, s: &session{spaces: map[string]*space{key.namespace: {mirrors: mirrorStores{configMapKind: watched}}}}}

	version, _ := j.put(t.Context(), key, shared)
	equal(t, "7", version)
	equal(t, 0, requests.Load())

	equal(t, nil, c.deleteMirror(t.Context(), key, shared))
	version, _ = j.put(t.Context(), key, shared)
	equal(t, "", version)
	equal(t, 2, requests.Load())
}

func TestWatchKeepsOnlyTheIdentityOfAHandledEvent(t *testing.T) {
	seen := summarizeEvent(&v1.Event{ObjectMeta: metav1.ObjectMeta{Name: "pulled"}, Message: "a long one"})
	c := &cluster{}
	c.sawEvent(seen, written)
	equal(t, nil, seen.content)
	c.sawEvent(seen, deleted)
}
