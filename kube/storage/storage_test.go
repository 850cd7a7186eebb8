package storage

import (
	"bytes"
	"context"
	"errors"
	"log/slog"
	"math"
	"strings"
	"sync"
	"sync/atomic"
	"testing"
	"testing/synctest"
	"time"

	"github.com/google/go-cmp/cmp"
	v1 "k8s.io/api/core/v1"
	storagev1 "k8s.io/api/storage/v1"
	apierrors "k8s.io/apimachinery/pkg/api/errors"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/runtime"
	"k8s.io/client-go/kubernetes/fake"
	clienttesting "k8s.io/client-go/testing"

	"github.com/vkubelet/vkubelet/kube/node"
	"github.com/vkubelet/vkubelet/provider"
)

// rig is a Controller with its API server, and its Node's watch.
type rig struct {
	*Controller
	client    *fake.Clientset
	log       bytes.Buffer
	forbidden atomic.Bool

	mu      sync.Mutex
	watched *v1.Node
	changed chan struct{}
}

func newRig(t *testing.T, objects ...runtime.Object) *rig {
	t.Helper()
	r := &rig{client: fake.NewSimpleClientset(objects...), changed: make(chan struct{})}
	r.client.PrependReactor("*", "*", func(action clienttesting.Action) (bool, runtime.Object, error) {
		return r.forbidden.Load(), nil, apierrors.NewForbidden(action.GetResource().GroupResource(), "", errors.New("no role"))
	})
	r.Controller = New(Options{Client: r.client, NodeName: "edge", Node: r, Log: slog.New(slog.NewTextHandler(&r.log, nil))})
	go func() { _ = r.Run(t.Context()) }()
	return r
}

func (r *rig) Flush(context.Context) error { return nil }

func (r *rig) Watched() (*v1.Node, <-chan struct{}) {
	r.mu.Lock()
	defer r.mu.Unlock()
	return r.watched, r.changed
}

func (r *rig) observe(node *v1.Node) {
	r.mu.Lock()
	defer r.mu.Unlock()
	close(r.changed)
	r.watched, r.changed = node, make(chan struct{})
}

func (r *rig) csiNode(t *testing.T) *storagev1.CSINode {
	t.Helper()
	object, err := r.client.StorageV1().CSINodes().Get(t.Context(), "edge", metav1.GetOptions{})
	same(t, "error", nil, err)
	return object
}

func pass(d time.Duration) {
	time.Sleep(d)
	synctest.Wait()
}

func same[T any](t *testing.T, what string, want, got T) {
	t.Helper()
	if diff := cmp.Diff(want, got); diff != "" {
		t.Fatalf("%s (-want +got):\n%s", what, diff)
	}
}

func fails(t *testing.T, err error, part string) {
	t.Helper()
	if err == nil || !strings.Contains(err.Error(), part) {
		t.Fatalf("got the error %v, want %q", err, part)
	}
}

func TestCSINode(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		awaited := storagev1.CSINodeDriver{Name: "awaited", NodeID: "1"}
		r := newRig(t, &storagev1.CSINode{
			ObjectMeta: metav1.ObjectMeta{Name: "edge", OwnerReferences: []metav1.OwnerReference{{UID: "earlier"}}},
			Spec:       storagev1.CSINodeSpec{Drivers: []storagev1.CSINodeDriver{awaited, {Name: "stale"}}},
		})
		disk := provider.CSIDriver{Name: "disk", NodeID: "2", MaxVolumes: math.MaxInt64, Topology: map[string]string{"b": "", "a": ""}}
		r.CSIChanged(node.CSIState{NodeUID: "now", Drivers: []provider.CSIDriver{disk}, Awaited: []string{"awaited"}})
		pass(time.Second)
		want := r.csiNode(t)
		same(t, "owners", []metav1.OwnerReference{{APIVersion: "v1", Kind: "Node", Name: "edge", UID: "now"}}, want.OwnerReferences)
		same(t, "drivers", []storagev1.CSINodeDriver{
			awaited, {Name: "disk", NodeID: "2", TopologyKeys: []string{"a", "b"}, Allocatable: &storagev1.VolumeNodeResources{Count: new(int32(math.MaxInt32))}},
		}, want.Spec.Drivers)

		same(t, "error", nil, r.client.StorageV1().CSINodes().Delete(t.Context(), "edge", metav1.DeleteOptions{}))
		pass(checkPeriod)
		same(t, "drivers after a deletion", want.Spec.Drivers[1:], r.csiNode(t).Spec.Drivers)
	})
}

