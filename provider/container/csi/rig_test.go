//go:build linux

package csi

import (
	"context"
	"errors"
	"io/fs"
	"log/slog"
	"net"
	"os"
	"path/filepath"
	"slices"
	"strings"
	"sync"
	"sync/atomic"
	"testing"
	"time"

	spec "github.com/container-storage-interface/spec/lib/go/csi"
	"google.golang.org/grpc"
	authenticationv1 "k8s.io/api/authentication/v1"
	v1 "k8s.io/api/core/v1"
	storagev1 "k8s.io/api/storage/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/types"

	"github.com/vkubelet/vkubelet/provider"
	"github.com/vkubelet/vkubelet/provider/container/plugins"
	"github.com/vkubelet/vkubelet/provider/providertest/isolate"
	"github.com/vkubelet/vkubelet/provider/supervisor"
	"github.com/vkubelet/vkubelet/provider/supervisor/mount"
)

func TestMain(m *testing.M) {
	if len(os.Args) == 3 && os.Args[1] == mountPrivatelyArg {
		mountPrivately(os.Args[2])
		return
	}
	os.Exit(isolate.Main(m))
}

const driverName = "test.csi.example"

// testingT is what *testing.T and *rapid.T have in common.
type testingT interface {
	Helper()
	Errorf(format string, args ...any)
	Fatalf(format string, args ...any)
	Cleanup(func())
	Context() context.Context
}

// rig is a node with one driver, and the cluster and the agent around it.
type rig struct {
	*Manager
	t      testingT
	root   string
	driver *testDriver
	// tune changes the timing of each Manager.
	tune                func(*timing)
	stopAgent, stopPlug func()

	// reported is what the agent has been told is in use.
	reported  atomic.Pointer[[]provider.CSIVolume]
	reporting sync.Mutex
	csiDriver atomic.Pointer[storagev1.CSIDriver]
	offline   atomic.Bool
	// registrations and fsGroups count the calls of Registered and ApplyFSGroup.
	registrations, fsGroups atomic.Int32
	events                  chan provider.Event
}

func newRig(t *testing.T, tune ...func(*timing)) *rig {
	t.Helper()
	isolate.Need(t)
	t.Parallel()
	return startRig(t, append(tune, func(*timing) {})[0])
}

func startRig(t testingT, tune func(*timing)) *rig {
	root, err := os.MkdirTemp("", "csi")
	r := &rig{t: t, root: root, tune: tune, events: make(chan provider.Event, 1)}
	r.must(err)
	t.Cleanup(func() { r.must(mount.Remove(root)) })
	r.driver = r.newDriver("node-id")
	r.setDriver(func(*storagev1.CSIDriverSpec) {})
	r.open()
	r.run()
	r.register()
	return r
}

func (r *rig) newDriver(nodeID string) *testDriver {
	return &testDriver{
		t: r.t, data: filepath.Join(r.root, "data"), mounts: map[string]string{}, info: &spec.NodeGetInfoResponse{NodeId: nodeID},
		capabilities: []spec.NodeServiceCapability_RPC_Type{spec.NodeServiceCapability_RPC_STAGE_UNSTAGE_VOLUME, spec.NodeServiceCapability_RPC_GET_VOLUME_STATS},
	}
}

func (r *rig) setDriver(change func(*storagev1.CSIDriverSpec)) {
	driver := &storagev1.CSIDriver{Spec: storagev1.CSIDriverSpec{
		VolumeLifecycleModes: []storagev1.VolumeLifecycleMode{storagev1.VolumeLifecyclePersistent, storagev1.VolumeLifecycleEphemeral},
	}}
	change(&driver.Spec)
	r.csiDriver.Store(driver)
}

func (r *rig) kubeletDir(elem ...string) string {
	return filepath.Join(r.root, "kubelet", filepath.Join(elem...))
}

func (r *rig) open() {
	log := slog.New(slog.DiscardHandler)
	dir := plugins.Open(r.kubeletDir(), log)
	r.t.Cleanup(dir.Close)
	m, err := Open(provider.Host{NodeName: "node", StateDir: filepath.Join(r.root, "state"), Log: log, Observer: r, Storage: cluster{rig: r}}, Options{
		Dir: dir, Calls: &mount.Calls{}, Registered: func() { r.registrations.Add(1) },
		ApplyFSGroup: func(context.Context, *v1.Pod, string, string, func()) error {
			r.fsGroups.Add(1)
			return nil
		},
	})
	r.must(err)
	m.timing.firstRetry, m.timing.lastRetry = time.Millisecond, 10*time.Millisecond
	r.tune(&m.timing)
	r.Manager = m
	r.NodeChanged()
}

