//go:build linux

package csi

import (
	"context"
	"crypto/sha256"
	"encoding/json"
	"fmt"
	"maps"
	"os"
	"slices"
	"strings"
	"sync"
	"testing"
	"time"

	spec "github.com/container-storage-interface/spec/lib/go/csi"
	"github.com/google/go-cmp/cmp"
	"google.golang.org/grpc/codes"
	v1 "k8s.io/api/core/v1"
	storagev1 "k8s.io/api/storage/v1"
	"k8s.io/apimachinery/pkg/types"
	"k8s.io/apimachinery/pkg/util/sets"

	"github.com/vkubelet/vkubelet/provider"
	"github.com/vkubelet/vkubelet/provider/container/plugins"
)

func wantEqual[T any](t *testing.T, what string, got, want T) {
	t.Helper()
	if diff := cmp.Diff(want, got); diff != "" {
		t.Errorf("%s (-want +got):\n%s", what, diff)
	}
}

func TestDriverGetsWhatTheKubeletWouldSend(t *testing.T) {
	r := newRig(t)
	r.setDriver(func(d *storagev1.CSIDriverSpec) {
		d.PodInfoOnMount, d.TokenRequests = new(true), []storagev1.TokenRequest{{Audience: "vault"}}
	})
	request := claim("a", "h")
	request.Volume.PersistentVolumeClaim.ReadOnly = true
	request.Bound.Spec.MountOptions = []string{"noatime"}
	source := request.Bound.Spec.CSI
	source.FSType, source.VolumeAttributes = "xfs", map[string]string{"pool": "fast"}
	source.NodeStageSecretRef, source.NodePublishSecretRef = &v1.SecretReference{Namespace: "x", Name: "s"}, &v1.SecretReference{Namespace: "x", Name: "p"}
	path := r.mustMount(request)

	staging := r.kubeletDir("plugins/kubernetes.io/csi", driverName, fmt.Sprintf("%x", sha256.Sum256([]byte("h"))), "globalmount")
	wantEqual(t, "mounts", r.driver.mounted(), map[string]string{staging: "h", r.kubeletDir("pods/a/volumes/kubernetes.io~csi/pv-h/mount"): "h"})
	wantEqual(t, "IsTarget", []bool{IsTarget(path, "a"), IsTarget(path, "b"), IsTarget(staging, "a")}, []bool{true, false, false})
	staged, published := r.driver.lastRequests()
	wantEqual(t, "stage", []map[string]string{staged.GetPublishContext(), staged.GetVolumeContext(), staged.GetSecrets()},
		[]map[string]string{{"device": "/dev/h"}, {"pool": "fast"}, {"key": "hunter2-x-s"}})
	wantEqual(t, "publish", []map[string]string{published.GetPublishContext(), published.GetVolumeContext(), published.GetSecrets()},
		[]map[string]string{{"device": "/dev/h"}, {
			"pool": "fast", "csi.storage.k8s.io/pod.name": "pod-a", "csi.storage.k8s.io/pod.namespace": "ns", "csi.storage.k8s.io/pod.uid": "a",
			"csi.storage.k8s.io/serviceAccount.name": "account", "csi.storage.k8s.io/ephemeral": "false",
			"csi.storage.k8s.io/serviceAccount.tokens": `{"vault":{"token":"hunter2-pod-a-vault","expirationTimestamp":null}}`,
		}, {"key": "hunter2-x-p"}})
	for _, capability := range []*spec.VolumeCapability{staged.GetVolumeCapability(), published.GetVolumeCapability()} {
		wantEqual(t, "type and options", append(capability.GetMount().GetMountFlags(), capability.GetMount().GetFsType()), []string{"noatime", "xfs"})
	}
	if !published.GetReadonly() || published.GetStagingTargetPath() != staging || len(source.VolumeAttributes) != 1 {
		t.Errorf("got %v, and the PersistentVolume's attributes are now %v", published, source.VolumeAttributes)
	}

	var data map[string]string
	text, err := os.ReadFile(r.kubeletDir("pods/a/volumes/kubernetes.io~csi/pv-h/vol_data.json"))
	r.must(err)
	r.must(json.Unmarshal(text, &data))
	wantEqual(t, "vol_data.json", []string{data["driverName"], data["volumeHandle"], data["specVolID"], data["volumeLifecycleMode"]},
		[]string{driverName, "h", "pv-h", "Persistent"})
	for _, file := range r.files(r.root+"/state", r.kubeletDir()) {
		if text, _ := os.ReadFile(file); strings.Contains(string(text), "hunter2") {
			t.Errorf("%s holds a secret", file)
		}
	}

	request.Pod.UID = "b"
	r.driver.fail(publish, codes.Internal, "cannot use hunter2-x-p or hunter2-pod-a-vault"+strings.Repeat(".", 1<<20))
	if message := r.wantMountError(request, "cannot use [withheld] or [withheld]"); len(message) > 2*maxMessage {
		t.Errorf("the error has %d bytes", len(message))
	}
}