func TestWithoutDriversItCostsNothingAndNeedsNoRights(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		r := newRig(t)
		r.forbidden.Store(true)
		r.CSIChanged(node.CSIState{NodeUID: "now"})
		pass(time.Hour)
		same(t, "requests with no rights", 1, len(r.client.Actions()))
		same(t, "the log", "", r.log.String())

		r.CSIChanged(node.CSIState{NodeUID: "now", Drivers: []provider.CSIDriver{{Name: "disk", NodeID: "1"}}})
		pass(time.Hour)
		same(t, "warnings once there is a driver", 1, strings.Count(r.log.String(), "no role"))
		r.forbidden.Store(false)
		pass(2 * checkPeriod)
		same(t, "drivers once it has the rights", 1, len(r.csiNode(t).Spec.Drivers))

		r.CSIChanged(node.CSIState{NodeUID: "now"})
		pass(time.Second)
		same(t, "drivers once that has left", 0, len(r.csiNode(t).Spec.Drivers))
		r.client.ClearActions()
		pass(time.Hour)
		same(t, "requests from then on", 0, len(r.client.Actions()))
	})
}

func TestADriverIsNotMissingBeforeTheFirstList(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		r := newRig(t, &storagev1.CSIDriver{ObjectMeta: metav1.ObjectMeta{Name: "disk"}, Spec: storagev1.CSIDriverSpec{PodInfoOnMount: new(true)}})
		r.forbidden.Store(true)
		_, err := r.Driver(t.Context(), "disk")
		fails(t, err, "no role")

		r.forbidden.Store(false)
		pass(time.Minute)
		driver, err := r.Driver(t.Context(), "disk")
		same(t, "error", nil, err)
		same(t, "podInfoOnMount", true, *driver.Spec.PodInfoOnMount)
		driver, err = r.Driver(t.Context(), "other")
		same(t, "error", nil, err)
		same(t, "a driver with no object", nil, driver)
	})
}

func TestAwaitAttachment(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		volume := provider.CSIVolume{Driver: "disk", Handle: "a"}
		dropped := &v1.Node{ObjectMeta: metav1.ObjectMeta{Name: "edge"}}
		inUse := dropped.DeepCopy()
		inUse.Status.VolumesInUse = []v1.UniqueVolumeName{volume.UniqueName()}
		attached := inUse.DeepCopy()
		attached.Status.VolumesAttached = []v1.AttachedVolume{{Name: volume.UniqueName()}}
		attachment := &storagev1.VolumeAttachment{Status: storagev1.VolumeAttachmentStatus{Attached: true, AttachmentMetadata: map[string]string{"lun": "1"}}}
		r := newRig(t, dropped)
		attachment.Name = r.attachmentName(volume)
		same(t, "error", nil, r.client.Tracker().Add(attachment))
		await := func() (map[string]string, error) {
			ctx, cancel := context.WithTimeout(t.Context(), time.Minute)
			defer cancel()
			return r.AwaitAttachment(ctx, volume)
		}
		awaitWith := func(attachment *storagev1.VolumeAttachment) error {
			_, err := r.client.StorageV1().VolumeAttachments().Update(t.Context(), attachment, metav1.UpdateOptions{})
			same(t, "error", nil, err)
			_, err = await()
			return err
		}

		// The watch still shows the Node from before the volume was dropped.
		r.observe(attached)
		fails(t, awaitWith(attachment), "VolumesInUse")

		r.observe(inUse)
		failed := attachment.DeepCopy()
		failed.Status = storagev1.VolumeAttachmentStatus{AttachError: &storagev1.VolumeError{Message: "no free slot"}}
		fails(t, awaitWith(failed), "not attached according to node status: no free slot")

		time.AfterFunc(time.Second, func() {
			_, _ = r.client.CoreV1().Nodes().Update(t.Context(), attached, metav1.UpdateOptions{}) // The wait fails without it.
			r.observe(attached)
		})
		same(t, "error", nil, awaitWith(attachment))
		publishContext, _ := await()
		same(t, "the publish context", attachment.Status.AttachmentMetadata, publishContext)

		attachment.DeletionTimestamp = new(metav1.Now())
		fails(t, awaitWith(attachment), "being deleted")
	})
}
