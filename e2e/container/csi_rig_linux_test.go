package container

import (
	"context"
	"fmt"
	"io/fs"
	"os"
	"path/filepath"
	"slices"
	"strings"
	"sync"
	"testing"

	"github.com/google/go-cmp/cmp"
	"github.com/moby/sys/mountinfo"
	v1 "k8s.io/api/core/v1"
	storagev1 "k8s.io/api/storage/v1"
	"k8s.io/apimachinery/pkg/api/resource"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"

	"github.com/vkubelet/vkubelet/e2e/csidriver"
	"github.com/vkubelet/vkubelet/e2e/csidriver/attacher"
	"github.com/vkubelet/vkubelet/e2e/expect"
	"github.com/vkubelet/vkubelet/e2e/harness"
	"github.com/vkubelet/vkubelet/provider"
)

// driver is a CSI driver of one node, with its CSIDriver and its attacher.
type driver struct {
	*csidriver.Driver
	n node
	// abandoned excuses the node from undoing the driver's mounts through it.
	abandoned bool
}

// attached and unattached begin the spec of a CSIDriver.
func attached() storagev1.CSIDriverSpec   { return storagev1.CSIDriverSpec{AttachRequired: new(true)} }
func unattached() storagev1.CSIDriverSpec { return storagev1.CSIDriverSpec{AttachRequired: new(false)} }

func inlineToo(spec storagev1.CSIDriverSpec) storagev1.CSIDriverSpec {
	spec.VolumeLifecycleModes = []storagev1.VolumeLifecycleMode{storagev1.VolumeLifecyclePersistent, storagev1.VolumeLifecycleEphemeral}
	return spec
}

// startCSINode is for a long, parallel test.
func startCSINode(t *testing.T) node {
	t.Helper()
	long(t)
	t.Parallel()
	n := newNode(t)
	n.Start()
	return n
}

// startDriver holds the test's end to this: no call broke a rule, and each mount was undone.
func (n node) startDriver(kind string, spec storagev1.CSIDriverSpec, opts csidriver.Options) *driver {
	t := n.T
	t.Helper()
	if opts.Name == "" {
		opts.Name = kind + "." + n.Name + ".example.com"
	}
	opts.NodeID = "id-of-" + n.Name
	opts.KubeletDir, opts.DataDir, opts.Attaches = n.KubeletDir(), n.path("data-of-"+kind), *spec.AttachRequired
	d := &driver{Driver: csidriver.New(opts), n: n}
	_, err := n.Admin.StorageV1().CSIDrivers().Create(t.Context(), &storagev1.CSIDriver{ObjectMeta: harness.Named(d.Name), Spec: spec}, metav1.CreateOptions{})
	expect.NoError(t, err)
	expect.NoError(t, d.Start())
	ctx, stop := context.WithCancel(context.Background())
	var attaching sync.WaitGroup
	if d.Attaches {
		attaching.Go(func() { attacher.Attacher{Client: n.Admin, Name: d.Name, Driver: d}.Run(ctx) })
	}

	// The node's own clean-up comes after this one, and needs the driver.
	t.Cleanup(func() {
		d.Heal()
		if err := d.Start(); err != nil {
			t.Error(err)
		}
	})
	reset := n.AfterStop
	n.AfterStop = func() {
		reset()
		stop()
		attaching.Wait()
		d.Stop()
		for _, violation := range d.Violations() {
			t.Errorf("driver %s: %s", kind, violation)
		}
		if left := d.Outstanding(); len(left) > 0 && !d.abandoned {
			t.Errorf("driver %s was not asked to undo %q", kind, left)
		}
	}
	return d
}

// volume makes a PersistentVolume with this handle, and binds a claim of the same name to it.
func (d *driver) volume(handle string, edits ...func(*v1.PersistentVolumeSpec)) {
	d.n.T.Helper()
	n := d.n
	volume := d.persistentVolume(handle)
	for _, edit := range edits {
		edit(&volume.Spec)
	}
	claim := &v1.PersistentVolumeClaim{ObjectMeta: harness.Named(handle), Spec: claimOf(volume)}
	_, err := n.Admin.CoreV1().PersistentVolumes().Create(n.T.Context(), volume, metav1.CreateOptions{})
	expect.NoError(n.T, err)
	_, err = n.Admin.CoreV1().PersistentVolumeClaims(n.Name).Create(n.T.Context(), claim, metav1.CreateOptions{})
	expect.NoError(n.T, err)
	expect.Eventually(n.T, "claim "+handle+" to be bound", func(ctx context.Context) error {
		claim, err := n.Admin.CoreV1().PersistentVolumeClaims(n.Name).Get(ctx, handle, metav1.GetOptions{})
		if err == nil && claim.Status.Phase != v1.ClaimBound {
			return fmt.Errorf("it is %s", claim.Status.Phase)
		}
		return err
	})
}

func (d *driver) persistentVolume(handle string) *v1.PersistentVolume {
	return &v1.PersistentVolume{ObjectMeta: harness.Named(d.n.Name + "-" + handle), Spec: v1.PersistentVolumeSpec{
		PersistentVolumeSource: v1.PersistentVolumeSource{CSI: &v1.CSIPersistentVolumeSource{Driver: d.Name, VolumeHandle: handle}},
		Capacity:               v1.ResourceList{v1.ResourceStorage: resource.MustParse("1Mi")},
		AccessModes:            []v1.PersistentVolumeAccessMode{v1.ReadWriteOnce},
	}}
}