// goUntilStopped runs work until the returned function is called, or the test ends.
func (r *rig) goUntilStopped(work func(context.Context)) (stop func()) {
	ctx, cancel := context.WithCancel(context.Background())
	var running sync.WaitGroup
	running.Go(func() { work(ctx) })
	stop = func() {
		cancel()
		running.Wait()
	}
	r.t.Cleanup(stop)
	return stop
}

func (r *rig) run() {
	m := r.Manager
	r.stopAgent = r.goUntilStopped(func(ctx context.Context) { _ = m.Run(ctx) })
}

// listen serves a driver on a new socket.
func (r *rig) listen(d *testDriver) (socket string, stop func()) {
	dir, err := os.MkdirTemp(r.root, "")
	r.must(err)
	socket = filepath.Join(dir, "csi.sock")
	listener, err := net.ListenUnix("unix", &net.UnixAddr{Name: socket})
	r.must(err)
	d.listener = listener
	server := grpc.NewServer(grpc.WaitForHandlers(true))
	spec.RegisterNodeServer(server, d)
	go func() { _ = server.Serve(listener) }()
	r.t.Cleanup(server.Stop)
	return socket, server.Stop
}

// plug starts a driver and registers it.
func (r *rig) plug(name string, d *testDriver) (unplug func()) {
	socket, stopServer := r.listen(d)
	m, result := r.Manager, make(chan error, 2)
	unregister := r.goUntilStopped(func(ctx context.Context) {
		result <- m.Serve(ctx, plugins.Plugin{Name: name, Endpoint: socket, Versions: []string{"1.0.0"}}, func() { result <- nil })
	})
	r.must(<-result)
	return func() {
		unregister()
		stopServer()
	}
}

func (r *rig) register() { r.stopPlug = r.plug(driverName, r.driver) }

// kill ends the agent, which saves nothing as it goes.
func (r *rig) kill() {
	r.stopAgent()
	r.stopPlug()
	r.opts.Dir.Close()
}

func (r *rig) restart() {
	r.kill()
	r.open()
	r.run()
	r.register()
}

// loseMounts is what a reboot does.
func (r *rig) loseMounts() {
	for path := range r.driver.mounted() {
		r.driver.locked(func() { r.must(r.driver.unmount(path)) })
	}
}

func (r *rig) PodChanged(types.UID) {}

func (r *rig) NodeChanged() {
	// The Manager may hold its lock.
	m := r.Manager
	go func() {
		r.reporting.Lock()
		defer r.reporting.Unlock()
		if storage := m.Storage(); storage != nil && m.lifetime.Err() == nil {
			r.reported.Store(&storage.InUse)
		}
	}()
}

func (r *rig) Event(event provider.Event) {
	select {
	case r.events <- event:
	default:
	}
}

func (r *rig) isReported(handle string) bool {
	inUse := r.reported.Load()
	return inUse != nil && slices.ContainsFunc(*inUse, func(v provider.CSIVolume) bool { return v.Handle == handle })
}

// cluster has no claims, as the rig's driver does not expand volumes.
type cluster struct {
	*rig
	provider.Storage
}

func (c cluster) Driver(context.Context, string) (*storagev1.CSIDriver, error) {
	if c.offline.Load() {
		return nil, provider.ErrNoCluster
	}
	return c.csiDriver.Load(), nil
}

func (c cluster) AwaitAttachment(ctx context.Context, volume provider.CSIVolume) (map[string]string, error) {
	for !c.isReported(volume.Handle) {
		select {
		case <-ctx.Done():
			return nil, errors.New("the Node does not list the volume as in use")
		case <-time.After(time.Millisecond):
		}
	}
	return map[string]string{"device": "/dev/" + volume.Handle}, nil
}

func (cluster) Secret(_ context.Context, ref v1.SecretReference) (map[string]string, error) {
	return map[string]string{"key": "hunter2-" + ref.Namespace + "-" + ref.Name}, nil
}

func (cluster) Token(_ context.Context, pod *v1.Pod, request storagev1.TokenRequest) (authenticationv1.TokenRequestStatus, error) {
	return authenticationv1.TokenRequestStatus{Token: "hunter2-" + pod.Name + "-" + request.Audience}, nil
}

type inputs struct {
	supervisor.NoCluster
	bound     *v1.PersistentVolume
	lastKnown bool
}

func (in inputs) Claim(context.Context, *v1.Volume) (*v1.PersistentVolume, error) {
	return in.bound, nil
}

