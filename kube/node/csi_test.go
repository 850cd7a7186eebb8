package node

import (
	"context"
	"log/slog"
	"strings"
	"sync"
	"testing"
	"testing/synctest"
	"time"

	v1 "k8s.io/api/core/v1"
	"k8s.io/apimachinery/pkg/api/equality"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/client-go/kubernetes/fake"

	"github.com/vkubelet/vkubelet/provider"
)

func TestStorageOnAnExistingNode(t *testing.T) {
	d := sample()
	node := d.compose(nil, at(0))
	same(t, "the mark of a provider with no storage", "", node.Annotations[attachDetachAnnotation])
	attached := []v1.AttachedVolume{{Name: "kubernetes.io/csi/disk^other"}}
	node.Status.VolumesAttached = attached

	d.info.Storage = &provider.NodeStorage{
		Drivers: []provider.CSIDriver{{Name: "disk", NodeID: "i-1", Topology: map[string]string{"disk/rack": "r", v1.LabelTopologyZone: "z"}}},
		InUse:   []provider.CSIVolume{{Driver: "disk", Handle: "a"}},
	}
	node = d.compose(node, at(1))
	same(t, "the mark", "true", node.Annotations[attachDetachAnnotation])
	same(t, "node IDs", `{"disk":"i-1"}`, node.Annotations[nodeIDAnnotation])
	same(t, "in use", []v1.UniqueVolumeName{"kubernetes.io/csi/disk^a"}, node.Status.VolumesInUse)
	same(t, "whether it is settled", true, equality.Semantic.DeepEqual(node, d.compose(node, at(2))))

	d.info.Storage = &provider.NodeStorage{}
	node = d.compose(node, at(3))
	same(t, "whether node IDs are left", false, metav1.HasAnnotation(node.ObjectMeta, nodeIDAnnotation))
	same(t, "in use", nil, node.Status.VolumesInUse)
	same(t, "attached", attached, node.Status.VolumesAttached)
	same(t, "the topology of a driver that has left", "r", node.Labels["disk/rack"])
}

func TestABadDriverCostsOnlyItself(t *testing.T) {
	topology := func(key, value string) provider.CSIDriver {
		return provider.CSIDriver{Name: "bad", NodeID: "1", Topology: map[string]string{key: value, "bad/own": "x"}}
	}
	for reason, bad := range map[string]provider.CSIDriver{
		"domain name":                    {Name: "a/b", NodeID: "1"},
		"must not be empty":              {Name: "bad"},
		"longer than 256":                {Name: "bad", NodeID: strings.Repeat("x", 257)},
		`"a b":"x" is not a valid label`: topology("a b", "x"),
		`"a":"x y" is not a valid label`: topology("a", "x y"),
		`existing label is "rack":"a"`:   topology("rack", "b"),
		`existing label is "shared":"1"`: topology("shared", "2"),
		"kubectl label node edge":        topology("topology.csi.k8s.io/rack", "r"),
	} {
		d := sample()
		d.info.Storage = &provider.NodeStorage{Drivers: []provider.CSIDriver{{Name: "Good", NodeID: "1", Topology: map[string]string{"shared": "1"}}, bad}}
		node := d.compose(nil, at(0))
		same(t, reason, `{"Good":"1"}`, node.Annotations[nodeIDAnnotation])
		same(t, reason, "", node.Labels["bad/own"])
		if err := checkDriver(bad, node); err == nil || !strings.Contains(err.Error(), reason) {
			t.Errorf("got %v, want %q", err, reason)
		}
	}
}

// storageRig runs a Controller whose Node an earlier run left with these drivers.
type storageRig struct {
	*Controller
	stored func() *v1.Node

	mu      sync.Mutex
	storage provider.NodeStorage
	state   CSIState
	events  int
}

func newStorageRig(t *testing.T, before ...provider.CSIDriver) *storageRig {
	t.Helper()
	d := sample()
	d.info.Storage = &provider.NodeStorage{Drivers: before}
	client := fake.NewSimpleClientset(d.compose(nil, time.Now()))
	r := &storageRig{stored: func() *v1.Node {
		node, err := client.CoreV1().Nodes().Get(t.Context(), d.Name, metav1.GetOptions{})
		same(t, "error", nil, err)
		return node
	}}
	r.Controller = New(Options{
		Settings: d.Settings, Client: client, Log: slog.New(slog.DiscardHandler), Changed: func() {},
		CSIChanged: func(state CSIState) { r.locked(func() { r.state = state }) },
		Event: func(_, reason, _ string) {
			if reason == "InvalidCSIDriver" {
				r.locked(func() { r.events++ })
			}
		},
	})
	r.Observe(r.stored())
	same(t, "error", nil, r.Describe(t.Context(), describerFunc(func() provider.NodeInfo {
		info := sample().info
		r.locked(func() { info.Storage = new(r.storage) })
		return info
	})))
	same(t, "error", nil, r.Register(t.Context(), 1))
	go func() { _ = r.Run(t.Context()) }()
	return r
}

func (r *storageRig) locked(do func()) {
	r.mu.Lock()
	defer r.mu.Unlock()
	do()
}

// report returns the server's Node once it has what the provider now says.
func (r *storageRig) report(t *testing.T, storage provider.NodeStorage) *v1.Node {
	t.Helper()
	r.Observe(r.stored())
	r.locked(func() { r.storage = storage })
	ctx, cancel := context.WithTimeout(t.Context(), 2*minWriteInterval)
	defer cancel()
	same(t, "error", nil, r.Flush(ctx))
	return r.stored()
}

func TestDriversOfTheLastRunAreAwaitedForAWhile(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		back, gone := provider.CSIDriver{Name: "back", NodeID: "1"}, provider.CSIDriver{Name: "gone", NodeID: "2"}
		r := newStorageRig(t, back, gone)
		nodeIDs := func(drivers ...provider.CSIDriver) string {
			return r.report(t, provider.NodeStorage{Drivers: drivers}).Annotations[nodeIDAnnotation]
		}
		same(t, "before any registers", `{"back":"1","gone":"2"}`, nodeIDs())
		same(t, "once one is back", `{"back":"1","gone":"2"}`, nodeIDs(back))
		same(t, "the CSINode", CSIState{Drivers: []provider.CSIDriver{back}, Awaited: []string{"gone"}}, r.state)
		same(t, "once that one has left", `{"gone":"2"}`, nodeIDs())
		time.Sleep(registrationGrace)
		synctest.Wait()
		same(t, "in the end", "", r.stored().Annotations[nodeIDAnnotation])
		same(t, "the CSINode", CSIState{}, r.state)
	})
}

func TestACollisionIsReportedOnce(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		r := newStorageRig(t)
		storage := provider.NodeStorage{Drivers: []provider.CSIDriver{{Name: "disk", NodeID: "1", Topology: map[string]string{"rack": "b"}}}}
		r.report(t, storage)
		storage.InUse = []provider.CSIVolume{{Driver: "disk", Handle: "a"}}
		same(t, "in use", []v1.UniqueVolumeName{"kubernetes.io/csi/disk^a"}, r.report(t, storage).Status.VolumesInUse)
		same(t, "events", 1, r.events)
		same(t, "the CSINode", CSIState{}, r.state)
	})
}