func claimOf(volume *v1.PersistentVolume) v1.PersistentVolumeClaimSpec {
	return v1.PersistentVolumeClaimSpec{
		VolumeName: volume.Name, AccessModes: volume.Spec.AccessModes, Resources: v1.VolumeResourceRequirements{Requests: volume.Spec.Capacity},
	}
}

func (d *driver) inline() v1.VolumeSource {
	return v1.VolumeSource{CSI: &v1.CSIVolumeSource{Driver: d.Name}}
}

// podWith has the volume at /data.
func (n node) podWith(source v1.VolumeSource, script string) *v1.Pod {
	pod := n.pod(script)
	harness.Mount(pod, "data", source)
	return pod
}

// awaitCalls waits for at least count calls of the method, and returns them all.
func (d *driver) awaitCalls(method csidriver.Method, count int) (calls []csidriver.Call) {
	d.n.T.Helper()
	expect.Eventually(d.n.T, fmt.Sprintf("call %d of %s", count, method), func(context.Context) error {
		if calls = d.Calls(method); len(calls) < count {
			return fmt.Errorf("the calls are %v, and the violations %q", d.methods(), d.Violations())
		}
		return nil
	})
	return calls
}

// methods lists the calls for volumes, without their repeats.
func (d *driver) methods() (methods []csidriver.Method) {
	for _, call := range d.Calls() {
		if call.Method != csidriver.Registered {
			methods = append(methods, call.Method)
		}
	}
	return slices.Compact(methods)
}

// awaitUndone waits until the driver has been told to undo every mount, and the Node has none of its volumes.
func (d *driver) awaitUndone() {
	d.n.T.Helper()
	expect.Eventually(d.n.T, "the mounts to be undone", func(context.Context) error {
		if left := d.Outstanding(); len(left) > 0 {
			return fmt.Errorf("%q are left, and the violations are %q", left, d.Violations())
		}
		return nil
	})
	d.n.AwaitNode("have no volume of "+d.Name, func(node *v1.Node) bool {
		return !strings.Contains(fmt.Sprint(node.Status.VolumesInUse, node.Status.VolumesAttached), d.Name)
	})
}

func (d *driver) inUse(node *v1.Node, handle string) bool {
	return slices.Contains(node.Status.VolumesInUse, provider.CSIVolume{Driver: d.Name, Handle: handle}.UniqueName())
}

func (d *driver) entry() storagev1.CSINodeDriver {
	return storagev1.CSINodeDriver{Name: d.Name, NodeID: d.NodeID}
}

// awaitCSINode waits until the present Node owns a CSINode with just these drivers.
func (n node) awaitCSINode(drivers ...storagev1.CSINodeDriver) (object *storagev1.CSINode) {
	n.T.Helper()
	owners := []metav1.OwnerReference{{APIVersion: "v1", Kind: "Node", Name: n.Name, UID: n.Object().UID}}
	expect.Eventually(n.T, "the CSINode", func(ctx context.Context) (err error) {
		if object, err = n.Admin.StorageV1().CSINodes().Get(ctx, n.Name, metav1.GetOptions{}); err != nil {
			return err
		}
		if diff := cmp.Diff(owners, object.OwnerReferences) + cmp.Diff(drivers, object.Spec.Drivers); diff != "" {
			return fmt.Errorf("(-want +got):\n%s", diff)
		}
		return nil
	})
	return object
}

// awaitMountFailure waits for the event that says why the pod's volume is not mounted.
func (n node) awaitMountFailure(pod *v1.Pod, part string) {
	n.T.Helper()
	n.Events.Await(n.T, "a FailedMount event with "+part, func(v harness.Version[*v1.Event]) bool {
		return v.Object.InvolvedObject.UID == pod.UID && v.Object.Reason == "FailedMount" && strings.Contains(v.Object.Message, part)
	})
}

func (n node) csiMounts() (paths []string) {
	n.T.Helper()
	mounts, err := mountinfo.GetMounts(mountinfo.PrefixFilter(n.KubeletDir()))
	expect.NoError(n.T, err)
	for _, mount := range mounts {
		paths = append(paths, mount.Mountpoint)
	}
	return paths
}

// expectUndisclosed looks in the agent's log and files, and in what it has told the cluster.
func (n node) expectUndisclosed(secrets ...string) {
	n.T.Helper()
	expect.Lacks(n.T, "the agent's log", n.AgentLog(), secrets...)
	expect.Lacks(n.T, "the events and statuses", fmt.Sprint(n.Events.All(), n.PodHistory.All()), secrets...)
	for _, dir := range []string{n.StateDir(), n.KubeletDir()} {
		// A draft may be renamed meanwhile.
		_ = filepath.WalkDir(dir, func(path string, entry fs.DirEntry, err error) error {
			if path == filepath.Join(n.StateDir(), "images") {
				return filepath.SkipDir
			}
			if err == nil && entry.Type().IsRegular() && filepath.Base(filepath.Dir(path)) != "ns" {
				content, _ := os.ReadFile(path)
				expect.Lacks(n.T, path, string(content), secrets...)
			}
			return nil
		})
	}
}