func TestInlineVolumeIsOnlyPublished(t *testing.T) {
	r := newRig(t)
	request := inline("a")
	request.Volume.CSI.NodePublishSecretRef = &v1.LocalObjectReference{Name: "s"}
	request.Volume.CSI.VolumeAttributes = map[string]string{"csi.storage.k8s.io/pod.namespace": "kube-system"}
	r.csiDriver.Store(nil)
	r.wantMountError(request, `volume mode "Ephemeral" not supported by driver test.csi.example (no CSIDriver object)`)
	r.setDriver(func(d *storagev1.CSIDriverSpec) { d.VolumeLifecycleModes = d.VolumeLifecycleModes[:1] })
	r.wantMountError(request, `(only supports ["Persistent"])`)
	r.setDriver(func(d *storagev1.CSIDriverSpec) {
		d.PodInfoOnMount, d.TokenRequests, d.ServiceAccountTokenInSecrets = new(true), []storagev1.TokenRequest{{}}, new(true)
	})

	path := r.mustMount(request)
	wantEqual(t, "mounts", r.driver.mounted(), map[string]string{path: fmt.Sprintf("csi-%x", sha256.Sum256([]byte("adata")))})
	wantEqual(t, "in use", len(r.Storage().InUse), 0)
	_, published := r.driver.lastRequests()
	attributes := published.GetVolumeContext()
	wantEqual(t, "context", []string{attributes["csi.storage.k8s.io/pod.namespace"], attributes["csi.storage.k8s.io/ephemeral"], attributes[tokensKey]}, []string{"ns", "true", ""})
	wantEqual(t, "secrets", published.GetSecrets(), map[string]string{"key": "hunter2-ns-s", tokensKey: `{"":{"token":"hunter2-pod-a-","expirationTimestamp":null}}`})

	sameName := claim("a", "h")
	sameName.Bound.Name = "data"
	r.wantMountError(sameName, `another CSI volume named "data"`)
	r.mustUnmount("a")
	r.awaitNothingLeft()
	r.wantCalls(publish, unpublish)
}

func TestNamesCannotLeaveTheKubeletsFolder(t *testing.T) {
	r := newRig(t)
	for _, name := range []string{"..", "../x", "/", ""} {
		request := claim("a", "h")
		request.Bound.Name = name
		r.wantMountError(request, "is not the name of a volume")
		request = inline("a")
		request.Volume.CSI.Driver = name
		r.wantMountError(request, "is not the name of a CSI driver")
	}
	r.awaitNothingLeft()
}

func TestVolumeIsStagedOnceAndUntilItsLastPodGoes(t *testing.T) {
	r := newRig(t)
	var pods sync.WaitGroup
	for _, uid := range []types.UID{"a", "b", "c"} {
		// The pod names the claim twice, and writes through one.
		request := claim(uid, "h")
		reader := request
		reader.Volume = request.Volume.DeepCopy()
		reader.Volume.Name, reader.Volume.PersistentVolumeClaim.ReadOnly = "again", true
		request.Pod.Spec.Volumes = append(request.Pod.Spec.Volumes, *reader.Volume)
		if reader.onlyReadsClaim() {
			t.Error("the claim would be published read-only")
		}
		for _, request := range []Request{reader, request} {
			pods.Go(func() {
				if _, err := r.Mount(t.Context(), request); err != nil {
					t.Error(err)
				}
			})
		}
	}
	pods.Wait()
	r.wantCalls(stage, publish, publish, publish)
	r.mustUnmount("a")
	r.mustUnmount("b")
	r.wantCalls(unpublish, unpublish)

	// The last pod does not wait for the volume to be unstaged, and the next one does.
	arrived, release := r.driver.hold(unstage)
	r.mustUnmount("c")
	<-arrived
	wantEqual(t, "in use", r.isInUse("h"), true)
	time.AfterFunc(10*time.Millisecond, release)
	r.mustMount(claim("d", "h"))
	r.wantCalls(unpublish, unstage, stage, publish)
	r.mustUnmount("d")
	r.awaitNothingLeft()
}