func (in inputs) LastKnown() bool { return in.lastKnown }

func podRequest(uid types.UID, source v1.VolumeSource) Request {
	pod := &v1.Pod{
		ObjectMeta: metav1.ObjectMeta{Namespace: "ns", Name: "pod-" + string(uid), UID: uid},
		Spec:       v1.PodSpec{ServiceAccountName: "account", Volumes: []v1.Volume{{Name: "data", VolumeSource: source}}},
	}
	return Request{Pod: pod, Volume: &pod.Spec.Volumes[0], Inputs: inputs{}}
}

func inline(uid types.UID) Request {
	return podRequest(uid, v1.VolumeSource{CSI: &v1.CSIVolumeSource{Driver: driverName}})
}

func claim(uid types.UID, handle string) Request {
	r := podRequest(uid, v1.VolumeSource{PersistentVolumeClaim: &v1.PersistentVolumeClaimVolumeSource{ClaimName: "claim-" + handle}})
	r.Bound = &v1.PersistentVolume{ObjectMeta: metav1.ObjectMeta{Name: "pv-" + handle}, Spec: v1.PersistentVolumeSpec{
		AccessModes:            []v1.PersistentVolumeAccessMode{v1.ReadWriteOnce},
		PersistentVolumeSource: v1.PersistentVolumeSource{CSI: &v1.CSIPersistentVolumeSource{Driver: driverName, VolumeHandle: handle}},
	}}
	r.Inputs = inputs{bound: r.Bound}
	return r
}

func (r *rig) must(err error) {
	r.t.Helper()
	if err != nil {
		r.t.Fatalf("%v", err)
	}
}

func (r *rig) mustMount(request Request) string {
	r.t.Helper()
	path, err := r.Mount(r.t.Context(), request)
	r.must(err)
	return path
}

func (r *rig) mustUnmount(uid types.UID) {
	r.t.Helper()
	r.must(r.Unmount(r.t.Context(), uid))
}

func (r *rig) wantError(err error, text string) {
	r.t.Helper()
	if err == nil || !strings.Contains(err.Error(), text) {
		r.t.Fatalf("got %v, want an error with %q", err, text)
	}
}

func (r *rig) wantMountError(request Request, text string) (message string) {
	r.t.Helper()
	_, err := r.Mount(r.t.Context(), request)
	r.wantError(err, text)
	return err.Error()
}

func (r *rig) wantCalls(want ...string) {
	r.t.Helper()
	if got := r.driver.takeCalls(); !slices.Equal(got, want) {
		r.t.Fatalf("the driver got the calls %v, want %v", got, want)
	}
}

func (r *rig) isInUse(handle string) bool {
	return slices.Contains(r.Storage().InUse, provider.CSIVolume{Driver: driverName, Handle: handle})
}

func (r *rig) eventually(what string, holds func() bool) {
	r.t.Helper()
	for deadline := time.Now().Add(30 * time.Second); !holds(); time.Sleep(time.Millisecond) {
		if time.Now().After(deadline) {
			r.t.Fatalf("gave up waiting until %s", what)
		}
	}
}

// files lists what is in the folders, down to mount points.
func (r *rig) files(folders ...string) (paths []string) {
	for _, folder := range folders {
		_ = filepath.WalkDir(folder, func(path string, entry fs.DirEntry, err error) error {
			if err != nil || path == folder {
				return err
			}
			paths = append(paths, path)
			if entry.Name() == targetName || entry.Name() == stagingName {
				return fs.SkipDir
			}
			return nil
		})
	}
	return paths
}

// awaitNothingLeft waits until no volume is in use, and checks that the host has nothing of any.
func (r *rig) awaitNothingLeft() {
	r.t.Helper()
	r.eventually("no volume is left", func() bool {
		inUse := r.reported.Load()
		return r.countMounts().all == 0 && inUse != nil && len(*inUse) == 0
	})
	if left := r.files(r.kubeletDir("pods"), r.kubeletDir(stagingFolder, driverName), string(r.store.mounts)); len(left) > 0 || len(r.Pods()) > 0 {
		r.t.Fatalf("these are left: %v, and the pods %v", left, r.Pods())
	}
}

// writeData puts a file in a mounted volume, and has the test's end check that the driver still has it.
func (r *rig) writeData(path, handle string) {
	r.must(os.WriteFile(filepath.Join(path, "precious"), nil, 0o600))
	r.t.Cleanup(func() {
		if _, err := os.Stat(filepath.Join(r.driver.data, handle, "precious")); err != nil {
			r.t.Errorf("the volume's data is gone: %v", err)
		}
	})
}
