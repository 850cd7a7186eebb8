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

	"github.com/vkubelet/vkubelet/provider/cluster/remoteapi"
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
	return testCluster(t, server.URL), requests
}

func TestPodsThatKeepChangingShareABudgetOfRefreshes(t *testing.T) {
	c, requests := countingCluster(t)
	c.refreshBudget = rate.NewLimiter(0, 3)
	refresh := func(sinceLast time.Duration) {
		pod := homePod(t, "{}")
		tracked := &trackedPod{volumesVersion: "changed", volumesRefreshedAt: time.Now().Add(-sinceLast)}
		equal(t, nil, (&podSync{cluster: c, tracked: tracked, pod: podLifecycle{home: pod, remote: pod}}).refreshVolumes(t.Context()))
	}
	for range 10 {
		refresh(refreshDelay)
	}
	equal(t, 3, requests.Load())
	refresh(busyRefreshDelay)
	equal(t, 4, requests.Load())
}

func TestNewPodAsksForAMirrorOnlyIfTheWatchMayBeBehind(t *testing.T) {
	c, requests := countingCluster(t)
	key := mirrorKey{configMapKind, "remote", "shared"}
	shared := &mirrorObject{ObjectMeta: metav1.ObjectMeta{Namespace: key.namespace, Name: key.name, ResourceVersion: "7"}, text: map[string]string{"a": "b"}}
	s := &podSync{cluster: c, conn: connectionWith(t, configMapKind, shared)}

	version, _ := s.applyMirror(t.Context(), key, shared)
	equal(t, "7", version)
	equal(t, 0, requests.Load())

	equal(t, nil, c.deleteMirror(t.Context(), key, shared))
	version, _ = s.applyMirror(t.Context(), key, shared)
	equal(t, "", version)
	equal(t, 2, requests.Load())
}

func TestWatchKeepsOnlyTheIdentityOfAHandledEvent(t *testing.T) {
	seen := trimEvent(&v1.Event{ObjectMeta: metav1.ObjectMeta{Name: "pulled"}, Message: "a long one"})
	c := &cluster{settings: new(Settings)}
	c.observeEventLocked(seen, remoteapi.Written)
	equal(t, nil, seen.content)
	c.observeEventLocked(seen, remoteapi.Deleted)
}