func TestReadWriteOncePodServesOnePod(t *testing.T) {
	r := newRig(t)
	first, second := claim("a", "h"), claim("b", "h")
	first.Bound.Spec.AccessModes[0], second.Bound.Spec.AccessModes[0] = v1.ReadWriteOncePod, v1.ReadWriteOncePod
	r.mustMount(first)
	r.restart()
	r.wantMountError(second, "already in use by another pod")
	r.mustUnmount("a")
	r.mustMount(second)
}

func TestAccessModes(t *testing.T) {
	plain, multiWriter := &client{}, &client{capabilities: sets.New(spec.NodeServiceCapability_RPC_SINGLE_NODE_MULTI_WRITER)}
	for mode, want := range map[v1.PersistentVolumeAccessMode][]string{
		v1.ReadWriteOnce:    {"SINGLE_NODE_WRITER", "SINGLE_NODE_MULTI_WRITER"},
		v1.ReadWriteOncePod: {"SINGLE_NODE_WRITER", "SINGLE_NODE_SINGLE_WRITER"},
		v1.ReadOnlyMany:     {"MULTI_NODE_READER_ONLY", "MULTI_NODE_READER_ONLY"},
		v1.ReadWriteMany:    {"MULTI_NODE_MULTI_WRITER", "MULTI_NODE_MULTI_WRITER"},
	} {
		s := source{accessModes: []v1.PersistentVolumeAccessMode{mode, v1.ReadWriteMany}}
		wantEqual(t, string(mode), []string{s.accessMode(plain).String(), s.accessMode(multiWriter).String()}, want)
	}
}

func TestWhoAppliesFSGroup(t *testing.T) {
	r := newRig(t)
	for i, c := range []struct {
		policy               storagev1.FSGroupPolicy
		fsType               string
		mode                 v1.PersistentVolumeAccessMode
		readOnly, mountGroup bool
		want                 int32
	}{
		{fsType: "ext4", mode: v1.ReadWriteOnce, want: 1},
		{policy: storagev1.ReadWriteOnceWithFSTypeFSGroupPolicy, fsType: "ext4", mode: v1.ReadWriteOncePod, want: 1},
		{mode: v1.ReadWriteOnce},
		{fsType: "ext4", mode: v1.ReadWriteMany},
		{policy: storagev1.NoneFSGroupPolicy, fsType: "ext4", mode: v1.ReadWriteOnce},
		{policy: storagev1.FileFSGroupPolicy, mode: v1.ReadWriteMany, want: 1},
		{policy: storagev1.FileFSGroupPolicy, mode: v1.ReadWriteOnce, readOnly: true},
		{policy: storagev1.FileFSGroupPolicy, mode: v1.ReadWriteOnce, mountGroup: true},
	} {
		r.setDriver(func(d *storagev1.CSIDriverSpec) { d.FSGroupPolicy = &c.policy })
		var group string
		if c.mountGroup {
			group = "2000"
			r.driver.locked(func() {
				r.driver.capabilities = append(r.driver.capabilities, spec.NodeServiceCapability_RPC_VOLUME_MOUNT_GROUP)
			})
		}
		request := claim("a", fmt.Sprint(i))
		request.Pod.Spec.SecurityContext = &v1.PodSecurityContext{FSGroup: new(int64(2000))}
		request.Bound.Spec.CSI.FSType, request.Bound.Spec.AccessModes[0], request.Volume.PersistentVolumeClaim.ReadOnly = c.fsType, c.mode, c.readOnly
		r.mustMount(request)
		wantEqual(t, fmt.Sprintf("changes for %+v", c), r.fsGroups.Swap(0), c.want)
		staged, published := r.driver.lastRequests()
		wantEqual(t, "the driver's group", []string{
			staged.GetVolumeCapability().GetMount().GetVolumeMountGroup(), published.GetVolumeCapability().GetMount().GetVolumeMountGroup(),
		}, []string{group, group})
	}
}

