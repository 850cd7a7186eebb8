package cluster

import (
	"log/slog"
	"testing"

	v1 "k8s.io/api/core/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/types"
	"k8s.io/client-go/rest"
	"k8s.io/client-go/tools/cache"

	"github.com/vkubelet/vkubelet/provider"
	"github.com/vkubelet/vkubelet/provider/cluster/remoteapi"
)

func TestNodeGuessesNoPlatformWhileTheRemoteClusterIsAway(t *testing.T) {
	for _, arch := range []string{"", "s390x"} {
		c := &cluster{settings: new(Settings)}
		if arch != "" {
			c.settings.NodeSelector = map[string]string{v1.LabelArchStable: arch}
		}
		info, err := c.Node(t.Context())
		equal(t, nil, err)
		equal(t, []string{"", arch}, []string{info.OS, info.Architecture})
	}
}

// testCluster returns a provider that has not connected, and whose workers do not run.
func testCluster(t *testing.T, server string) *cluster {
	t.Helper()
	host := provider.Host{ClusterID: testOwner().Cluster, NodeName: testOwner().Node, Log: slog.New(slog.DiscardHandler), Observer: deafObserver{}}
	c, err := newCluster(&Settings{remote: &rest.Config{Host: server}}, host)
	if err != nil {
		t.Fatal(err)
	}
	t.Cleanup(c.queue.ShutDown)
	return c
}

type deafObserver struct{}

func (deafObserver) PodChanged(types.UID) {}
func (deafObserver) NodeChanged()         {}
func (deafObserver) Event(provider.Event) {}

// connectionWith returns a synced connection whose watches have shown one mirror.
func connectionWith(t *testing.T, kind mirrorKind, mirror *mirrorObject) *connection {
	t.Helper()
	store := cache.NewStore(cache.MetaNamespaceKeyFunc)
	equal(t, nil, store.Add(mirror.summary()))
	return &connection{ctx: t.Context(), synced: true, namespaces: map[string]*remoteNamespace{mirror.Namespace: {mirrors: mirrorCaches{kind: {Store: store}}}}}
}

func TestSecretOfAPodThatWasForgottenDuringAnOutageIsFoundWithoutAList(t *testing.T) {
	c := testCluster(t, "")
	files := &mirrorObject{ObjectMeta: metav1.ObjectMeta{Namespace: "remote", Name: "files", Labels: map[string]string{uidKey: "forgotten"}}}

	c.useIfReadyLocked(connectionWith(t, secretKind, files))
	listed, err := c.List(t.Context())
	equal(t, nil, err)
	equal(t, []types.UID{"forgotten"}, listed)
}

func TestPodThatNamesAMirrorDuringItsDeletionHasItMadeAgain(t *testing.T) {
	c := testCluster(t, "")
	deleted := &mirrorSummary{ObjectMeta: metav1.ObjectMeta{Namespace: "remote", Name: "shared", UID: "deleted"}}
	c.deletedUIDs.Set(deleted.UID, nil, tombstoneTTL)
	user := c.trackLocked("user")
	user.mirrors.Insert(mirrorKey{secretKind, "remote", "shared"})

	c.observeMirrorLocked(secretKind, deleted, remoteapi.Deleted)
	equal(t, true, user.mirrorsStale)
	equal(t, 1, c.queue.Len())
}