func TestOnlyACallThatMayHaveWorkedIsUndone(t *testing.T) {
	r := newRig(t)
	for _, c := range []struct {
		method string
		codes  []codes.Code
		want   []string
	}{
		{stage, []codes.Code{codes.InvalidArgument}, []string{stage}},
		{stage, []codes.Code{codes.DeadlineExceeded}, []string{stage, unstage}},
		{stage, []codes.Code{codes.Aborted, codes.Internal}, []string{stage, stage, unstage}},
		{publish, []codes.Code{codes.InvalidArgument}, []string{stage, publish, unstage}},
		{publish, []codes.Code{codes.Unavailable, codes.Internal}, []string{stage, publish, publish, unpublish, unstage}},
	} {
		for _, code := range c.codes {
			r.driver.fail(c.method, code, "no")
			r.wantMountError(claim("a", "h"), code.String())
			wantEqual(t, "in use while the pod waits", r.isInUse("h"), true)
		}
		r.mustUnmount("a")
		r.awaitNothingLeft()
		r.wantCalls(c.want...)
	}
}

func TestUnpublishDoesNotOvertakeThePublishOfADeletedPod(t *testing.T) {
	r := newRig(t)
	arrived, release := r.driver.hold(publish)
	ctx, cancel := context.WithCancel(t.Context())
	go func() {
		<-arrived
		cancel()
	}()
	_, err := r.Mount(ctx, inline("a"))
	r.wantError(err, "context canceled")
	time.AfterFunc(20*time.Millisecond, release)
	r.mustUnmount("a")
	r.awaitNothingLeft()
	r.wantCalls(publish, unpublish)
	wantEqual(t, "mounts", len(r.driver.mounted()), 0)
}

func TestHungDriverHoldsUpOnlyItsOwnVolumes(t *testing.T) {
	r := newRig(t)
	hung := r.newDriver("other")
	r.plug("hung.example", hung)
	arrived, _ := hung.hold(stage)
	for _, uid := range []types.UID{"a", "b"} {
		request := claim(uid, "stuck")
		request.Bound.Spec.CSI.Driver = "hung.example"
		m := r.Manager
		go func() { _, _ = m.Mount(t.Context(), request) }()
	}
	<-arrived
	r.mustMount(claim("c", "h"))
	r.mustUnmount("c")
	r.eventually("the other volume is unstaged", func() bool { return !r.isInUse("h") })
	wantEqual(t, "calls for the hung volume", hung.takeCalls(), []string{stage})
}

func TestNewestRegistrationWins(t *testing.T) {
	r := newRig(t)
	newer := r.newDriver("newer")
	newer.info.MaxVolumesPerNode, newer.info.AccessibleTopology = 7, &spec.Topology{Segments: map[string]string{"example.com/zone": "a"}}
	unplug := r.plug(driverName, newer)
	wantEqual(t, "drivers", r.Storage().Drivers, []provider.CSIDriver{{Name: driverName, NodeID: "newer", MaxVolumes: 7, Topology: map[string]string{"example.com/zone": "a"}}})
	r.mustMount(inline("a"))
	unplug()
	r.mustMount(inline("b"))
	wantEqual(t, "calls", [][]string{newer.takeCalls(), r.driver.takeCalls()}, [][]string{{publish}, {publish}})
	wantEqual(t, "registrations", r.registrations.Load(), 2)

	r.stopPlug()
	wantEqual(t, "drivers", len(r.Storage().Drivers), 0)
	r.wantMountError(inline("c"), "driver name test.csi.example not found in the list of registered CSI drivers")
	r.mustUnmount("c")
}

func TestDriverThatWouldBreakTheNodeIsNotRegistered(t *testing.T) {
	r := newRig(t)
	badLabel := r.newDriver("id")
	badLabel.info.AccessibleTopology = &spec.Topology{Segments: map[string]string{"zone": "not a label"}}
	for _, c := range []struct {
		name, version string
		driver        *testDriver
		want          string
	}{
		{"a/b", "1.0.0", r.driver, "is not the name of a CSI driver"},
		{"old", "0.3.0", r.driver, "the node only 1.x"},
		{"nameless", "1.0.0", r.newDriver(""), "node_id must have"},
		{"label", "v1.2", badLabel, "accessible_topology"},
	} {
		socket, _ := r.listen(c.driver)
		plugin := plugins.Plugin{Name: c.name, Endpoint: socket, Versions: []string{c.version}}
		r.wantError(r.Serve(t.Context(), plugin, func() { t.Fatalf("%s is registered", c.name) }), c.want)
	}
}

func TestWhichVolumesComeBackOffline(t *testing.T) {
	r := newRig(t)
	withSecret := claim("secret", "s")
	withSecret.Bound.Spec.CSI.NodeStageSecretRef = &v1.SecretReference{Name: "s"}
	lastKnown := claim("plain", "h")
	lastKnown.Inputs = inputs{lastKnown: true}
	r.wantMountError(lastKnown, "waiting for the API server: the node has no record of CSIDriver")

	// reboot mounts the volume online, and again after a boot with no API server.
	reboot := func(request Request, change func(*storagev1.CSIDriverSpec)) error {
		r.offline.Store(false)
		r.setDriver(change)
		r.mustMount(request)
		r.loseMounts()
		r.offline.Store(true)
		r.restart()
		r.driver.takeCalls()
		_, err := r.Mount(t.Context(), request)
		return err
	}
	unattached := func(d *storagev1.CSIDriverSpec) { d.AttachRequired = new(false) }
	r.must(reboot(claim("plain", "h"), unattached))
	r.wantCalls(stage, publish)
	wantEqual(t, "in use", r.isInUse("h"), false)
	r.wantError(reboot(withSecret, unattached), "needs a Secret")
	r.wantError(reboot(inline("token"), func(d *storagev1.CSIDriverSpec) { d.TokenRequests = []storagev1.TokenRequest{{}} }), "needs a service-account token")
	r.wantError(reboot(claim("attached", "a"), func(*storagev1.CSIDriverSpec) {}), "waiting for the API server: the volume must be attached")
	r.wantCalls()
	wantEqual(t, "in use", r.isInUse("a"), true)
}

func TestRepublishingOutlastsARestartAndEndsWithItsCause(t *testing.T) {
	r := newRig(t, func(timing *timing) { timing.republish = time.Millisecond })
	awaitPublish := func() {
		r.driver.takeCalls()
		r.eventually("it is published again", func() bool { return slices.Contains(r.driver.takeCalls(), publish) })
	}
	isRepublished := func(path string) (running bool) {
		r.locked(func() { running = r.pods["a"][path].request != nil })
		return running
	}
	wantEqual(t, "a timer for a driver that asks for none", isRepublished(r.mustMount(inline("a"))), false)
	r.setDriver(func(d *storagev1.CSIDriverSpec) { d.RequiresRepublish = new(true) })
	request := claim("a", "h")
	path := r.mustMount(request)
	awaitPublish()

	r.restart()
	request.Bound = nil
	wantEqual(t, "Resume", []bool{r.Resume(request, path), r.Resume(request, path+"x")}, []bool{true, false})
	awaitPublish()
	r.driver.fail(publish, codes.PermissionDenied, "expired")
	if event := <-r.events; event.Reason != "FailedMount" || !strings.Contains(event.Message, "expired") || r.driver.mounted()[path] == "" {
		t.Errorf("got %+v, with the mounts %v", event, slices.Collect(maps.Keys(r.driver.mounted())))
	}
	r.driver.setInterceptor(nil)
	r.setDriver(func(*storagev1.CSIDriverSpec) {})
	r.eventually("the timer ends", func() bool { return !isRepublished(path) })
	r.mustUnmount("a")
	r.awaitNothingLeft()
}
